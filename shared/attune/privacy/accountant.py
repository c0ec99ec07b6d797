"""Accounting for Gaussian releases. A noise multiplier is the noise's standard deviation over the sensitivity.

Releases with multipliers σᵢ compose exactly, even if each is chosen after seeing the earlier ones, to a single
release with 1/σ² = Σ 1/σᵢ². dp-accounting converts between that σ and (ε, δ). Its import takes a second, so
it is deferred.
"""

from collections.abc import Iterable

DEFAULT_EPSILON, DEFAULT_DELTA = 8.0, 1e-5
# The fractions of a budget, in units of 1/σ², that one round and one shared evaluation take.
ROUND_FRACTION, EVALUATION_FRACTION = 1 / 6, 1 / 3
# Keeps the total of fractions that add up to 1 below the budget, despite rounding.
_ROUNDING_MARGIN = 1 + 1e-9


def compute_epsilon(noise_multipliers: Iterable[float], delta: float) -> float:
    """Return the total ε of releases with these multipliers, which is 0 for none."""
    precision = sum(multiplier**-2 for multiplier in noise_multipliers)
    if not precision:
        return 0.0
    import dp_accounting

    return float(dp_accounting.get_epsilon_gaussian(precision**-0.5, delta))


def compute_noise_multiplier(epsilon: float, delta: float, fraction: float) -> float:
    """Return the multiplier of a release that takes `fraction` of the budget (`epsilon`, `delta`)."""
    import dp_accounting

    return float(dp_accounting.get_sigma_gaussian(epsilon, delta) * _ROUNDING_MARGIN / fraction**0.5)
