"""Prediction intervals and acceptance of a model with a continuous target, in standardized units.

Without labels, a scanner that raises every estimate looks the same as an older or sicker population. So a
site's estimates are not recentered, and its intervals widen with the difference between the scanners instead.
"""

import numpy as np
from numpy.typing import NDArray

from attune.methods.acceptance import check_upper_limit
from attune.methods.calibration import FloatArray
from attune.schema.manifest import Task
from attune.schema.results import AcceptanceCheck, Calibration, ScoreModel

_COVERAGE = 0.9
# A different scanner's error, relative to the error at the source.
_SCANNER_ERROR_RATIO = 1.0
# A Gaussian source has 0.3% of its estimates beyond the first limit.
_MAX_STDS, _MAX_FRACTION_OUTSIDE = 3.0, 0.2


def fit_interval(outputs: FloatArray, values: FloatArray) -> Calibration:
    """Return the split conformal interval of held-out `outputs` (scans, 1)."""
    level = min(1, _COVERAGE * (1 + 1 / len(values)))
    margin = np.quantile(np.abs(outputs[:, 0] - values), level, method="higher")
    return Calibration(temperature=1, offset=(0,), margin=float(margin))


def widen_interval(calibration: Calibration, scanner_difference: float) -> Calibration:
    assert calibration.margin is not None
    factor = float(np.hypot(1, _SCANNER_ERROR_RATIO * scanner_difference))
    return calibration.replace(margin=calibration.margin * factor)


def compute_estimates(outputs: FloatArray, calibration: Calibration, target: Task) -> NDArray[np.float64]:
    """Return (scans, 3): the estimate and the ends of its interval, in the target's unit."""
    assert calibration.margin is not None
    estimates = (outputs - np.array(calibration.offset)) / calibration.temperature
    return np.asarray(target.mean + target.scale * (estimates + calibration.margin * np.array([0, -1, 1])))


def check_estimate_range(outputs: FloatArray, source: ScoreModel) -> AcceptanceCheck:
    """Check that few of a site's outputs are outside the range of the source's, where nothing was validated."""
    z_scores = (outputs[:, 0] - source.means[0][0]) / source.covariance[0][0] ** 0.5
    fraction = float(np.mean(~(np.abs(z_scores) <= _MAX_STDS)))
    return check_upper_limit("estimate_range", fraction, _MAX_FRACTION_OUTSIDE)
