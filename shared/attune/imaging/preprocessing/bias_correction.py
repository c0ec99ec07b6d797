"""Bias field estimation on a downsampled brain. The field is much smoother than that resolution.

N4 (Tustison et al.) needs hundreds of iterations to converge on a strong field. A polynomial fit to the
ratio of brain to template removes most of the field in one step, and N4 estimates the residual.
"""

import numpy as np

from attune.imaging.preprocessing.n4 import estimate_log_field
from attune.imaging.template import load_template
from attune.imaging.volume import Mask, Volume, Voxels, apply_axis_matrices
from attune.schema.recipe import Recipe

_GRID = Recipe(voxel_size=4)
_POLYNOMIAL_DEGREE = 4
_N4_ITERATIONS = (5, 5, 10)
_MAX_LOG_GAIN = 2.0


def _fit_polynomial_field(brain: Volume, mask: Mask) -> Voxels:
    """Return the log of the field. Cauchy weights reduce the influence of ventricles, atrophy and lesions."""
    shape = brain.data.shape
    expected = Volume(load_template(_GRID), _GRID.affine).resample(shape, brain.affine)
    tissue = mask & (expected > 0.5)
    powers = [
        np.vander(np.linspace(-1, 1, length), _POLYNOMIAL_DEGREE + 1, increasing=True) for length in shape
    ]
    is_term = np.indices((_POLYNOMIAL_DEGREE + 1,) * 3).sum(axis=0) <= _POLYNOMIAL_DEGREE
    x, y, z = (
        matrix[:, exponents][indices]
        for matrix, exponents, indices in zip(powers, np.nonzero(is_term), np.nonzero(tissue), strict=True)
    )
    design, log_ratio = x * y * z, np.log(brain.data[tissue] / expected[tissue])
    log_ratio -= np.median(log_ratio)
    weights = np.ones(len(log_ratio))
    for _ in range(6):
        coefficients = np.linalg.lstsq((design.T * weights) @ design, design.T @ (weights * log_ratio))[0]
        residuals = np.abs(log_ratio - design @ coefficients)
        weights = 1 / (1 + (residuals / (2 * np.median(residuals) + 1e-6)) ** 2)
    all_coefficients = np.zeros(is_term.shape, np.float32)
    all_coefficients[is_term] = coefficients
    return apply_axis_matrices(all_coefficients, powers).clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)


def estimate_bias_field(brain: Volume, mask: Mask) -> Voxels:
    """Return the multiplicative bias field. `brain` is in MNI space, with voxels of about 6 mm."""
    mask = mask & (brain.data > 0)
    initial_field = _fit_polynomial_field(brain, mask)
    residual_field = estimate_log_field(np.divide(brain.data, np.exp(initial_field)), mask, _N4_ITERATIONS)
    return np.asarray(np.exp(np.add(initial_field, residual_field)))
