"""The checkpoint of class priors between the two training runs."""

import json
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from attune.imaging.dataset.records import PreparedCohort
from attune.methods.prior_training import ClassPriors
from attune.schema.settings import TrainSettings
from attune.training import distributed
from attune.utils.atomic_io import write_atomically
from attune.utils.hashing import compute_sha256
from attune.workflows.checkpoints import get_priors_checkpoint_path


class PriorStore:
    """A run's priors, stored beside its checkpoint under a hash of the run's inputs. Inactive without one."""

    def __init__(
        self, checkpoint: Path | None, cohort: PreparedCohort, settings: TrainSettings, genesis: Path | None
    ) -> None:
        self._path = get_priors_checkpoint_path(checkpoint) if checkpoint else None
        scans = [
            (
                item.digest,
                item.split_group,
                item.scan.label,
                item.scan.age,
                item.scan.sex,
                dict(item.scan.columns),
            )
            for item in cohort.scans
        ]
        inputs = [scans, cohort.recipe.model_dump(), settings.model_dump(), str(genesis)]
        self._prefix = f"2/{compute_sha256(json.dumps(inputs).encode())}/"

    def load(self) -> ClassPriors | None:
        try:
            tensors = safetensors.torch.load_file(self._path) if self._path else {}
            return ClassPriors(tensors[f"{self._prefix}maps"], tensors[f"{self._prefix}scans"])
        except (FileNotFoundError, SafetensorError, KeyError):
            return None

    def save(self, priors: ClassPriors) -> None:
        if self._path and distributed.is_main_process():
            tensors = {self._prefix + name: tensor for name, tensor in vars(priors).items()}
            write_atomically(self._path, safetensors.torch.save(tensors), private=True)
