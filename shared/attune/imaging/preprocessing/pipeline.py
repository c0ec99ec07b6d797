"""Preprocess one volume onto a recipe's grid, and run quality control on it."""

import numpy as np
from numpy.typing import NDArray

from attune.imaging.errors import ScanRejectedError
from attune.imaging.preprocessing.outliers import MAX_RATIO_IN_BRAIN, MAX_RATIO_IN_HEAD, replace_outliers
from attune.imaging.qc import checks as qc_checks
from attune.imaging.qc.duplicates import compute_fingerprint
from attune.imaging.result import PreprocessingResult
from attune.imaging.template import load_brain_mask
from attune.imaging.volume import Volume, Voxels, compute_bounding_box, get_voxel_spacing
from attune.schema.recipe import Recipe

MAX_VOXEL_SIZE_MM = 6.0
MIN_EXTENT_MM = 50.0
MAX_EXTENT_MM = 1000.0


def _check_grid(volume: Volume, recipe: Recipe, *, preprocessed: bool) -> None:
    spacing = get_voxel_spacing(volume.affine)
    if preprocessed and np.abs(volume.affine[:3, :3] / spacing - np.eye(3)).max() > 0.01:
        message = "The grid is oblique, so the scan is not in MNI space. If it is raw, omit --preprocessed."
        raise ScanRejectedError("not_mni", message)
    if preprocessed and spacing.max() > recipe.voxel_size * 1.01:
        raise ScanRejectedError(
            "too_coarse",
            f"The scan was preprocessed at {spacing.max():.3g} mm, and the model needs {recipe.voxel_size:g} mm. "
            f"Use the raw scans, or preprocess them again with --voxel-size {recipe.voxel_size:g}.",
        )
    if not preprocessed and spacing.max() > MAX_VOXEL_SIZE_MM:
        message = f"The voxel size must be at most {MAX_VOXEL_SIZE_MM:g} mm, got {spacing.max():.3g} mm."
        raise ScanRejectedError("too_coarse", message)


def _crop_to_signal(volume: Volume) -> Volume:
    """Shift the background to 0, clip negative values, and crop to the bounding box of the rest."""
    data = volume.data
    background = np.median(data[:: data.shape[0] - 1, :: data.shape[1] - 1])
    minimum, negative_limit = data.min(), -0.2 * data.max()
    if minimum < negative_limit and np.mean(data < negative_limit) > 0.001:  # standardized, or with an offset
        data = np.where(data == background, 0, data - minimum)
    elif 0 < background == minimum and np.mean(data[::4, ::4, ::4] == background) > 0.3:
        data = data - background
    if not (signal := data > 0).any():
        raise ScanRejectedError("blank", "The volume has no voxel brighter than its background.")
    cropped = Volume(data, volume.affine).crop(compute_bounding_box(signal))
    qc_checks.check_slices(cropped)
    extent = np.array(cropped.data.shape) * get_voxel_spacing(cropped.affine)
    if extent.max() > MAX_EXTENT_MM:
        message = f"The scan spans {extent.max():.0f} mm, so the voxel size in its header is wrong."
        raise ScanRejectedError("no_brain", message)
    if min(cropped.data.shape) < 8 or extent.min() < MIN_EXTENT_MM:
        message = f"The scan spans only {extent.min():.0f} mm along one axis, too little for a brain."
        raise ScanRejectedError("cut_off", message)
    return Volume(np.maximum(cropped.data, 0), cropped.affine) if minimum < 0 else cropped


def resample_brain(recipe: Recipe, brain: Volume, mask: Volume | None) -> Voxels:
    """Resample to the recipe's grid, and zero the low intensities that blur or noise leave outside the brain."""
    if mask is None and get_voxel_spacing(brain.affine).max() < 0.99 * recipe.voxel_size:
        mask = Volume((brain.data > 0).astype(np.float32), brain.affine)
    if mask is None:
        data, template_mask = brain.resample(recipe.shape, recipe.affine), load_brain_mask(recipe)
        return np.where(template_mask | (data >= 0.15 * data[template_mask].mean()), data, 0)
    output = Volume(np.zeros(recipe.shape, np.float32), recipe.affine)
    region = output.crop(output.compute_enclosing_box(mask))  # a view of about half the voxels
    if region.data.size:
        weight = mask.resample(region.data.shape, region.affine) - 0.45
        weight /= (
            0.3  # a linear ramp instead of a threshold, so that the output is continuous in the transform
        )
        weight.clip(0, 1, out=weight)
        np.multiply(brain.resample(region.data.shape, region.affine), weight, out=region.data)
    return output.data


def normalize_intensity(data: Voxels, recipe: Recipe) -> NDArray[np.float16]:
    foreground = data > 0
    values = data[foreground]
    if not values.size:
        return data.astype(np.float16)
    scale = values.mean(dtype=np.float64) if recipe.normalisation == "mean" else values.max()
    normalized = np.zeros(data.shape, np.float16)
    normalized[foreground] = np.minimum(values / np.float32(scale), 1000)
    return normalized


def run_pipeline(
    volume: Volume, recipe: Recipe, *, preprocessed: bool, device: str = "auto"
) -> tuple[PreprocessingResult, NDArray[np.float16] | None]:
    """Preprocess one scan.

    Args:
        volume: The scan, with finite voxels.
        recipe: The output grid and intensity normalization.
        preprocessed: Skip brain extraction, bias correction and registration.
        device: The device for brain extraction: `auto`, `cpu` or `cuda[:N]`.

    Returns:
        The result, whose `code` is set if the scan is rejected, and the normalized volume. The volume is None
        if the scan is rejected before alignment.
    """
    try:
        qc_checks.check_voxels(volume)
        _check_grid(volume, recipe, preprocessed=preprocessed)
        volume, clipped_count = replace_outliers(volume, MAX_RATIO_IN_HEAD)
        field_of_view = brain = _crop_to_signal(volume)
        mask = to_mni = None
        if not preprocessed:
            from attune.imaging.preprocessing.raw_pipeline import extract_and_align  # imports torch and ITK

            extracted = extract_and_align(field_of_view, device)
            field_of_view, brain, mask = (
                part.apply_transform(extracted.to_mni)
                for part in (field_of_view, extracted.brain, extracted.mask)
            )
            to_mni = extracted.to_mni.tolist()
    except ScanRejectedError as rejection:
        return PreprocessingResult(code=rejection.code, message=str(rejection)), None
    brain, clipped_in_brain = replace_outliers(brain, MAX_RATIO_IN_BRAIN)
    data = resample_brain(recipe, brain, mask)
    is_qc_grid = np.array_equal(recipe.affine, qc_checks.GRID.affine)
    qc_data = data if is_qc_grid else resample_brain(qc_checks.GRID, brain, mask)
    quality, local_contrast = qc_checks.measure_quality(qc_data, field_of_view)
    result = PreprocessingResult(
        fingerprint=compute_fingerprint(local_contrast),
        to_mni=to_mni,
        quality=quality,
        clipped_voxels=clipped_count + clipped_in_brain,
    )
    try:
        qc_checks.check_quality(quality, preprocessed=preprocessed)
    except ScanRejectedError as rejection:
        result = result.replace(code=rejection.code, message=str(rejection))
    return result, normalize_intensity(data, recipe)
