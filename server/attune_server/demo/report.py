"""The demo's HTML report."""

from pathlib import Path

from matplotlib.figure import Figure

from attune.reports.html import encode_figure_uri, write_page
from attune_server.demo.results import DemoResult

_BEFORE_COLOR, _AFTER_COLOR, _TEXT_COLOR = "#b8c2cc", "#0b6e8a", "#1c2733"


def _draw_figure(result: DemoResult) -> Figure:
    """Draw a slice from each scanner above its accuracy."""
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    slices, bars = figure.subplots(2, len(result.example_volumes), height_ratios=(1, 1.1), sharey="row")
    for axes, (name, volume) in zip(slices, result.example_volumes.items(), strict=True):
        image = volume[:, :, volume.shape[2] * 9 // 20].astype(float).T
        axes.imshow(image, cmap="gray", origin="lower", vmin=0, vmax=1.6, interpolation="bicubic")
        axes.set_title(name, color=_TEXT_COLOR)
        axes.set_axis_off()
    scores = [
        {"validation": result.source_accuracy},
        *({"before": s.accuracy_before, "after": s.accuracy_after} for s in result.sites),
    ]
    for axes, score in zip(bars, scores, strict=True):
        colors = [_AFTER_COLOR if name == "after" else _BEFORE_COLOR for name in score]
        container = axes.bar(list(score), [100 * value for value in score.values()], 0.7, color=colors)
        axes.bar_label(container, fmt="%.0f", color=_TEXT_COLOR, weight="bold")
        middle = (len(score) - 1) / 2
        axes.set(xlim=(middle - 1.1, middle + 1.1), ylim=(0, 108))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(length=0)
    bars[0].set_ylabel("Balanced accuracy, %\n(simulated data)")
    return figure


def write_report(path: Path, result: DemoResult) -> None:
    write_page(path, "demo.html", result=result, figure_uri=encode_figure_uri(_draw_figure(result)))
