"""N4 bias field estimation (Tustison et al.), with ITK's default settings and results.

ITK fits the B-spline to scattered points. The points are on a grid, so here each fit is one small matrix
product along each axis, which is 30 times as fast.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from attune.imaging.volume import Mask, Voxels, apply_axis_matrices

_BIN_COUNT, _PADDED_BIN_COUNT = 200, 512
# The assumed distribution of the log field: a Gaussian with this full width at half maximum.
_FIELD_FWHM = 0.15
_WIENER_NOISE = 0.01
# A level ends when the coefficient of variation of an update is below this.
_CONVERGENCE_THRESHOLD = 0.001


def _sharpen_intensities(log_values: Voxels) -> NDArray[np.float64]:
    """Return each value's expectation without the field, by deconvolving the histogram of `log_values`."""
    minimum = float(log_values.min())
    bin_width = max(float(log_values.max()) - minimum, 1e-6) / (_BIN_COUNT - 1)
    bins = np.arange(_PADDED_BIN_COUNT)
    centers = minimum + (bins - (_PADDED_BIN_COUNT - _BIN_COUNT) // 2) * bin_width
    fractions, whole_parts = np.modf((log_values - centers[0]) / bin_width)
    indices = whole_parts.astype(np.intp)
    histogram = np.bincount(indices, 1 - fractions, len(bins)) + np.bincount(
        indices + 1, fractions, len(bins)
    )

    sigma = _FIELD_FWHM / bin_width / np.sqrt(8 * np.log(2))
    gaussian = np.exp(-0.5 * (np.minimum(bins, len(bins) - bins) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
    transfer = np.fft.rfft(gaussian).real
    sharpened = np.fft.irfft(np.fft.rfft(histogram) * transfer / (transfer**2 + _WIENER_NOISE)).clip(min=0)
    moments, weights = np.fft.irfft(np.fft.rfft([centers * sharpened, sharpened]) * transfer)
    expectations = np.divide(moments, weights, out=np.zeros_like(moments), where=weights != 0)
    return np.asarray(expectations[indices] * (1 - fractions) + expectations[indices + 1] * fractions)


def _make_spline_basis(length: int, span_count: int) -> NDArray[np.float64]:
    """Return the (voxels, control points) values of a uniform cubic B-spline along one axis."""
    distances = np.abs(np.linspace(0, span_count, length)[:, None] - np.arange(-1, span_count + 2))
    return np.asarray(((2 - distances).clip(min=0) ** 3 - 4 * (1 - distances).clip(min=0) ** 3) / 6)


def estimate_log_field(image: Voxels, mask: Mask, max_iterations: Sequence[int]) -> Voxels:
    """Return the log of the multiplicative field.

    Args:
        image: A volume that is positive in `mask`.
        mask: The voxels to fit.
        max_iterations: The limit for each level. The first has one spline span, and each next twice as many.
    """
    log_values, log_field = np.log(image[mask]), np.zeros_like(image)
    residuals = np.zeros_like(image)
    for level, iteration_count in enumerate(max_iterations):
        # The B-spline approximation of Lee, Wolberg and Shin.
        bases = [_make_spline_basis(length, 2**level) for length in image.shape]
        projections = [basis.T**3 / (basis**2).sum(1) for basis in bases]
        weights = apply_axis_matrices(mask.astype(np.float32), [basis.T**2 for basis in bases])
        for _ in range(iteration_count):
            corrected = log_values - log_field[mask]
            residuals[mask] = corrected - _sharpen_intensities(corrected)
            update = apply_axis_matrices(
                apply_axis_matrices(residuals, projections) / weights.clip(1e-30), bases
            )
            log_field += update
            ratios = np.exp(-update[mask])
            if ratios.std() < _CONVERGENCE_THRESHOLD * ratios.mean():
                break
    return log_field
