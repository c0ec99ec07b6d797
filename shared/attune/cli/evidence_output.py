"""Terminal tables of metrics with their intervals."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from attune.cli.output import print_stdout, print_table
from attune.metrics.estimate import format_estimate
from attune.metrics.evidence import Comparison, Evidence, get_metric_title

if TYPE_CHECKING:
    from attune.baselines.compare import ComparisonResult

_SHORT_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced",
    "macro_f1": "F1",
    "mcc": "MCC",
    "auc": "AUC",
    "calibration_error": "ECE",
    "mean_absolute_error": "MAE",
    "root_mean_squared_error": "RMSE",
    "r2": "R²",
    "correlation": "Correlation",
}


def print_evidence(
    evidence: Evidence, metrics: Mapping[str, float | None], comparison: Comparison | None = None
) -> None:
    """Print the metrics of `evidence`, then those of `metrics` that have no interval, then the subgroups."""
    header, rows = ["Metric", "Value (95% interval)"], []
    if comparison:
        header += [f"Model {comparison.reference}", "Difference"]
    for name in evidence.metrics:
        row = [get_metric_title(name), evidence.format_metric(name)]
        if name in evidence.undefined:
            row[-1] += f": {evidence.undefined[name]}"
        elif comparison:
            row.append(format_estimate(comparison.reference_metrics[name]))
            row.append(format_estimate(comparison.differences[name], signed=True))
        rows.append(row)
    rows += [
        [get_metric_title(name), "n/a" if value is None else f"{round(value, 3):.10g}"]
        for name, value in metrics.items()
        if name not in evidence.metrics and not name.endswith(("_low", "_high"))
    ]
    print_table(header, rows)
    if evidence.subgroups:
        names = evidence.summary_metric_names
        print_stdout("")
        print_table(
            ["Subgroup", "Participants", *map(get_metric_title, names)],
            [
                (f"{group.column} {group.name}", group.participants, *map(group.format_metric, names))
                for group in evidence.subgroups
            ],
        )


def print_comparison_results(results: Sequence["ComparisonResult"]) -> None:
    """Print tables with one row for each method: values, intervals, differences, then each kind of subgroup."""
    first = results[0]
    names = [name for name in _SHORT_TITLES if any(name in result.metrics for result in results)]
    print_table(
        ["Method", "Needs", *(_SHORT_TITLES[name] for name in names)],
        [
            (
                result.method,
                result.needs,
                *(f"{result.metrics[name]:.3f}" if name in result.metrics else None for name in names),
            )
            for result in results
        ],
    )
    summary_names = first.evidence.summary_metric_names
    header = ["Method", *map(get_metric_title, summary_names)]
    print_stdout("\nWith 95% intervals:")
    print_table(
        header, [(result.method, *map(result.evidence.format_metric, summary_names)) for result in results]
    )
    if comparisons := {result.method: result.comparison for result in results if result.comparison}:
        print_stdout(f"\nPaired difference from {next(iter(comparisons.values())).reference}:")
        print_table(
            header,
            [
                (
                    method,
                    *(format_estimate(comparison.differences[name], signed=True) for name in summary_names),
                )
                for method, comparison in comparisons.items()
            ],
        )
    for column in dict.fromkeys(group.column for group in first.evidence.subgroups):
        print_stdout(f"\n{get_metric_title(summary_names[0]).capitalize()} by {column}:")
        groups = {
            result.method: [group for group in result.evidence.subgroups if group.column == column]
            for result in results
        }
        print_table(
            ["Method", *(f"{group.name} (n = {group.participants})" for group in groups[first.method])],
            [
                (method, *(group.format_metric(summary_names[0]) for group in row))
                for method, row in groups.items()
            ],
        )
