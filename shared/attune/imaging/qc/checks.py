"""Quality control checks of input volumes and of aligned brains."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from scipy import ndimage

from attune.imaging.errors import ScanRejectedError
from attune.imaging.result import QualityMetrics
from attune.imaging.template import load_brain_mask, load_template
from attune.imaging.volume import (
    Mask,
    Volume,
    Voxels,
    apply_axis_matrices,
    compute_dice,
    dilate_mask,
    fill_holes,
)
from attune.schema.recipe import Recipe

# Quality is measured on one fixed grid, so that the result does not depend on the model's recipe.
GRID = Recipe(voxel_size=4)

MIN_DICE = 0.89
MIN_SIMILARITY = 0.32
MIN_CONTRAST = 1.02
MAX_MISSING = 0.03
MAX_OUTSIDE = 0.015
_MIN_DISTINCT_VALUES = 12
# Side length, in voxels, of the blocks that are matched to the template independently.
_BLOCK_SIZE = 12
# Local contrast is clipped to this range, so that large ventricles or a lesion do not dominate.
_LOCAL_CONTRAST_RANGE = (0.8, 1.25)
# The filters for the local mean and the local white matter intensity. As matrices they are several times faster.
_LOCAL_MEAN_MATRICES = [ndimage.uniform_filter1d(np.eye(length), 7, axis=0) for length in GRID.shape]
_WHITE_MATTER_MATRICES = [ndimage.gaussian_filter1d(np.eye(length), 3, axis=0) for length in GRID.shape]


@dataclass(frozen=True)
class _Reference:
    """Template data on `GRID`. The arrays from `gray_matter` on have one entry per voxel of `eroded_mask`."""

    mask: Mask
    eroded_mask: Mask
    # MNI coordinates of a subsample of `mask`, as (3, n).
    points: NDArray[np.float64]
    gray_matter: Mask
    white_matter: Mask
    local_contrast: Voxels
    block_indices: NDArray[np.intp]
    # (voxels, blocks): local contrast minus its block's mean, and 0 in other blocks.
    block_patterns: Voxels
    # (27, voxels): flat indices of each voxel's 3 × 3 × 3 neighborhood.
    neighbor_indices: NDArray[np.intp]


def _compute_local_contrast(data: Voxels, mask: Mask) -> Voxels:
    """Divide each voxel by its neighborhood's mean, which cancels a bias field. The result is 1 outside `mask`."""
    weight = apply_axis_matrices(mask.astype(np.float32), _LOCAL_MEAN_MATRICES)
    local_sum = apply_axis_matrices(data * mask, _LOCAL_MEAN_MATRICES)
    return np.where(mask, data * weight / np.maximum(local_sum, 1e-6), np.float32(1))


@cache
def _build_reference() -> _Reference:
    mask = load_brain_mask(GRID)
    eroded_mask = ndimage.binary_erosion(mask, iterations=2)
    contrast = _compute_local_contrast(load_template(GRID), mask)[eroded_mask].clip(*_LOCAL_CONTRAST_RANGE)
    indices = np.argwhere(eroded_mask)
    block_keys = np.ravel_multi_index((indices // _BLOCK_SIZE).T, GRID.shape)
    block_indices = np.unique(block_keys, return_inverse=True)[1]
    membership = np.eye(block_indices.max() + 1, dtype=np.float32)[block_indices]
    shifts = product((-1, 0, 1), repeat=3)
    return _Reference(
        mask=mask,
        eroded_mask=eroded_mask,
        points=apply_affine(GRID.affine, np.argwhere(mask)[::5]).T,
        gray_matter=load_template(GRID, "gm")[eroded_mask] > 0.7,
        white_matter=load_template(GRID, "wm")[eroded_mask] > 0.8,
        local_contrast=contrast,
        block_indices=block_indices,
        block_patterns=membership * (contrast[:, None] - contrast @ membership / membership.sum(axis=0)),
        neighbor_indices=np.stack(
            [np.ravel_multi_index((indices + shift).T, GRID.shape) for shift in shifts]
        ),
    )


def _match_blocks(local_contrast: Voxels) -> Voxels:
    """Return the values in the eroded mask, after shifting each block by up to one voxel to fit the template.

    An affine transform cannot undo gradient distortion, which must not be reported as misalignment.
    """
    reference = _build_reference()
    shifted = local_contrast.clip(*_LOCAL_CONTRAST_RANGE).take(reference.neighbor_indices)
    best_shifts = (shifted @ reference.block_patterns).argmax(axis=0)[reference.block_indices]
    return np.asarray(shifted[best_shifts, np.arange(len(best_shifts))])


def _measure_tissue_contrast(data: Voxels, local_contrast: Voxels) -> float:
    """Return the ratio of white to gray matter intensity, each relative to the nearby white matter.

    Dark fluid lowers the cortex's intensity by partial volume in FLAIR as in T1, so voxels next to fluid are
    excluded. The remaining gray matter is darker than white matter only in a T1 scan.
    """
    reference = _build_reference()
    white_matter = np.zeros(data.shape, np.float32)
    white_matter[reference.eroded_mask] = reference.white_matter
    weight = apply_axis_matrices(white_matter, _WHITE_MATTER_MATRICES)
    local_sum = apply_axis_matrices(data * white_matter, _WHITE_MATTER_MATRICES)
    relative = (data * weight / np.maximum(local_sum, 1e-6))[reference.eroded_mask]
    is_tissue = ~dilate_mask(local_contrast <= _LOCAL_CONTRAST_RANGE[0])[reference.eroded_mask]
    white, gray = relative[reference.white_matter & is_tissue], relative[reference.gray_matter & is_tissue]
    return float(np.median(white) / max(np.median(gray), 1e-6)) if white.size and gray.size else 0.0


def check_voxels(volume: Volume) -> None:
    """Reject a constant volume or a label map before any preprocessing."""
    if volume.data.min() == volume.data.max():
        raise ScanRejectedError("blank", "The volume is blank: all voxels have the same value.")
    sample = volume.data.ravel()[:: max(volume.data.size // 50_000, 1) | 1]
    if len(np.unique(sample)) >= _MIN_DISTINCT_VALUES:
        return
    if (value_count := len(np.unique(volume.data))) < _MIN_DISTINCT_VALUES:
        message = f"The volume has only {value_count} distinct values: it is a mask, not a T1 scan."
        raise ScanRejectedError("not_t1", message)


def check_slices(volume: Volume) -> None:
    """Reject blank slices between slices with signal, which an interrupted transfer leaves."""
    signal = volume.data > 0
    projection = signal.sum(axis=0, dtype=np.uint16)
    for counts in (list(map(np.count_nonzero, signal)), projection.sum(axis=1), projection.sum(axis=0)):
        signal_fractions = np.multiply(counts, len(counts) / signal.size)
        filled = np.flatnonzero(signal_fractions > 0.15)
        if filled.size and not signal_fractions[filled[0] : filled[-1]].all():
            raise ScanRejectedError("cut_off", "Slices in the middle of the scan are blank.")


def measure_quality(brain: Voxels, field_of_view: Volume) -> tuple[QualityMetrics, Voxels]:
    """Compare an aligned brain with the template.

    Args:
        brain: The extracted brain on `GRID`.
        field_of_view: The bounding box of the scan's signal, in MNI coordinates.

    Returns:
        The metrics, and the local contrast minus 1 in the eroded mask, for duplicate detection.
    """
    reference = _build_reference()
    data = brain / max(float(brain[reference.eroded_mask].mean()), 1e-20)
    mask = fill_holes((data > 0.3) | (reference.eroded_mask & (data > 0.02)))
    local_contrast = _compute_local_contrast(data, mask)
    matched = _match_blocks(local_contrast)
    with np.errstate(invalid="ignore", divide="ignore"):
        similarity = np.corrcoef(matched, reference.local_contrast)[0, 1]
    metrics = QualityMetrics(
        dice=compute_dice(mask, reference.mask),
        similarity=float(np.nan_to_num(similarity)),
        contrast=_measure_tissue_contrast(data, local_contrast),
        missing=float(1 - mask[reference.eroded_mask].mean()),
        outside=float(field_of_view.find_points_outside(reference.points, np.eye(4)).mean(axis=2).max()),
    )
    return metrics, (local_contrast - 1)[reference.eroded_mask]


def check_quality(quality: QualityMetrics, *, preprocessed: bool) -> None:
    """Raise `ScanRejectedError` with the most probable cause if any metric is out of bounds."""
    if quality.outside > MAX_OUTSIDE and quality.similarity >= MIN_SIMILARITY:
        message = f"The brain is cut off: {quality.outside:.0%} of it is outside the field of view."
        raise ScanRejectedError("cut_off", message)
    if quality.dice >= MIN_DICE:
        if quality.missing > MAX_MISSING and quality.similarity >= MIN_SIMILARITY:
            raise ScanRejectedError("cut_off", f"{quality.missing:.0%} of the brain is missing.")
        if quality.contrast < MIN_CONTRAST:
            message = (
                f"White matter is no brighter than gray matter (ratio {quality.contrast:.2f}, minimum "
                f"{MIN_CONTRAST}): it is not a T1 scan."
            )
            raise ScanRejectedError("not_t1", message)
        if quality.similarity >= MIN_SIMILARITY:
            return
    values = f"(Dice {quality.dice:.2f}, similarity {quality.similarity:.2f})"
    if preprocessed:
        message = (
            f"The scan is not an extracted T1 brain in MNI space {values}. If it is raw, omit --preprocessed."
        )
        raise ScanRejectedError("not_mni", message)
    raise ScanRejectedError("misaligned", f"The scan does not align with the T1 template {values}.")
