"""Saving and restoring the state of a training run between epochs, in safetensors format."""

import hashlib
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from attune.bundle.checksum import compute_checksum
from attune.bundle.serialization import serialize_weights
from attune.bundle.tensor_io import view_tensors
from attune.training.dataset import Samples
from attune.utils.atomic_io import write_atomically

# The values that a loss depends on, by name. Each is JSON-serializable, a tensor or a NumPy array.
Objective = Mapping[str, object]
# The minimum interval between saves, in multiples of a save's duration. It limits their cost to 5%.
_SAVE_INTERVAL_FACTOR = 20
# The number of values of each input that a fingerprint reads. They are taken from its center.
_FINGERPRINT_VALUE_COUNT = 4096
_logger = logging.getLogger(__name__)


@dataclass
class RunState:
    """Everything that training changes."""

    module: nn.Module
    optimizer: torch.optim.Optimizer
    # The mean loss of each completed epoch.
    losses: list[float] = field(default_factory=list)


def compute_run_fingerprint(
    state: RunState, samples: Samples, settings: Mapping[str, object], objective: Objective
) -> str:
    """Hash a JSON description of a run: its initial weights, data, settings and objective."""
    optimized_ids = {id(parameter) for parameter in state.optimizer.param_groups[0]["params"]}
    inputs = (samples.inputs[int(row)].reshape(-1) for row in samples.rows)
    description = {
        "settings": dict(settings),
        "objective": dict(objective),
        "weights": state.module.state_dict(),
        "optimized": [name for name, value in state.module.named_parameters() if id(value) in optimized_ids],
        "targets": dict(samples.targets),
        "inputs": [_hash_array(values[len(values) // 2 :][:_FINGERPRINT_VALUE_COUNT]) for values in inputs],
    }
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=_hash_array).encode()).hexdigest()


def _hash_array(value: object) -> str:
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"An objective holds JSON values, tensors and arrays, got {type(value).__name__}.")
    return compute_checksum({"value": np.asarray(value)}, {})


class Checkpoint:
    """The checkpoint file at `path` of the run with this `fingerprint`."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self._path = path
        self._fingerprint = fingerprint
        self._next_save_time = 0.0

    def save_state(self, state: RunState) -> None:
        """Write `state`, unless the previous save was too recent."""
        start_time = time.monotonic()
        if start_time < self._next_save_time:
            return
        tensors = {f"module/{name}": tensor for name, tensor in state.module.state_dict().items()}
        for index, moments in state.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
        arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        metadata = {"version": "2", "run": self._fingerprint, "losses": json.dumps(state.losses)}
        metadata["checksum"] = compute_checksum(arrays, metadata)
        write_atomically(self._path, serialize_weights(arrays, metadata), private=True)
        self._next_save_time = time.monotonic() + _SAVE_INTERVAL_FACTOR * (time.monotonic() - start_time)

    def restore_state(self, state: RunState) -> None:
        """Load the file into `state`. Do nothing if it is missing, corrupt or from another run."""
        try:
            arrays, metadata = view_tensors(self._path.read_bytes())
            if metadata.get("run") != self._fingerprint:
                _logger.info("Training starts from epoch 1: the checkpoint is from another run.")
                return
            if metadata.pop("checksum", None) != compute_checksum(arrays, metadata):
                raise ValueError("checksum mismatch")
        except FileNotFoundError:
            return
        except ValueError:
            _logger.warning("Training starts from epoch 1: the checkpoint %s is damaged.", self._path)
            return

        def select_tensors(prefix: str) -> dict[str, Tensor]:
            names = [name for name in arrays if name.startswith(prefix)]
            return {name.removeprefix(prefix): torch.tensor(arrays[name]) for name in names}

        state.module.load_state_dict(select_tensors("module/"))
        state.losses = json.loads(metadata["losses"])
        optimizer_state = state.optimizer.state_dict()
        for index, parameter in enumerate(state.optimizer.param_groups[0]["params"]):
            # The fused optimizer requires each moment to have the memory layout of its parameter.
            if moments := select_tensors(f"optimizer/{index}/"):
                optimizer_state["state"][index] = {
                    name: torch.empty_like(parameter).copy_(value) if value.dim() else value
                    for name, value in moments.items()
                }
        state.optimizer.load_state_dict(optimizer_state)
