"""Prediction for each scan of a cohort."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attune.bundle.serialization import Bundle
from attune.cohort.records import Scan
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.calibration import compute_probabilities
from attune.methods.drift import DRIFT_THRESHOLD, detect_drift, fit_descriptor_profile, flag_outliers
from attune.methods.regression import compute_estimates
from attune.methods.scoring import NetworkOutputs, score_samples
from attune.methods.target_encoding import make_samples
from attune.presets.network_factory import restore_network
from attune.schema.manifest import Manifest
from attune.schema.results import DriftResult, PredictionStatus, ScannerFit
from attune.training.dataset import RowIndices
from attune.training.runtime import Runtime, create_runtime
from attune.utils.device import translate_out_of_memory
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file
from attune.utils.text import format_count
from attune.workflows.prediction_table import PredictionRow, make_rejected_rows, write_predictions
from attune.workflows.preparation import describe_preparation_mismatch, flag_preparation_mismatch
from attune.workflows.scanner_routing import match_scanners, select_scanner
from attune.workflows.subgroup_routing import route_scans

# A prediction is confident if its class is at least this many times as probable as the next.
_MIN_CONFIDENT_ODDS = 2.0


@dataclass(frozen=True)
class Predictions:
    """A model's outputs for a cohort. Each array has one row for each of `scans`.

    Attributes:
        model_id: The id of the model.
        classes: The class names, in the column order of `probabilities`.
        scans: The scans that were scored.
        probabilities: Calibrated (scans, classes) probabilities under a uniform class prior.
        estimates: A regression model's (scans, 3) estimates and 90% intervals. A classifier has no columns.
        unusual: Whether each scan is an outlier, or from another pipeline, relative to the model's cohort.
        drift: The distance of the cohort from the model's, for the scanner that has drifted most.
        descriptors: The image descriptors from which `unusual` and `drift` are computed.
        auxiliary_predictions: The auxiliary head's output for each task.
        rows: The rows of the CSV: one for each of `scans`, then one for each scan that was left out.
        warnings: Messages about conditions that make the predictions unreliable.
    """

    model_id: str
    classes: tuple[str, ...]
    scans: tuple[Scan, ...]
    probabilities: NDArray[np.float64]
    estimates: NDArray[np.float64]
    unusual: NDArray[np.bool_]
    drift: DriftResult
    descriptors: NDArray[np.float32]
    auxiliary_predictions: dict[str, NDArray[np.float32]]
    rows: tuple[PredictionRow, ...]
    warnings: tuple[str, ...] = ()

    @property
    def labels(self) -> list[str | None]:
        """The most probable class of each of `scans`, or None where it is out of distribution."""
        return [row.prediction for row in self.rows[: len(self.scans)]]

    def save(self, path: Path | str) -> None:
        """Write `rows` as CSV.

        Args:
            path: A new file, or an earlier predictions table to replace.

        Raises:
            AttuneError: `path` is a file of another kind, or cannot be written.
        """
        check_output_file(Path(path), FileKind.PREDICTIONS)
        write_predictions(Path(path), self.classes, self.model_id, self.rows)


@dataclass(frozen=True)
class _ScoredScans:
    """The outputs for the scans at `rows`, from the model of one scanner or subgroup.

    `values` are the probabilities of a classifier, or the estimates of a regression model.
    """

    rows: RowIndices
    outputs: NetworkOutputs
    values: NDArray[np.float64]


@translate_out_of_memory()
def predict(model: Bundle, cohort: PreparedCohort, runtime: Runtime | None = None) -> Predictions:
    """Score each scan of `cohort`, which may have none. `attune.api.predict` documents the arguments."""
    manifest, runtime = model.manifest, runtime or create_runtime()
    cohort.check_recipe(manifest.recipe)
    scanner_indices, is_known = match_scanners(model, cohort, runtime)
    parts = list(_score_cohort(model, cohort, scanner_indices, runtime))
    values = _gather_rows(parts, lambda part: part.values, 3 if manifest.target else len(manifest.classes))
    descriptors = _gather_rows(parts, lambda part: part.outputs.descriptors)
    auxiliary_predictions = {
        task.name: _gather_rows(parts, lambda part, name=task.name: part.outputs.auxiliary_predictions[name])
        for task in manifest.tasks
    }
    is_outlier, drift = _compare_with_profiles(manifest, cohort, descriptors, scanner_indices, is_known)
    is_mismatched, rows = flag_preparation_mismatch(manifest, cohort), []
    for index, prepared in enumerate(cohort.scans):
        fit = manifest.scanners[scanner_indices[index]] if manifest.scanners and is_known[index] else None
        withholding_reason = _get_withholding_reason(
            manifest, fit, is_outlier=is_outlier[index], is_mismatched=is_mismatched[index]
        )
        age = float(auxiliary_predictions["age"][index]) if "age" in auxiliary_predictions else None
        rows.append(_make_row(manifest, prepared.scan, fit, values[index], age, withholding_reason))
    unusual = np.array([row.unusual for row in rows], dtype=bool)
    return Predictions(
        model_id=model.id,
        classes=manifest.classes,
        scans=tuple(prepared.scan for prepared in cohort.scans),
        probabilities=values[:, : len(manifest.classes)],
        estimates=values[:, len(manifest.classes) :],
        unusual=unusual,
        drift=drift,
        descriptors=descriptors,
        auxiliary_predictions=auxiliary_predictions,
        rows=(*rows, *make_rejected_rows(cohort)),
        warnings=_collect_warnings(manifest, unusual, is_mismatched, drift),
    )


def _score_cohort(
    model: Bundle, cohort: PreparedCohort, scanner_indices: RowIndices, runtime: Runtime
) -> Iterator[_ScoredScans]:
    fits, target = model.manifest.scanners, model.manifest.target
    samples = make_samples(cohort, preset_name=model.manifest.architecture.preset)
    for index in np.unique(scanner_indices):
        scanner_rows = np.flatnonzero(scanner_indices == index)
        scanner_model = select_scanner(model, fits[index].name if fits else None)
        for own_model, own_rows in route_scans(scanner_model, cohort.subset(scanner_rows)):
            network = runtime.move_to_device(restore_network(own_model.manifest, own_model.tensors))
            rows, calibration = scanner_rows[own_rows], own_model.manifest.calibration
            outputs = score_samples(network, samples[rows], runtime, "predict")
            values = (
                compute_estimates(outputs.logits, calibration, target)
                if target
                else compute_probabilities(outputs.logits, calibration)
            )
            yield _ScoredScans(rows, outputs, values)


def _gather_rows(
    parts: Sequence[_ScoredScans], get_array: Callable[..., NDArray[Any]], width: int = 0
) -> NDArray[Any]:
    """Concatenate an array of each part in the cohort's order. Without parts, it has `width` columns."""
    if not parts:
        return np.empty((0, width))
    return np.concatenate(list(map(get_array, parts)))[
        np.argsort(np.concatenate([part.rows for part in parts]))
    ]


def _compare_with_profiles(
    manifest: Manifest,
    cohort: PreparedCohort,
    descriptors: NDArray[np.float32],
    scanner_indices: RowIndices,
    is_known: NDArray[np.bool_],
) -> tuple[NDArray[np.bool_], DriftResult]:
    """Return the outliers and the largest drift, each relative to the scan's own scanner."""
    is_outlier, drifts = np.zeros(len(cohort), dtype=bool), []
    for index in np.unique(scanner_indices[is_known]):
        rows = is_known & (scanner_indices == index)
        profile = manifest.scanners[index].profile if manifest.scanners else manifest.profile
        # The coordinator's copy of a site's model has no profile, so the scans are compared with each other.
        profile = profile or fit_descriptor_profile(descriptors, make_samples(cohort).groups)
        is_outlier[rows] = flag_outliers(descriptors[rows], profile)
        drifts.append(detect_drift(descriptors[rows], profile))
    no_drift = DriftResult(detected=False, distance=0, limit=DRIFT_THRESHOLD)
    return is_outlier, max(drifts, key=lambda drift: (drift.detected, drift.distance), default=no_drift)


def _get_withholding_reason(
    manifest: Manifest, fit: ScannerFit | None, *, is_outlier: bool, is_mismatched: bool
) -> str | None:
    """Return why a scan is out of distribution, if it is."""
    if is_mismatched:
        return f"preparation_mismatch: The scan was {describe_preparation_mismatch(manifest)}."
    if manifest.scanners and fit is None:
        return "unknown_scanner: The model was not adapted to this scanner. Adapt it on scans from it."
    # A model with no accepted scanner is in use only because the user forced that.
    if fit and not fit.acceptance.accepted and manifest.scanners[0].acceptance.accepted:
        return f"scanner_not_accepted: Adaptation failed for this scanner: {fit.acceptance.reasons}."
    if is_outlier:
        return "unlike_training_scans: The image is unlike those of the model's scanner. Adapt the model."
    return None


def _get_low_confidence_reason(manifest: Manifest, values: NDArray[np.float64]) -> str | None:
    """Return why a prediction has low confidence, if it has."""
    if not manifest.learned:
        return "not_learned: The model stayed at chance on validation."
    second, first = np.sort(values)[-2:]
    if manifest.classes and first < _MIN_CONFIDENT_ODDS * second:
        return f"close_call: The two most probable classes have {first:.2f} and {second:.2f}."
    return None


def _make_row(
    manifest: Manifest,
    scan: Scan,
    fit: ScannerFit | None,
    values: NDArray[np.float64],
    predicted_age: float | None,
    withholding_reason: str | None,
) -> PredictionRow:
    row = PredictionRow(
        scan.participant_id,
        scan.session_id,
        scan.path,
        PredictionStatus.OUT_OF_DISTRIBUTION,
        withholding_reason,
        probabilities=tuple(values[: len(manifest.classes)].tolist()),
        unusual=withholding_reason is not None,
        scanner=scan.scanner
        or (fit.name if fit and (len(manifest.scanners) > 1 or not fit.detected) else None),
        scanner_fit=fit.name if fit else None,
    )
    if withholding_reason:
        return row
    if manifest.target:
        estimate, low, high = values.tolist()
        row = replace(row, estimate=estimate, estimate_low=low, estimate_high=high)
        predicted_age = estimate if manifest.target.name == "age" else predicted_age
    else:
        row = replace(row, prediction=manifest.classes[values.argmax()])
    reason = _get_low_confidence_reason(manifest, values)
    return replace(
        row,
        status=PredictionStatus.LOW_CONFIDENCE if reason else PredictionStatus.OK,
        reason=reason,
        predicted_age=predicted_age,
        brain_age_gap=None if predicted_age is None or scan.age is None else predicted_age - scan.age,
    )


def _collect_warnings(
    manifest: Manifest, unusual: NDArray[np.bool_], is_mismatched: NDArray[np.bool_], drift: DriftResult
) -> tuple[str, ...]:
    warnings, scan_count = [], format_count(len(unusual), "scan")
    if not manifest.learned:
        warnings.append("This model stayed at chance on validation, so its predictions are not informative.")
    if is_mismatched.any():
        warnings.append(
            f"No result for {is_mismatched.sum()} of {scan_count}: {describe_preparation_mismatch(manifest)}. "
            "Preprocess the scans in the same way, or adapt the model to them."
        )
    if unusual.any():
        warnings.append(
            f"`out_of_distribution`, with no result from `predict`: {unusual.sum()} of {scan_count}, "
            "unlike any that the model was fitted to."
        )
    if drift.detected:
        warnings.append(
            "These scans differ from those the model was fitted to, as after a scanner change. Adapt it again."
        )
    return tuple(warnings)
