"""The labeled source cohort, and the models that the baselines share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from attune.baselines.voxel_features import VoxelMask, make_cohort_mask
from attune.bundle.serialization import Bundle
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.calibration import FloatArray, compute_probabilities, fit_temperature
from attune.methods.registry import Trainer
from attune.methods.target_encoding import find_tasks, make_samples
from attune.models.network import Network
from attune.presets.network_factory import restore_network
from attune.presets.registry import get_preset
from attune.schema.preset_name import DEFAULT_NETWORK_PRESET, DEFAULT_PRESET
from attune.schema.results import Calibration
from attune.schema.settings import TrainSettings
from attune.training.dataset import Samples
from attune.training.inference import run_inference
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.workflows.cross_validation import Predictor
from attune.workflows.evaluate import get_outputs
from attune.workflows.predict import predict
from attune.workflows.source_split import split_source
from attune.workflows.train import train
from attune.workflows.train_network import find_outputs, make_schedule, train_network


class BaselineContext:
    """Trains each shared model on first use.

    Args:
        cohort: The source cohort. Scans without a diagnosis are ignored.
        settings: The settings of `default_model`. The network baselines use them too, with the `compact`
            preset unless they select a preset other than the default.
        runtime: The device and progress callback.
    """

    def __init__(self, cohort: PreparedCohort, settings: TrainSettings, runtime: Runtime) -> None:
        self.cohort = cohort.select_labeled()
        self.settings = settings
        self.preset = get_preset(
            DEFAULT_NETWORK_PRESET if settings.preset == DEFAULT_PRESET else settings.preset
        )
        self.network_settings = settings.replace(preset=self.preset.name)
        self.classes = find_outputs(self.cohort, settings)[0]
        self.tasks = find_tasks(self.cohort, settings.tasks)
        self.runtime = runtime
        # The precision that `train` uses.
        self.training_runtime = replace(runtime, allow_cpu_bfloat16=True)
        self.schedule = make_schedule(self.network_settings)

    @cached_property
    def default_model(self) -> Bundle:
        """The model that `attune train` produces."""
        return train(self.cohort, self.settings, self.runtime)

    @cached_property
    def joint_model(self) -> Bundle:
        """The network trained on the diagnosis and the auxiliary tasks, without priors."""
        return train_network(self.cohort, self.network_settings, self.runtime)

    @cached_property
    def diagnosis_model(self) -> Bundle:
        """The network trained on the diagnosis alone."""
        return train_network(self.cohort, self.network_settings.replace(tasks=()), self.runtime)

    @cached_property
    def split(self) -> tuple[Samples, Samples]:
        """The training and validation samples of the shared networks."""
        samples = make_samples(self.cohort, self.tasks, self.classes)
        return split_source(self.cohort, samples, self.diagnosis_model.manifest.split)

    @cached_property
    def brain_voxels(self) -> VoxelMask:
        return make_cohort_mask(self.cohort)

    def copy_network(self) -> Network:
        """Return a new copy of the network of `diagnosis_model`."""
        model = self.diagnosis_model
        return self.runtime.move_to_device(restore_network(model.manifest, model.tensors))

    def make_unlabeled_samples(self, cohort: PreparedCohort) -> Samples:
        return make_samples(cohort, self.tasks)

    def make_short_schedule(self, learning_rate: float, step_count: int) -> Schedule:
        return replace(
            self.schedule, epochs=1, min_steps=step_count, learning_rate=learning_rate, weight_decay=0
        )

    def train_classifier(self, trainer: Trainer) -> Predictor:
        """Train a new network on the source with `trainer`."""
        return self.make_bundle_predictor(
            train_network(self.cohort, self.network_settings, self.runtime, trainer)
        )

    def make_bundle_predictor(self, model: Bundle) -> Predictor:
        return lambda cohort: get_outputs(predict(model, cohort, self.runtime))

    def make_classifier(
        self, compute_logits: Callable[[Samples], FloatArray], calibration: Calibration | None = None
    ) -> Predictor:
        """The default `calibration` is fitted on the source's validation scans."""
        validation = self.split[1]
        fitted = calibration or fit_temperature(compute_logits(validation), validation.labels)
        return lambda cohort: compute_probabilities(
            compute_logits(self.make_unlabeled_samples(cohort)), fitted
        )

    def make_network_classifier(self, forward: Callable[[Tensor], Tensor]) -> Predictor:
        """Use the calibration of `diagnosis_model`, for a network whose logits have the same scale."""
        return self.make_classifier(
            lambda samples: run_inference(forward, samples, self.runtime),
            self.diagnosis_model.manifest.calibration,
        )
