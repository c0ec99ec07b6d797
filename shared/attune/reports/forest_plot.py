"""A forest plot of paired results, as an HTML table with inline SVG. It imports no plotting library."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from attune.metrics.estimate import Estimate
from attune.metrics.paired_result import PairedResult
from attune.reports.html import render_fragment

# In SVG user units. The margin leaves room for the first and last tick labels.
_AXIS_WIDTH, _AXIS_MARGIN = 220, 16
_MAX_TICK_INTERVALS = 5


@dataclass(frozen=True)
class _Axis:
    ticks: tuple[float, ...]
    width: int = _AXIS_WIDTH

    def get_position(self, value: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(_AXIS_MARGIN + fraction * (self.width - 2 * _AXIS_MARGIN), 1)


def _make_axis(estimates: Sequence[Estimate], *included_values: float) -> _Axis:
    """Return an axis with round ticks that spans every interval and `included_values`."""
    values = [*included_values, *(bound for item in estimates for bound in (item.low, item.high))]
    low, high = min(values), max(values)
    min_step = max(high - low, 1e-3) / _MAX_TICK_INTERVALS
    power = 10 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
    first = math.floor(low / step)
    return _Axis(tuple(index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)))


def render_forest_plot(results: Mapping[str, PairedResult]) -> Markup:
    """Return an HTML fragment with one row for each site name, and one table for each metric in `results`."""
    plots = []
    for metric in dict.fromkeys(result.metric for result in results.values()):
        rows = {name: result for name, result in results.items() if result.metric == metric}
        levels = [estimate for row in rows.values() for estimate in (row.base, row.adapted)]
        plots.append(
            {
                "metric": metric,
                "rows": rows,
                "level_axis": _make_axis(levels, *((0.5, 1) if metric == "balanced_accuracy" else (0,))),
                "difference_axis": _make_axis([row.difference for row in rows.values()], 0),
            }
        )
    return render_fragment("forest_plot.html", plots=plots)
