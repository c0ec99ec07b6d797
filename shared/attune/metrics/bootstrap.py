"""Confidence intervals by a Bayesian bootstrap over participants.

Each draw gives every participant an exponential weight, which all of that participant's scans share. A plain
bootstrap is too narrow for a small cohort, and has no width at an accuracy of 100%. Each draw therefore also
has pseudo-participants, whose effect vanishes as the cohort grows:

- Classification: one in each class, predicted correctly in half of the draws. For a proportion with one
  scan for each participant, this gives the exact mid-p interval.
- Regression: a random scan with its deviations from the means inflated, which widens the interval of a mean
  about as Student's t does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attune.metrics.classification import (
    FloatArray,
    compute_calibration_error,
    compute_weighted_classification_metrics,
)
from attune.metrics.estimate import CONFIDENCE_LEVEL, Estimate
from attune.metrics.regression import compute_weighted_regression_metrics

_DRAW_COUNT = 2000
# Elements of one (scans, draws) weight matrix, which bounds the memory.
_MAX_BATCH_ELEMENTS = 1_000_000
# With one added observation of variance 2.5² s², a mean's interval matches Student's t to first order.
_INFLATION, _INFLATED_SCAN_COUNT = 2.5, 64


@dataclass(frozen=True)
class ScoredScans:
    """A model's outputs beside the truth, with one row for each scan.

    Attributes:
        targets: Class indices, or the values of a continuous target.
        outputs: (scans, classes) probabilities, or (scans,) estimates.
        groups: The participant of each scan.
        classes: The class names. Empty for a continuous target.
        control_class: The healthy class, if it is known.
    """

    targets: NDArray[Any]
    outputs: FloatArray
    groups: NDArray[Any]
    classes: tuple[str, ...] = ()
    control_class: str | None = None

    @property
    def participant_count(self) -> int:
        return len(np.unique(self.groups))

    @property
    def negative_index(self) -> int | None:
        """The negative class of sensitivity and specificity: the control class, or else the first of two."""
        if self.control_class:
            return self.classes.index(self.control_class)
        return 0 if len(self.classes) == 2 else None

    def subset(self, mask: NDArray[np.bool_]) -> "ScoredScans":
        return replace(self, targets=self.targets[mask], outputs=self.outputs[mask], groups=self.groups[mask])

    def compute_metrics(self) -> dict[str, float]:
        """Return each defined metric, and the calibration error of a classifier."""
        weighted = self.compute_weighted_metrics(np.ones((len(self.targets), 1)))
        metrics = {name: float(values[0]) for name, values in weighted.items()}
        if "balanced_accuracy" in metrics:
            metrics["calibration_error"] = compute_calibration_error(self.targets, self.outputs)
        return metrics

    def compute_weighted_metrics(self, weights: FloatArray) -> dict[str, FloatArray]:
        """Return each defined metric for each column of the (scans, draws) `weights`."""
        if not self.classes:
            return compute_weighted_regression_metrics(self.targets, self.outputs, weights)
        class_names = self.classes if len(self.classes) > 2 else ()
        return compute_weighted_classification_metrics(
            self.targets, self.outputs, weights, self.negative_index, class_names
        )


@dataclass(frozen=True)
class _PseudoScans:
    """Rows to append: their `targets`, each model's `outputs`, and their (rows, draws) `weights`."""

    targets: NDArray[Any]
    outputs: list[FloatArray]
    weights: FloatArray


def draw_pseudo_weights(class_count: int, draw_count: int, rng: np.random.Generator) -> FloatArray:
    """Return the (2, 2, classes, draws) weights of each class's pseudo-participant.

    The first two indices are 1 where the first and the second model predict the class correctly.
    """
    # All classes share two outcomes. Independent ones would bias an average over many classes.
    outcomes = rng.integers(4, size=(2, draw_count))[np.arange(class_count) % 2]
    return np.asarray((outcomes == np.arange(4).reshape(2, 2, 1, 1)) * rng.exponential(size=outcomes.shape))


def _find_typical_output(scored: ScoredScans, class_index: int) -> FloatArray:
    """Return the output of median confidence among a class's correct predictions, or certainty if it has none."""
    rows = scored.outputs[(scored.targets == class_index) & (scored.outputs.argmax(1) == class_index)]
    if not len(rows):
        return np.asarray(np.eye(len(scored.classes))[class_index])
    return np.asarray(rows[np.argsort(rows[:, class_index])[len(rows) // 2]])


def _make_classification_pseudo_scans(
    models: Sequence[ScoredScans], rng: np.random.Generator
) -> _PseudoScans:
    scored = models[0]
    present, scan_counts = np.unique(scored.targets, return_counts=True)
    mean_scan_counts = scan_counts / [len(np.unique(scored.groups[scored.targets == k])) for k in present]
    # An incorrect prediction is the next class of `cycle`, so that each class has a false positive too.
    cycle = np.union1d(present, [scored.negative_index or 0])
    cycle = cycle if len(cycle) > 1 else np.arange(len(scored.classes))
    incorrect_classes = np.roll(cycle, -1)[np.searchsorted(cycle, present)]
    correct, outputs = np.eye(len(scored.classes))[present], []
    for model, outcomes in zip(models, np.indices((2, 2)).reshape(2, 4), strict=False):
        incorrect = np.array([_find_typical_output(model, index) for index in incorrect_classes])
        outputs.append(np.vstack([correct if is_correct else incorrect for is_correct in outcomes]))
    weights = draw_pseudo_weights(len(present), _DRAW_COUNT, rng) * mean_scan_counts[:, None]
    return _PseudoScans(np.tile(present, 4), outputs, weights.reshape(-1, _DRAW_COUNT))


def _make_regression_pseudo_scans(models: Sequence[ScoredScans], rng: np.random.Generator) -> _PseudoScans:
    scored = models[0]
    rows = np.resize(rng.permutation(len(scored.targets)), _INFLATED_SCAN_COUNT)
    weights = np.eye(len(rows))[:, rng.integers(len(rows), size=_DRAW_COUNT)]
    weights *= rng.exponential(len(scored.targets) / scored.participant_count, _DRAW_COUNT)

    def inflate_deviations(values: FloatArray) -> FloatArray:
        return np.asarray(values.mean() + _INFLATION * (values[rows] - values.mean()))

    outputs = [inflate_deviations(model.outputs) for model in models]
    return _PseudoScans(inflate_deviations(scored.targets), outputs, weights)


def _iterate_draws(models: Sequence[ScoredScans]) -> Iterator[list[dict[str, FloatArray]]]:
    """Yield batches of draws of each model's metrics. The one or two `models` share their weights."""
    rng, scored = np.random.default_rng(0), models[0]
    pseudo = (_make_classification_pseudo_scans if scored.classes else _make_regression_pseudo_scans)(
        models, rng
    )
    targets = np.concatenate([scored.targets, pseudo.targets])
    extended_models = [
        replace(model, targets=targets, outputs=np.concatenate([model.outputs, outputs]))
        for model, outputs in zip(models, pseudo.outputs, strict=True)
    ]
    participants, indices = np.unique(scored.groups, return_inverse=True)
    batch_count = min(_DRAW_COUNT, 1 + len(targets) * _DRAW_COUNT // _MAX_BATCH_ELEMENTS)
    for pseudo_weights in np.array_split(pseudo.weights, batch_count, axis=1):
        participant_weights = rng.standard_exponential((len(participants), pseudo_weights.shape[1]))
        weights = np.vstack([participant_weights[indices], pseudo_weights])
        yield [model.compute_weighted_metrics(weights) for model in extended_models]


def make_estimate(value: float, draws: FloatArray) -> Estimate:
    """Return `value` with the equal-tailed interval of `draws`, extended to contain it."""
    tail = (1 - CONFIDENCE_LEVEL) / 2
    low, high = np.quantile(draws, [tail, 1 - tail]).round(12).tolist()
    return Estimate(value=value, low=min(low, value), high=max(high, value))


def _estimate(models: Sequence[ScoredScans], combine: Callable[..., FloatArray]) -> dict[str, Estimate]:
    if not models[0].classes and models[0].participant_count < 2:
        return {}  # One participant gives no estimate of the spread of a continuous error.
    values, batches = [model.compute_metrics() for model in models], list(_iterate_draws(models))
    return {
        name: make_estimate(
            float(combine(*(metrics[name] for metrics in values))),
            np.concatenate([combine(*(metrics[name] for metrics in batch)) for batch in batches]),
        )
        for name in batches[0][0]
        if all(name in metrics for metrics in values)
    }


def estimate_metrics(scored: ScoredScans) -> dict[str, Estimate]:
    """Return each defined metric with its interval. The result is deterministic."""
    return _estimate([scored], np.asarray)


def estimate_differences(scored: ScoredScans, reference: ScoredScans) -> dict[str, Estimate]:
    """Return each metric of `scored` minus that of `reference`, which has the same scans, with its interval."""
    return _estimate([scored, reference], np.subtract)
