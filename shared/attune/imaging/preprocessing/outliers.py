"""Replace the few voxels with extreme values that reconstruction spikes and integer overflow leave."""

from itertools import product

import numpy as np
from scipy import ndimage

from attune.imaging.volume import Volume

# The reference range is these quantiles of the foreground, so at most 2% of it can be extreme at each end.
_REFERENCE_QUANTILES = (0.02, 0.98)
_SAMPLE_SIZE = 200_000
# Upper limits, as multiples of the reference range. Scalp fat and vessels reach 3 in a real head; in an
# extracted brain, vessels reach 2.
MAX_RATIO_IN_HEAD = 8.0
MAX_RATIO_IN_BRAIN = 2.5
# A bright region above both sizes is anatomy, such as a hemorrhage, unless it exceeds MAX_RATIO_IN_HEAD.
_MAX_SPIKE_MM3, _MAX_SPIKE_VOXELS = 500, 8
# Interpolation undershoots by less than this fraction of the reference range. An overflowed integer is lower.
_MAX_UNDERSHOOT = 0.5
_NEIGHBOR_OFFSETS = np.array(list(product((-1, 0, 1), repeat=3)))


def replace_outliers(volume: Volume, max_ratio: float) -> tuple[Volume, int]:
    """Replace each extreme voxel by the median of its valid neighbors, or clip it if it has none.

    Clipping alone would leave a bright spot, which a classifier can be sensitive to.

    Args:
        volume: A scan with finite voxels. It is not modified.
        max_ratio: The upper limit, as a multiple of the reference range above its lower end or the background.

    Returns:
        The corrected volume and the number of voxels that were replaced.
    """
    data = volume.data
    stride = max(round((data.size / _SAMPLE_SIZE) ** (1 / 3)), 1)
    sample = data[::stride, ::stride, ::stride]
    sample = np.sort(sample, axis=None).astype(np.float64)  # makes the selection of quantiles trivial
    starts = np.flatnonzero(np.append(True, sample[1:] != sample[:-1]))
    values, counts = sample[starts], np.diff(starts, append=sample.size)
    # Masking and zero filling give many voxels one value, which must not dominate the quantiles.
    background = values[counts.argmax()] if counts.max() > 0.05 * sample.size else np.median(sample)
    if not (foreground := sample[sample != background]).size:
        return volume, 0
    low, high = np.quantile(foreground, _REFERENCE_QUANTILES)
    low, high = min(low, background), max(high, background)
    minimum, maximum = low - _MAX_UNDERSHOOT * (high - low), low + max_ratio * (high - low)
    if minimum <= data.min() and data.max() <= maximum:
        return volume, 0
    is_extreme = (data < minimum) | (data > low + MAX_RATIO_IN_HEAD * (high - low))
    labels = ndimage.label(data > maximum)[0]
    is_spike = np.bincount(labels.ravel()) <= max(_MAX_SPIKE_MM3 / volume.voxel_volume, _MAX_SPIKE_VOXELS)
    is_extreme |= is_spike[labels] & (labels > 0)
    if not is_extreme.any():
        return volume, 0
    indices = np.argwhere(is_extreme)
    neighbors = np.empty((len(indices), len(_NEIGHBOR_OFFSETS)), np.float32)
    for column, offset in enumerate(_NEIGHBOR_OFFSETS):
        positions = tuple((indices + offset).clip(0, np.array(data.shape) - 1).T)
        neighbors[:, column] = np.where(is_extreme[positions], np.nan, data[positions])
    has_neighbor = ~np.isnan(neighbors).all(axis=1)
    replacements = data[is_extreme].clip(low, high)
    replacements[has_neighbor] = np.nanmedian(neighbors[has_neighbor], axis=1)
    corrected = data.copy()
    corrected[is_extreme] = replacements
    return Volume(corrected, volume.affine), len(indices)
