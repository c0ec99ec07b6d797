"""Paired metrics of two models from one Gaussian release, with intervals that include its noise.

Each participant has the same weight, whatever their number of scans. A scan's outcomes must depend on no other
participant. Everything after `add_gaussian_noise` reads only the released sums.
"""

import numpy as np
from numpy.typing import NDArray

from attune.metrics.bootstrap import draw_pseudo_weights, make_estimate
from attune.metrics.classification import ClassIndices, FloatArray
from attune.metrics.paired_result import MAX_PARTICIPANTS, PairedMetric, PairedResult
from attune.privacy.mechanism import add_gaussian_noise, clip_and_sum

_DRAW_COUNT = 8000
# The weight of the participant count beside two errors in [0, 1].
_COUNT_WEIGHT = 0.5
_MIN_COUNT = 1e-3


def _make_result(metric: PairedMetric, values: FloatArray, draws: FloatArray, count: float) -> PairedResult:
    """`values` has shape (2,) and `draws` (2, draws): first the base model, then the adapted one."""
    return PairedResult(
        metric=metric,
        base=make_estimate(values[0], draws[0]),
        adapted=make_estimate(values[1], draws[1]),
        difference=make_estimate(values[1] - values[0], draws[1] - draws[0]),
        participants=int(np.clip(round(count), 0, MAX_PARTICIPANTS)),
        private=True,
    )


def _compute_recalls(counts: FloatArray) -> FloatArray:
    """Map (2, 2, classes, ...) counts to each model's (2, classes, ...) recalls."""
    return np.asarray(
        np.stack([counts[1].sum(0), counts[:, 1].sum(0)]) / counts.sum((0, 1)).clip(min=_MIN_COUNT)
    )


def release_balanced_accuracy(
    labels: ClassIndices,
    is_correct: NDArray[np.bool_],
    groups: NDArray[np.intp],
    class_count: int,
    noise_multiplier: float,
) -> PairedResult:
    """Release the histogram of participants by class and by which models predict them correctly.

    Args:
        labels: The (scans,) true classes.
        is_correct: (2, scans) whether the base and the adapted model predict that class.
        groups: The participant of each scan.
        class_count: The number of classes of the models. One without participants widens the intervals.
        noise_multiplier: The noise's standard deviation over the sensitivity.
    """
    shape = (2, 2, class_count)
    cells = np.eye(4 * class_count)[np.ravel_multi_index((*is_correct.astype(np.intp), labels), shape)]
    counts = add_gaussian_noise(clip_and_sum(cells, groups, 1), noise_multiplier).reshape(shape)

    rng, observed = np.random.default_rng(0), np.repeat(counts[..., None], _DRAW_COUNT, axis=-1)
    # The bootstrap of `attune.metrics.bootstrap`: n exponential weights sum to a gamma variable of shape n.
    resampled = rng.gamma(observed.clip(min=0)) + draw_pseudo_weights(class_count, _DRAW_COUNT, rng)
    resampled += rng.normal(observed.clip(max=0), noise_multiplier)
    # Noise can put a recall beyond 1. Clipping each class there would bias a perfect model's interval.
    draws = _compute_recalls(resampled).clip(-0.25, 1.25).mean(1).clip(0, 1)
    return _make_result("balanced_accuracy", _compute_recalls(counts).clip(0, 1).mean(1), draws, counts.sum())


def release_mean_absolute_error(
    errors: FloatArray, groups: NDArray[np.intp], max_error: float, noise_multiplier: float
) -> PairedResult:
    """Release the number of participants and the sum of each model's absolute errors.

    The spread of the errors is not released. The intervals assume a standard deviation as large as the mean,
    which is 1.3 times that of Gaussian errors, and no correlation between the models.

    Args:
        errors: The (2, scans) errors of the base and the adapted model.
        groups: The participant of each scan.
        max_error: A larger absolute error counts as this. It must not depend on the data.
        noise_multiplier: The noise's standard deviation over the sensitivity.
    """
    max_norm = (2 + _COUNT_WEIGHT**2) ** 0.5
    contributions = np.column_stack(
        [np.full(len(groups), _COUNT_WEIGHT), *np.fmin(np.abs(errors) / max_error, 1)]
    )
    sums = add_gaussian_noise(clip_and_sum(contributions, groups, max_norm), max_norm * noise_multiplier)

    def compute_means(totals: FloatArray) -> FloatArray:
        return np.asarray(totals[1:] / np.maximum(totals[0] / _COUNT_WEIGHT, _MIN_COUNT))

    rng, count = np.random.default_rng(0), sums[0] / _COUNT_WEIGHT
    draws = compute_means(rng.normal(sums[:, None], max_norm * noise_multiplier, (3, _DRAW_COUNT)))
    draws /= rng.gamma(max(count, 1), 1 / max(count, 1), draws.shape)
    values = max_error * compute_means(sums).clip(0, 1)
    return _make_result("mean_absolute_error", values, max_error * draws.clip(0, 1), count)
