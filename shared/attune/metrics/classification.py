"""Classification and auxiliary-task metrics."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

ClassIndices = NDArray[np.intp]
FloatArray = NDArray[np.floating]
METRIC_NAMES = ("accuracy", "balanced_accuracy", "macro_f1", "calibration_error", "mcc", "auc")
_CONFIDENCE_BIN_COUNT = 10
_MIN_MEAN_BIN_SIZE = 15
# Standard errors above chance that count as learning. The false positive rate is about 1 in 40.
LEARNED_Z = 2.0


def compute_balanced_accuracy(labels: ClassIndices, predicted: ClassIndices) -> float:
    """Return the mean recall over the classes that occur."""
    return float(np.mean([np.mean(predicted[labels == label] == label) for label in np.unique(labels)]))


def is_above_chance(accuracy: float, participant_counts: Sequence[int]) -> bool:
    """Return whether the balanced `accuracy` is significantly above chance, given each class's sample size."""
    chance = 1 / len(participant_counts)
    standard_error = chance * np.sqrt(
        sum(chance * (1 - chance) / max(1, count) for count in participant_counts)
    )
    return all(participant_counts) and bool(accuracy > chance + LEARNED_Z * standard_error)


def compute_calibration_error(labels: ClassIndices, probabilities: FloatArray) -> float:
    """Return the expected calibration error over ten bins of confidence, with the classes weighted equally."""
    weights = 1 / np.bincount(labels)[labels]
    confidence = probabilities.max(1)
    gaps = weights * ((probabilities.argmax(1) == labels) - confidence)
    bins = np.minimum((confidence * _CONFIDENCE_BIN_COUNT).astype(int), _CONFIDENCE_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, gaps)).sum() / weights.sum())


def compute_reliability_curve(
    labels: ClassIndices, probabilities: FloatArray, class_index: int
) -> tuple[FloatArray, FloatArray]:
    """Return a class's mean probability and its frequency in each bin, with the classes weighted equally."""
    weights, scores = 1 / np.bincount(labels)[labels], probabilities[:, class_index]
    bin_count = int(np.clip(len(labels) // _MIN_MEAN_BIN_SIZE, 3, _CONFIDENCE_BIN_COUNT))
    bins = np.unique(np.minimum((scores * bin_count).astype(int), bin_count - 1), return_inverse=True)[1]
    totals = np.bincount(bins, weights)
    return np.bincount(bins, weights * scores) / totals, np.bincount(
        bins, weights * (labels == class_index)
    ) / totals


def _compute_weighted_auc(
    is_positive: NDArray[np.bool_], scores: FloatArray, weights: FloatArray
) -> FloatArray:
    """Return the Mann-Whitney statistic for each column of `weights`. A tie counts half."""
    order = np.argsort(scores[~is_positive])
    negative_scores, positive_weights = scores[~is_positive][order], weights[is_positive]
    cumulative = np.zeros((len(order) + 1, weights.shape[1]))
    np.cumsum(weights[~is_positive][order], axis=0, out=cumulative[1:])
    below = cumulative[np.searchsorted(negative_scores, scores[is_positive], "left")]
    below += cumulative[np.searchsorted(negative_scores, scores[is_positive], "right")]
    return np.asarray((positive_weights * below).sum(0) / (2 * positive_weights.sum(0) * cumulative[-1]))


def compute_weighted_classification_metrics(
    labels: ClassIndices,
    probabilities: FloatArray,
    weights: FloatArray,
    control_index: int | None = None,
    class_names: Sequence[str] = (),
) -> dict[str, FloatArray]:
    """Return each defined metric for each column of `weights`. Averages cover the classes in `labels`.

    Args:
        labels: The (scans,) true classes.
        probabilities: The (scans, classes) predictions.
        weights: The (scans, draws) sample weights.
        control_index: The negative class of `sensitivity` and `specificity`. None omits both.
        class_names: Adds the one-vs-rest `sensitivity_CLASS` and `specificity_CLASS`.
    """
    predicted, present = probabilities.argmax(1), np.unique(labels)
    one_hot = np.eye(probabilities.shape[1])
    actual, called = one_hot[labels].T @ weights, one_hot[predicted].T @ weights
    correct = (one_hot[labels] * one_hot[predicted]).T @ weights
    total = actual.sum(0)
    metrics = {"accuracy": correct.sum(0) / total}
    if len(present) > 1:
        variances = (total**2 - (actual**2).sum(0)) * (called * (called.sum(0) - called)).sum(0)
        covariance = correct.sum(0) * total - (actual * called).sum(0)
        # With two classes, both one-vs-rest curves have the same area.
        auc_classes = present[1:] if len(one_hot) == 2 else present
        metrics |= {
            "balanced_accuracy": (correct[present] / actual[present]).mean(0),
            "macro_f1": (2 * correct[present] / (actual + called)[present]).mean(0),
            "mcc": np.divide(covariance, np.sqrt(variances), out=np.zeros_like(total), where=variances > 0),
            "auc": np.mean(
                [_compute_weighted_auc(labels == k, probabilities[:, k], weights) for k in auc_classes], 0
            ),
        }
    dichotomies = {f"_{name}": np.arange(len(one_hot)) == k for k, name in enumerate(class_names)}
    if control_index is not None:
        dichotomies = {"": np.arange(len(one_hot)) != control_index} | dichotomies
    for suffix, is_positive in dichotomies.items():
        for name, is_selected in (("sensitivity", is_positive), ("specificity", ~is_positive)):
            if is_selected[present].any():
                is_detected = is_selected[labels] & is_selected[predicted]
                metrics[name + suffix] = is_detected @ weights / actual[is_selected].sum(0)
    return metrics


def compute_classification_metrics(labels: ClassIndices, probabilities: FloatArray) -> dict[str, float]:
    """Return the defined metrics of `METRIC_NAMES`: only `accuracy` if `labels` has a single class.

    Averages cover the classes in `labels`, and `auc` is the mean one-vs-rest AUC.
    """
    weighted = compute_weighted_classification_metrics(labels, probabilities, np.ones((len(labels), 1)))
    metrics = {name: float(values[0]) for name, values in weighted.items()}
    if "balanced_accuracy" in metrics:
        metrics["calibration_error"] = compute_calibration_error(labels, probabilities)
    return {name: metrics[name] for name in METRIC_NAMES if name in metrics}


def compute_task_errors(
    predictions: Mapping[str, FloatArray], targets: Mapping[str, NDArray[np.float32]]
) -> dict[str, float]:
    """Return the mean absolute error or, for a categorical task, the error rate of each task with a target."""
    errors = {}
    for name, prediction in predictions.items():
        if name in targets and (is_known := ~np.isnan(targets[name])).any():
            expected, actual = targets[name][is_known], prediction[is_known]
            errors[name] = float(
                np.mean(actual.argmax(1) != expected if actual.ndim == 2 else np.abs(actual - expected))
            )
    return errors


def compute_task_metrics(
    predictions: Mapping[str, FloatArray], targets: Mapping[str, NDArray[np.float32]]
) -> dict[str, float]:
    """Return `compute_task_errors` under the metric names `TASK_error`."""
    return {f"{name}_error": error for name, error in compute_task_errors(predictions, targets).items()}
