"""Label-free checks that decide whether an adapted model may replace the active one."""

from collections.abc import Sequence

import numpy as np

from attune.methods.calibration import FloatArray, compute_probabilities
from attune.methods.scoring import NetworkOutputs
from attune.methods.site_posterior import SitePosterior
from attune.metrics.classification import compute_task_errors
from attune.schema.manifest import Task
from attune.schema.results import (
    Acceptance,
    AcceptanceCheck,
    AdaptSummary,
    Calibration,
    CheckName,
    RefitSummary,
    TaskError,
)
from attune.training.dataset import Samples

# Each limit allows for the sampling noise of a small validation set.
_MAX_AUXILIARY_ERROR_RATIO = 1.4
_MAX_SOURCE_ACCURACY_DROP = 0.08
_MAX_SOURCE_ERROR_RATIO = 1.25
_MAX_MISFIT_NATS = 1.0
_MIN_ACCURACY_ABOVE_CHANCE = 0.1
_MAX_CLASS_FRACTION = 0.92
# The predicted fraction is the noisier of the two, so it counts only above this.
_MAX_PREDICTED_FRACTION = 0.95
_CATEGORICAL_CHANCE_ERROR = 0.5


def check_encoder_update(
    adaptation: AdaptSummary, refit: RefitSummary, tasks: Sequence[Task]
) -> tuple[AcceptanceCheck, ...]:
    """Check that training the encoder harmed neither the auxiliary `tasks` nor the diagnosis on the source."""
    return check_auxiliary_error(adaptation.auxiliary, tasks), _check_source_validation(refit)


def evaluate_acceptance(
    update_checks: Sequence[AcceptanceCheck],
    logits: FloatArray,
    posterior: SitePosterior,
    calibration: Calibration,
    *,
    has_prevalence: bool,
) -> Acceptance:
    """Check the decisions that `calibration` makes from the site's `logits`, and add `update_checks`."""
    estimate, class_count = posterior.estimate_accuracy(calibration), logits.shape[1]
    min_accuracy = 1 / class_count + _MIN_ACCURACY_ABOVE_CHANCE
    predicted_fraction = np.bincount(compute_probabilities(logits, calibration).argmax(1)).max() / len(logits)
    # Calibration moves the threshold toward a site with one class, so the posterior's fraction is checked too.
    largest_fraction = (
        predicted_fraction if predicted_fraction > _MAX_PREDICTED_FRACTION else posterior.majority_fraction
    )
    checks = (
        *update_checks,
        check_upper_limit("score_distribution", posterior.misfit, _MAX_MISFIT_NATS),
        AcceptanceCheck(
            name="estimated_accuracy",
            passed=estimate.value >= min_accuracy,
            value=estimate.value,
            limit=min_accuracy,
        ),
        # A stated prevalence resolves the ambiguity between class imbalance and a shifted scanner.
        check_upper_limit(
            "class_balance", float(largest_fraction), 1 if has_prevalence else _MAX_CLASS_FRACTION
        ),
    )
    return Acceptance.from_checks(checks, estimate)


def check_upper_limit(name: CheckName, value: float, limit: float) -> AcceptanceCheck:
    return AcceptanceCheck(name=name, passed=value <= limit, value=value, limit=limit)


def compare_task_errors(
    samples: Samples, before: NetworkOutputs, after: NetworkOutputs
) -> tuple[TaskError, ...]:
    """Return the errors of two networks on each task for which `samples` has a value."""
    errors_before = compute_task_errors(before.auxiliary_predictions, samples.targets)
    return tuple(
        TaskError(
            task=name,
            participants=samples[~np.isnan(samples.targets[name])].participant_count,
            before=errors_before[name],
            after=error,
        )
        for name, error in compute_task_errors(after.auxiliary_predictions, samples.targets).items()
    )


def check_auxiliary_error(errors: Sequence[TaskError], tasks: Sequence[Task]) -> AcceptanceCheck:
    if not errors:
        return AcceptanceCheck(
            name="auxiliary_error", passed=None, value=None, limit=_MAX_AUXILIARY_ERROR_RATIO
        )
    # Dividing by the chance-level error makes tasks in different units additive.
    chance_errors = {task.name: _CATEGORICAL_CHANCE_ERROR if task.levels else task.scale for task in tasks}
    # Adding the sampling noise to both sums keeps the ratio of two small errors near 1.
    noise = sum(2 / error.participants**0.5 for error in errors)
    before = noise + sum(error.before / chance_errors[error.task] for error in errors)
    after = noise + sum(error.after / chance_errors[error.task] for error in errors)
    return check_upper_limit("auxiliary_error", after / before, _MAX_AUXILIARY_ERROR_RATIO)


def _check_source_validation(refit: RefitSummary) -> AcceptanceCheck:
    if refit.mean_absolute_error_before is not None and refit.mean_absolute_error_after is not None:
        limit = _MAX_SOURCE_ERROR_RATIO * refit.mean_absolute_error_before
        return check_upper_limit("source_validation", refit.mean_absolute_error_after, limit)
    assert refit.balanced_accuracy_before is not None
    assert refit.balanced_accuracy_after is not None
    accuracy = refit.balanced_accuracy_after
    limit = refit.balanced_accuracy_before - _MAX_SOURCE_ACCURACY_DROP
    return AcceptanceCheck(name="source_validation", passed=accuracy >= limit, value=accuracy, limit=limit)
