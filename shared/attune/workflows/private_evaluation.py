"""Evaluation of a base and an adapted model at a site, with participant-level differential privacy.

The site fitted the adapted model's calibration to the same people, so one participant could change every
decision made with it. Only the network and the results of step 3 are used, and the offset is fitted again with
noise. Outlier flags and detected scanners are site-fitted too, and are not read.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from attune.bundle.serialization import Bundle
from attune.cohort.scanners import normalize_scanner_name
from attune.errors import ArgumentError, DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.private_calibration import fit_private_offsets
from attune.methods.registry import get_method
from attune.methods.regression import compute_estimates
from attune.methods.scoring import score_samples
from attune.methods.target_encoding import make_samples
from attune.metrics.classification import FloatArray
from attune.metrics.paired_result import PairedResult
from attune.metrics.private_metrics import release_balanced_accuracy, release_mean_absolute_error
from attune.presets.network_factory import restore_network
from attune.privacy.update import is_private
from attune.schema.manifest import Manifest
from attune.schema.settings import AdaptSettings
from attune.training.runtime import Runtime
from attune.utils.device import translate_out_of_memory
from attune.workflows.evaluate import encode_targets, evaluate, get_outputs
from attune.workflows.predict import predict

# The fraction of the cost, in units of 1/σ², that a classifier's offset takes.
_CALIBRATION_FRACTION = 0.4
# The limit of one absolute error, in standard deviations of the source's target.
_MAX_ERROR_STDS = 2.0


def check_private_evaluation(base: Bundle, model: Bundle) -> None:
    """Raise `ArgumentError` unless `model` can be scored within a privacy bound. This reads no site data."""
    manifest = model.manifest
    if (manifest.classes, manifest.target) != (base.manifest.classes, base.manifest.target):
        raise ArgumentError(f"Model {model.id} was not adapted from model {base.id}: their outputs differ.")
    if manifest.lineage[-1].step != "adapt" or not (manifest.scores and manifest.source_calibration):
        reason = "is not the result of a round of this version"
    elif not is_private(settings := AdaptSettings.model_validate(manifest.lineage[-1].settings)):
        reason = "has an encoder that was trained on the site's participants"
    elif get_method(settings.method, manifest).needs_reference:
        reason = "has a scanner correction that was fitted to the site's participants"
    else:
        return
    raise ArgumentError(
        f"Model {model.id} {reason}, so its evaluation has no privacy bound. Allow an unbounded release, or "
        "run a round with the default preset and method."
    )


def _select_known_labels(cohort: PreparedCohort, manifest: Manifest) -> PreparedCohort:
    """Return the scans whose own label is a class of the model or, for regression, a number."""
    indices = []
    for index, prepared in enumerate(cohort.scans):
        if prepared.scan.label is not None:
            with suppress(DataError):
                encode_targets(cohort.subset([index]), manifest.classes)
                indices.append(index)
    return cohort.subset(indices)


def _evaluate_exactly(base: Bundle, model: Bundle, cohort: PreparedCohort, runtime: Runtime) -> PairedResult:
    evaluation, metric = evaluate(model, cohort, runtime, against=base), model.manifest.main_metric
    evidence, comparison = evaluation.evidence, evaluation.comparison
    assert comparison
    if metric in evidence.undefined:
        raise DataError(f"The metric {metric} is undefined: {evidence.undefined[metric]}.")
    return PairedResult(
        metric=metric,
        base=comparison.reference_metrics[metric],
        adapted=evidence.metrics[metric],
        difference=comparison.differences[metric],
        participants=evidence.participants,
        private=False,
    )


@dataclass(frozen=True)
class PairedOutputs:
    """Both models' outputs for a site's labeled scans. No row depends on another participant.

    Attributes:
        manifest: The adapted model's.
        cohort: The scans.
        base_outputs: The base model's probabilities or estimates.
        logits: The adapted network's outputs, before any calibration.
    """

    manifest: Manifest
    cohort: PreparedCohort
    base_outputs: FloatArray
    logits: FloatArray

    def release_result(
        self, noise_multiplier: float, prevalence: tuple[float, float] | None = None
    ) -> PairedResult:
        """Return a result with new noise, at the cost of one Gaussian release with `noise_multiplier`."""
        manifest, logits = self.manifest, self.logits
        targets = encode_targets(self.cohort, manifest.classes)
        groups = np.unique(self.cohort.split_groups, return_inverse=True)[1]
        if target := manifest.target:
            assert manifest.source_calibration
            estimates = compute_estimates(logits, manifest.source_calibration, target)[:, 0]
            errors = np.stack([self.base_outputs, estimates]) - targets
            return release_mean_absolute_error(
                errors, groups, _MAX_ERROR_STDS * target.scale, noise_multiplier
            )
        offset_multiplier = noise_multiplier / _CALIBRATION_FRACTION**0.5
        count_multiplier = noise_multiplier / (1 - _CALIBRATION_FRACTION) ** 0.5
        if names := [normalize_scanner_name(prepared.scan.scanner or "") for prepared in self.cohort.scans]:
            scanners = np.unique(names, return_inverse=True)[1]
            logits = logits - fit_private_offsets(
                logits, groups, scanners, manifest, offset_multiplier, prevalence
            )
        is_correct = np.stack([self.base_outputs, logits]).argmax(2) == targets
        return release_balanced_accuracy(targets, is_correct, groups, len(manifest.classes), count_multiplier)


def compute_paired_outputs(
    base: Bundle, model: Bundle, cohort: PreparedCohort, runtime: Runtime
) -> PairedOutputs:
    """Run both models on the labeled `cohort`. Raises `ArgumentError` as `check_private_evaluation` does."""
    check_private_evaluation(base, model)
    manifest, base_outputs = model.manifest, get_outputs(predict(base, cohort, runtime))
    if not cohort.scans:
        return PairedOutputs(manifest, cohort, base_outputs, np.empty((0, manifest.output_count)))
    network = runtime.move_to_device(restore_network(manifest, model.tensors))
    samples = make_samples(cohort, preset_name=manifest.architecture.preset)
    return PairedOutputs(
        manifest, cohort, base_outputs, score_samples(network, samples, runtime, "evaluate").logits
    )


@translate_out_of_memory()
def evaluate_privately(
    base: Bundle,
    model: Bundle,
    cohort: PreparedCohort,
    noise_multiplier: float | None,
    runtime: Runtime,
    *,
    prevalence: tuple[float, float] | None = None,
) -> PairedResult:
    """Score `base` and `model` on the same labeled scans. Each call is a release of its own.

    Args:
        base: The coordinator's model.
        model: The site's adaptation of `base`.
        cohort: The site's scans. Those without a label that the models can predict are ignored.
        noise_multiplier: The result costs one Gaussian release with this multiplier. None gives the exact
            values of `evaluate`, which have no privacy bound.
        runtime: The device and progress callback.
        prevalence: The (low, high) fraction of patients with which `model` was calibrated, if any.

    Raises:
        ArgumentError: `check_private_evaluation` refuses a private result.
        DataError: `cohort` has another recipe than the models, or an exact metric is undefined.
    """
    cohort = _select_known_labels(cohort, model.manifest)
    if noise_multiplier is None:
        return _evaluate_exactly(base, model, cohort, runtime)
    return compute_paired_outputs(base, model, cohort, runtime).release_result(noise_multiplier, prevalence)
