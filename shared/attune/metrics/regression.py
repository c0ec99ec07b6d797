"""Metrics of a continuous target."""

import numpy as np

from attune.metrics.classification import FloatArray

REGRESSION_METRIC_NAMES = (
    "mean_absolute_error",
    "root_mean_squared_error",
    "mean_error",
    "r2",
    "correlation",
)


def compute_weighted_regression_metrics(
    values: FloatArray, estimates: FloatArray, weights: FloatArray
) -> dict[str, FloatArray]:
    """Return each defined metric of (scans,) `estimates` for each column of the (scans, draws) `weights`."""
    errors, total = estimates - values, weights.sum(0)

    def compute_mean(terms: FloatArray) -> FloatArray:
        return np.asarray(terms @ weights / total)

    def compute_covariance(first: FloatArray, second: FloatArray) -> FloatArray:
        first, second = first - first.mean(), second - second.mean()
        return compute_mean(first * second) - compute_mean(first) * compute_mean(second)

    metrics = {
        "mean_absolute_error": compute_mean(np.abs(errors)),
        "root_mean_squared_error": np.sqrt(compute_mean(errors**2)),
        "mean_error": compute_mean(errors),
    }
    if np.ptp(values) > 0:
        variance = compute_covariance(values, values)
        metrics["r2"] = 1 - compute_mean(errors**2) / variance
        if np.ptp(estimates) > 0:
            scale = np.sqrt(variance * compute_covariance(estimates, estimates))
            metrics["correlation"] = compute_covariance(values, estimates) / scale
    return metrics


def compute_regression_metrics(values: FloatArray, estimates: FloatArray) -> dict[str, float]:
    """Return the defined metrics of `REGRESSION_METRIC_NAMES`, for (scans,) true `values` and `estimates`."""
    metrics = compute_weighted_regression_metrics(
        np.asarray(values, np.float64), np.asarray(estimates, np.float64), np.ones((len(values), 1))
    )
    return {name: float(draws[0]) for name, draws in metrics.items()}
