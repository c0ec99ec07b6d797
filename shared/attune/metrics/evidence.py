"""Metrics with intervals, for a cohort and for its subgroups. Field names are public `--json` keys."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from attune.cohort.records import Scan
from attune.metrics.bootstrap import ScoredScans, estimate_differences, estimate_metrics
from attune.metrics.estimate import Estimate, format_estimate
from attune.metrics.regression import REGRESSION_METRIC_NAMES
from attune.schema.record import Record

_CLASSIFICATION_METRIC_NAMES = (
    "accuracy",
    "balanced_accuracy",
    "sensitivity",
    "specificity",
    "auc",
    "macro_f1",
    "mcc",
)
# The first age in years of each band after the first.
_AGE_EDGES = (18, 40, 60, 70, 80)
_UNKNOWN_NAME = "unknown"
_METRIC_TITLES = {"auc": "AUC", "mcc": "MCC", "macro_f1": "macro F1", "r2": "R²"}


def get_metric_title(name: str) -> str:
    """Return the metric `name` as a table shows it."""
    return _METRIC_TITLES.get(name, name.replace("_", " "))


class MetricSet(Record):
    """The metrics of a set of scans.

    Attributes:
        participants: The number of participants.
        scans: The number of scans.
        metrics: Each metric with its interval, or None if it is undefined.
        undefined: The reason for each undefined metric.
    """

    participants: int
    scans: int
    metrics: dict[str, Estimate | None]
    undefined: dict[str, str]

    def format_metric(self, name: str) -> str:
        """Return the metric `name` with its interval, or the word `undefined`."""
        return format_estimate(self.metrics[name])


class SubgroupMetrics(MetricSet):
    """The metrics of the scans whose `column` (`sex`, `age` or `scanner`) has the value or band `name`."""

    column: str
    name: str


class Evidence(MetricSet):
    """The metrics of a cohort, and of its subgroups by each column that divides it."""

    subgroups: tuple[SubgroupMetrics, ...]

    @property
    def summary_metric_names(self) -> tuple[str, ...]:
        """The metrics that a table of subgroups shows. The first is the primary metric."""
        if "mean_absolute_error" in self.metrics:
            return "mean_absolute_error", "mean_error"
        return "balanced_accuracy", "sensitivity", "specificity", "auc"


class Comparison(Record):
    """A paired comparison with the model or method `reference`, on the same scans.

    Attributes:
        reference: The id of the model, or the name of the method.
        reference_metrics: Its metrics.
        differences: Each metric minus that of the reference. None if the metric is undefined.
    """

    reference: str
    reference_metrics: dict[str, Estimate | None]
    differences: dict[str, Estimate | None]


def _get_metric_names(classes: Sequence[str]) -> tuple[str, ...]:
    if not classes:
        return REGRESSION_METRIC_NAMES
    per_class = (f"{metric}_{name}" for name in classes for metric in ("sensitivity", "specificity"))
    return (*_CLASSIFICATION_METRIC_NAMES, *(per_class if len(classes) > 2 else ()))


def _explain_undefined_metric(name: str, scored: ScoredScans) -> str:
    if not scored.classes:
        if scored.participant_count < 2:
            return "there is only one participant"
        return f"every scan has the same {'estimate' if np.ptp(scored.targets) else 'value'}"
    if name in ("sensitivity", "specificity") and scored.negative_index is None:
        return "the control class is not known"
    absent = [name for index, name in enumerate(scored.classes) if index not in scored.targets]
    return f"no scan has the diagnosis {' or '.join(absent)}"


def _compute_metric_set(scored: ScoredScans) -> MetricSet:
    estimates = estimate_metrics(scored)
    names = _get_metric_names(scored.classes)
    return MetricSet(
        participants=scored.participant_count,
        scans=len(scored.targets),
        metrics={name: estimates.get(name) for name in names},
        undefined={name: _explain_undefined_metric(name, scored) for name in names if name not in estimates},
    )


def _iterate_subgroups(scans: Sequence[Scan]) -> Iterator[tuple[str, str, NDArray[np.bool_]]]:
    """Yield the column, name and mask of each subgroup. A column with a single value has none."""
    bands = [
        f"under {_AGE_EDGES[0]}",
        *(f"{low} to {high - 1}" for low, high in itertools.pairwise(_AGE_EDGES)),
        f"{_AGE_EDGES[-1]} and over",
    ]
    columns: dict[str, list[str | None]] = {
        "sex": [scan.sex for scan in scans],
        "age": [None if scan.age is None else bands[bisect.bisect(_AGE_EDGES, scan.age)] for scan in scans],
        "scanner": [scan.scanner for scan in scans],
    }
    for column, values in columns.items():
        if len(present := set(values)) > 1:
            for name in [*(bands if column == "age" else sorted(filter(None, present))), None]:
                if name in present:
                    yield column, name or _UNKNOWN_NAME, np.array([value == name for value in values])


def compute_evidence(scored: ScoredScans, scans: Sequence[Scan]) -> Evidence:
    """Return the metrics of `scored`, overall and by the sex, age band and scanner of its `scans`."""
    subgroups = tuple(
        SubgroupMetrics(column=column, name=name, **dict(_compute_metric_set(scored.subset(mask))))
        for column, name, mask in _iterate_subgroups(scans)
    )
    return Evidence(subgroups=subgroups, **dict(_compute_metric_set(scored)))


def compute_comparison(scored: ScoredScans, reference: ScoredScans, reference_name: str) -> Comparison:
    metrics, differences = _compute_metric_set(reference).metrics, estimate_differences(scored, reference)
    return Comparison(
        reference=reference_name,
        reference_metrics=metrics,
        differences={name: differences.get(name) for name in metrics},
    )
