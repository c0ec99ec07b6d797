"""A heat map of regional scores against pathology grades."""

from pathlib import Path

import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from attune.reports.html import write_page

# Correlations with a lower q-value are marked.
_FALSE_DISCOVERY_RATE = 0.05


def _get_color(rho: float) -> str:
    return to_hex(colormaps["RdBu_r"]((rho + 1) / 2))


def write_pathology_page(
    path: Path, table: pd.DataFrame, label: str, map_name: str, participant_count: int
) -> None:
    """`table` has one row per test, by ascending p-value. The heat map is an HTML table, so it is searchable."""
    regions = [
        (name, {test.grade: test for test in tests.itertuples()})
        for (_, name), tests in table.groupby(["region", "name"], sort=False)
    ]
    write_page(
        path,
        "pathology.html",
        label=label,
        map_name=map_name,
        participant_count=participant_count,
        grades=sorted(table["grade"].unique()),
        regions=regions,
        test_count=len(table),
        significant_count=int((table["q"] < _FALSE_DISCOVERY_RATE).sum()),
        max_q=_FALSE_DISCOVERY_RATE,
        get_color=_get_color,
    )
