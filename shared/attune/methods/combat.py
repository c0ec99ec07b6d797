"""Parametric ComBat (Johnson et al.), to the pooled data or to a reference batch (Zhang et al.)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from attune.methods.calibration import FloatArray

_MAX_ITERATIONS = 100
_RELATIVE_TOLERANCE = 1e-6
_MIN_VARIANCE = 1e-12


@dataclass(frozen=True)
class CombatModel:
    """The mapping of one batch to the reference. The last axis of each array is the feature.

    Attributes:
        coefficients: The reference's intercept, then the effect of each covariate.
        location: The batch's additive effect, in the unit of the features.
        scale: The batch's residual standard deviation, relative to the reference's.
    """

    coefficients: FloatArray
    location: FloatArray
    scale: FloatArray

    def harmonize(self, features: FloatArray, covariates: FloatArray) -> FloatArray:
        """Remove the batch effect from (scans, features), and preserve the effect of each scan's covariates."""
        expected = self.coefficients[0] + covariates @ self.coefficients[1:]
        return np.asarray(expected + (features - expected - self.location) / self.scale)


def _estimate_batch_effect(
    count: int, sample_mean: FloatArray, sum_of_squares: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each feature's empirical Bayes mean and variance, from the moments of standardized residuals.

    The priors are normal and inverse-gamma, fitted across the features by the method of moments.
    """
    variance = np.maximum(sum_of_squares / max(count - 1, 1), _MIN_VARIANCE)
    prior_mean, prior_variance = sample_mean.mean(), sample_mean.var(ddof=1)
    prior_shape = 2 + variance.mean() ** 2 / max(variance.var(ddof=1), _MIN_VARIANCE)
    prior_rate = variance.mean() * (prior_shape - 1)
    for _ in range(_MAX_ITERATIONS):
        mean = (count * prior_variance * sample_mean + variance * prior_mean) / (
            count * prior_variance + variance
        )
        squared_error = sum_of_squares + count * (sample_mean - mean) ** 2
        previous, variance = variance, (prior_rate + squared_error / 2) / (count / 2 + prior_shape - 1)
        if np.allclose(variance, previous, rtol=_RELATIVE_TOLERANCE, atol=0):
            break
    return mean, variance


def fit_combat_models(
    iterate_features: Callable[[], Iterable[FloatArray]],
    covariates: FloatArray,
    batches: NDArray[np.intp],
    reference_batch: int | None = None,
) -> list[CombatModel]:
    """Fit a model for each batch, in two passes whose memory does not grow with the number of scans.

    Args:
        iterate_features: Returns an iterable of each scan's feature vector.
        covariates: (scans, columns) The values whose effects are preserved.
        batches: (scans,) Each scan's batch, from 0.
        reference_batch: The batch that the others are mapped to. None maps all to the pooled data.
    """
    counts = np.bincount(batches)
    design = np.column_stack([np.eye(len(counts))[batches], covariates])
    projections = zip(np.linalg.pinv(design, rcond=1e-8).T, iterate_features(), strict=True)
    coefficients = np.asarray(sum(np.outer(weights, features) for weights, features in projections))
    batch_means, effects = np.split(coefficients, [len(counts)])
    sums_of_squares = np.zeros_like(batch_means)
    for batch, row, features in zip(batches, design, iterate_features(), strict=True):
        sums_of_squares[batch] += (features - row @ coefficients) ** 2
    is_reference = np.array([reference_batch in (None, batch) for batch in range(len(counts))])
    intercept = np.average(batch_means[is_reference], 0, counts[is_reference])
    variance = np.maximum(sums_of_squares[is_reference].sum(0) / counts[is_reference].sum(), _MIN_VARIANCE)
    std, shared_coefficients, models = np.sqrt(variance), np.vstack([intercept, effects]), []
    for batch, count in enumerate(counts):
        if batch == reference_batch:
            location, scale = np.zeros_like(std), np.ones_like(std)
        else:
            mean, batch_variance = _estimate_batch_effect(
                count, (batch_means[batch] - intercept) / std, sums_of_squares[batch] / variance
            )
            location, scale = mean * std, np.sqrt(batch_variance)
        models.append(CombatModel(shared_coefficients, location, scale))
    return models
