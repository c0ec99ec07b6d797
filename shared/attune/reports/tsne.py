"""A page of t-SNE plots, each colored by site and by class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import NDArray

from attune.explain.embedding import NeighborAgreement
from attune.reports.html import encode_figure_uri, write_page

_UNKNOWN_COLOR = "#c9d1d9"
# Okabe and Ito's color-blind-safe palette, then 20 more colors.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#000000"]
_COLORS += [to_hex(colormaps["tab20b"](index)) for index in range(20)]


@dataclass(frozen=True)
class TsneView:
    """One model's embedding, before or after adaptation. Both mappings have the keys `site` and `class`."""

    model_name: str
    has_priors: bool
    stage: Literal["before", "after"]
    points: NDArray[np.float32]
    categories: Mapping[str, Sequence[str | None]]
    agreement: Mapping[str, NeighborAgreement | None]


def _render_scatter(points: NDArray[np.float32], colors: list[str]) -> str:
    figure = Figure(figsize=(3.6, 2.9), layout="constrained")
    axes = figure.subplots()
    order = np.random.default_rng(0).permutation(len(points))  # so that no cohort is always drawn on top
    x, y = points[order].T
    axes.scatter(x, y, c=[colors[index] for index in order], s=9, alpha=0.85, linewidths=0)
    axes.set_axis_off()
    return encode_figure_uri(figure)


def write_tsne_page(path: Path, views: Sequence[TsneView]) -> None:
    legends = {}
    palette = cycle(_COLORS)
    for variable in ("site", "class"):
        names = dict.fromkeys(
            name for view in views for name in view.categories[variable] if name is not None
        )
        legends[variable] = {name: next(palette) for name in names}

    def render_plot(view: TsneView, variable: str) -> str:
        colors = [legends[variable].get(name or "", _UNKNOWN_COLOR) for name in view.categories[variable]]
        return _render_scatter(view.points, colors)

    models = [list(group) for _, group in groupby(views, lambda view: view.model_name)]
    write_page(
        path,
        "tsne.html",
        models=models,
        legends=legends,
        unknown_color=_UNKNOWN_COLOR,
        render_plot=render_plot,
    )
