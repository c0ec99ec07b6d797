"""Spearman correlation, with a confidence interval and a correction for multiple tests."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

# The large-sample approximations below do not hold for fewer participants.
MIN_PARTICIPANTS = 10


@dataclass(frozen=True)
class Correlation:
    """One test. `low` and `high` bound the 95% interval of `rho`, uncorrected for multiple tests."""

    participant_count: int
    rho: float
    low: float
    high: float
    p: float


def compute_spearman(scores: NDArray[np.floating], grades: NDArray[np.floating]) -> Correlation | None:
    """Skip NaN grades. Return None if too few participants remain, or if either variable is constant."""
    is_known = ~np.isnan(grades)
    scores, grades, count = scores[is_known], grades[is_known], int(is_known.sum())
    if count < MIN_PARTICIPANTS or not np.ptp(scores) or not np.ptp(grades):
        return None
    rho, p = stats.spearmanr(scores, grades)
    # Fisher's z, with Bonett and Wright's standard error for ranks.
    z = np.arctanh(np.clip(rho, -1 + 1e-12, 1 - 1e-12))
    low, high = np.tanh(stats.norm.interval(0.95, z, np.sqrt((1 + rho**2 / 2) / (count - 3))))
    return Correlation(count, float(rho), float(low), float(high), float(p))


def adjust_p_values(correlations: list[Correlation]) -> list[float]:
    """Return Benjamini-Hochberg q-values: the lowest false discovery rate at which each test is significant."""
    return list(map(float, stats.false_discovery_control([item.p for item in correlations])))
