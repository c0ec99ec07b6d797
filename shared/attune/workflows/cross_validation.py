"""Cross-validation by participant."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from attune.cohort.splits import assign_folds
from attune.errors import ArgumentError, DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.metrics.bootstrap import ScoredScans
from attune.metrics.evidence import Evidence
from attune.progress import ProgressEvent
from attune.schema.control_class import resolve_control_class
from attune.schema.settings import TrainSettings
from attune.training import distributed
from attune.training.runtime import Runtime
from attune.workflows.evaluate import compute_cohort_evidence, encode_targets, get_outputs
from attune.workflows.predict import predict
from attune.workflows.train import train
from attune.workflows.train_network import find_outputs

# Maps a cohort to its (scans, classes) probabilities or, for a continuous target, its (scans,) estimates.
Predictor = Callable[[PreparedCohort], NDArray[np.float64]]
_QUANTILE_STRATUM_COUNT = 5


def check_fold_count(fold_count: int, cohort: PreparedCohort) -> None:
    if not 2 <= fold_count <= cohort.participant_count:
        raise ArgumentError(
            f"folds must be from 2 to the number of participants ({cohort.participant_count}), got {fold_count}."
        )


def predict_out_of_fold(
    fit: Callable[[PreparedCohort], Predictor],
    cohort: PreparedCohort,
    classes: Sequence[str],
    fold_count: int,
    settings: TrainSettings,
) -> ScoredScans:
    """Predict each participant of the labeled `cohort` with a `fit` to the other folds.

    The folds are stratified by class or, without `classes`, by quintile of the target.
    """
    targets = strata = encode_targets(cohort, classes)
    if not classes:
        strata = np.searchsorted(np.sort(targets), targets) * _QUANTILE_STRATUM_COUNT // len(targets)
    folds = assign_folds(cohort.split_groups, strata.tolist(), fold_count, seed=settings.seed)
    outputs = np.zeros((len(cohort), len(classes)) if classes else len(cohort))
    for index in range(fold_count):
        predictor = fit(cohort.subset(np.flatnonzero(folds != index)))
        outputs[folds == index] = predictor(cohort.subset(np.flatnonzero(folds == index)).remove_labels())
    control_class = resolve_control_class(classes, settings.control_class) if classes else None
    return ScoredScans(targets, outputs, np.array(cohort.split_groups), tuple(classes), control_class)


def cross_validate(
    cohort: PreparedCohort,
    settings: TrainSettings,
    fold_count: int,
    runtime: Runtime,
    *,
    genesis: Path | None = None,
) -> Evidence:
    """Train one model for each fold. `attune.api.cross_validate` documents the arguments."""
    cohort, runtime = cohort.select_labeled(), replace(runtime, checkpoint=None)
    check_fold_count(fold_count, cohort)
    classes, completed_counts = find_outputs(cohort, settings)[0], iter(range(fold_count))

    def fit_fold(training: PreparedCohort) -> Predictor:
        runtime.progress(ProgressEvent("cross-validate", next(completed_counts), fold_count))
        try:
            model = train(training, settings, runtime, genesis=genesis)
        except DataError as error:
            raise DataError(
                f"The participants outside one of the {fold_count} folds cannot train a model. {error}"
            ) from error
        if model.manifest.classes != classes:
            raise DataError(
                f"One of the {fold_count} folds has every participant of a class. Merge that class with another."
            )
        return lambda test: get_outputs(predict(model, test, runtime))

    with distributed.join_process_group(runtime.device):
        scored = predict_out_of_fold(fit_fold, cohort, classes, fold_count, settings)
    runtime.progress(ProgressEvent("cross-validate", fold_count, fold_count))
    return compute_cohort_evidence(scored, cohort)
