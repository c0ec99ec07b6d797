"""The page of an evaluation. Class names appear only in its HTML, because a plot's font may lack their script."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import AxLine
from sklearn.metrics import confusion_matrix, roc_curve

from attune.bundle.serialization import Bundle
from attune.metrics.bootstrap import ScoredScans
from attune.metrics.classification import compute_reliability_curve
from attune.metrics.estimate import format_estimate
from attune.metrics.evidence import Comparison, Evidence, get_metric_title
from attune.reports.html import encode_figure_uri, write_page
from attune.reports.model_card import build_model_card
from attune.utils.text import format_count

# Okabe and Ito's color-blind-safe palette.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#000000")
_REFERENCE_COLOR, _GUIDE_COLOR = "#8a97a4", "#c9d1d9"


@dataclass(frozen=True)
class _Plot:
    title: str
    caption: str
    uri: str


def _create_axes(x_label: str, y_label: str, *, guide_slope: float = 1) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(3.8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    # `add_artist`, unlike `axline`, leaves the limits to the data.
    axes.add_artist(AxLine((0, 0), None, guide_slope, color=_GUIDE_COLOR, linewidth=1, zorder=0))
    return figure, axes


def _select_curve_classes(scored: ScoredScans) -> dict[int, str]:
    """Return the color of each class that has a ROC curve: the positive one of two, or each that occurs."""
    present = np.unique(scored.targets).tolist()
    if len(present) < 2:
        return {}
    indices = [index for index in present if len(scored.classes) > 2 or index != scored.negative_index]
    return dict(zip(indices, cycle(_COLORS)))


def _plot_classification(scored: ScoredScans, reference: ScoredScans | None) -> list[_Plot]:
    if not (colors := _select_curve_classes(scored)):
        return []
    roc_figure, roc_axes = _create_axes("1 − specificity", "Sensitivity")
    calibration_figure, calibration_axes = _create_axes("Predicted probability", "Observed frequency")
    for model in filter(None, (reference, scored)):
        for index, color in colors.items():
            style, line_color = ("-", color) if model is scored else ("--", _REFERENCE_COLOR)
            false_positive_rate, sensitivity, _ = roc_curve(model.targets == index, model.outputs[:, index])
            roc_axes.plot(false_positive_rate, sensitivity, style, color=line_color)
            curve = compute_reliability_curve(model.targets, model.outputs, index)
            calibration_axes.plot(*curve, style, color=line_color, marker="o", markersize=4)
    for axes in (roc_axes, calibration_axes):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return [
        _Plot(
            "ROC curve",
            "A curve separates the class in the legend from all others.",
            encode_figure_uri(roc_figure),
        ),
        _Plot(
            "Calibration",
            "Classes are weighted equally, as the probabilities assume. A calibrated model follows the diagonal.",
            encode_figure_uri(calibration_figure),
        ),
    ]


def _plot_regression(scored: ScoredScans, reference: ScoredScans | None) -> list[_Plot]:
    scatter_figure, scatter_axes = _create_axes("True value", "Estimate")
    residual_figure, residual_axes = _create_axes("True value", "Estimate − true value", guide_slope=0)
    for model in filter(None, (reference, scored)):
        color = _COLORS[0] if model is scored else _REFERENCE_COLOR
        for axes, values in ((scatter_axes, model.outputs), (residual_axes, model.outputs - model.targets)):
            axes.scatter(model.targets, values, s=14, color=color, alpha=0.7, linewidths=0)
    limits = np.concatenate([scatter_axes.get_xlim(), scatter_axes.get_ylim()])
    scatter_axes.set(xlim=(limits.min(), limits.max()), ylim=(limits.min(), limits.max()))
    residual_limit = np.abs(residual_axes.get_ylim()).max()
    residual_axes.set_ylim(-residual_limit, residual_limit)
    return [
        _Plot("Estimates", "Each point is a scan.", encode_figure_uri(scatter_figure)),
        _Plot(
            "Residuals",
            "A downward trend means that estimates shrink toward the mean.",
            encode_figure_uri(residual_figure),
        ),
    ]


def write_evaluation_page(
    path: Path,
    model: Bundle,
    scored: ScoredScans,
    evidence: Evidence,
    warnings: Sequence[str],
    *,
    reference: ScoredScans | None = None,
    comparison: Comparison | None = None,
) -> None:
    """Write the metrics of `model`, its plots, its results by subgroup and its model card."""
    confusion, legend = [], {"This model": _COLORS[0]}
    if scored.classes:
        indices = range(len(scored.classes))
        confusion = confusion_matrix(scored.targets, scored.outputs.argmax(1), labels=indices).tolist()
        legend = {scored.classes[index]: color for index, color in _select_curve_classes(scored).items()}
    write_page(
        path,
        "evaluation.html",
        model_id=model.id,
        card=build_model_card(model),
        scored=scored,
        evidence=evidence,
        comparison=comparison,
        warnings=warnings,
        plots=(_plot_classification if scored.classes else _plot_regression)(scored, reference),
        legend=legend,
        reference_color=_REFERENCE_COLOR,
        confusion=confusion,
        get_metric_title=get_metric_title,
        format_estimate=format_estimate,
        format_count=format_count,
    )
