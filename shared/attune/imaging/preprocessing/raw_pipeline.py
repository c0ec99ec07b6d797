"""Brain extraction, bias correction and registration of a head in scanner space.

The network runs twice: first to locate the brain, then on the head aligned to MNI space, so that the mask
depends neither on head rotation nor on how much neck is in the field of view.
"""

import importlib
from dataclasses import dataclass
from typing import get_args

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from attune.imaging.errors import ScanRejectedError
from attune.imaging.preprocessing.bias_correction import estimate_bias_field
from attune.imaging.preprocessing.brain_extraction import load_network, predict_brain_probability
from attune.imaging.preprocessing.registration import AffineRegistration
from attune.imaging.template import Tissue, load_template
from attune.imaging.volume import (
    Affine,
    Mask,
    Volume,
    Voxels,
    compute_bounding_box,
    dilate_mask,
    fill_holes,
    keep_largest_component,
)
from attune.schema.recipe import Recipe

_CUBE_SIDE_MM = 256.0
_HEAD_CENTER_MNI = np.array([0.0, -12.0, -12.0])
_MIN_BRAIN_ML, _MAX_BRAIN_ML = 350, 2600
# Signal outside the predicted brain, as a fraction of its volume: up to 0.05 in published extracted brains,
# and 0.3 in an axial slab without face or neck.
_MAX_EXTRACRANIAL_FRACTION = 0.07
# Bounds on the singular values of the transform from MNI space to the scan.
_MIN_SCALE, _MAX_SCALE = 0.55, 1.4


@dataclass(frozen=True)
class ExtractedBrain:
    # Bias-corrected and 0 outside the mask, on the scan's native grid.
    brain: Volume
    mask: Volume
    to_mni: Affine


def _make_cube_grid(center: Voxels, side: int) -> tuple[tuple[int, ...], Affine]:
    spacing = _CUBE_SIDE_MM / side
    return (side,) * 3, from_matvec(spacing * np.eye(3), center - spacing * (side - 1) / 2)


def _suppress_background_noise(scan: Volume) -> Volume:
    """Zero air and bone in an MP2RAGE image, where they are noise as bright as tissue. Other scans are unchanged."""
    corners = np.ix_(*(np.r_[:4, -4:0] for _ in range(3)))
    air = scan.data[corners] / max(float(np.quantile(scan.data[::4, ::4, ::4], 0.99)), 1e-20)
    if np.median(air) < 0.25 or air.std() < 0.1:
        return scan
    differences = (np.abs(scan.data - np.roll(scan.data, 1, axis)) for axis in range(3))
    # A tissue boundary is smooth along at least one axis. Noise varies along all three.
    roughness = np.minimum.reduce([ndimage.uniform_filter(difference, 3) for difference in differences])
    return Volume(scan.data * (roughness < 0.5 * np.median(roughness[corners])), scan.affine)


def _estimate_head_center(head: Volume) -> Voxels:
    """Measure from the top of the head, because the field of view may extend to the shoulders."""
    coarse = head.downsample(6)
    points = apply_affine(
        coarse.affine, np.argwhere(keep_largest_component(coarse.data > coarse.data.mean()))
    )
    top = points[:, 2].max()
    x, y, _ = points[points[:, 2] > top - 130].mean(axis=0)
    return np.array([x, y, top - 105])


def _clean_mask(mask: Mask, affine: Affine) -> Volume:
    """Return the largest component with its holes filled. Reject the scan if its volume is implausible."""
    cleaned = Volume(fill_holes(keep_largest_component(mask)).astype(np.float32), affine)
    brain_ml = float(cleaned.data.sum()) * cleaned.voxel_volume / 1000
    if not _MIN_BRAIN_ML < brain_ml < _MAX_BRAIN_ML:
        message = (
            f"No whole brain was found ({brain_ml:.0f} mL). The scan is cut off, or is not a T1 of a head."
        )
        raise ScanRejectedError("no_brain", message)
    return cleaned


def create_registration(head: Volume, mask: Volume, field_of_view: Volume) -> AffineRegistration:
    """`head` and `mask` share a grid."""
    box = compute_bounding_box(mask.data > 0, margin=6)
    brain = Volume(head.data * mask.data, head.affine).crop(box).downsample(3.5)
    return AffineRegistration(brain, mask.crop(box).downsample(3.5).data > 0.5, field_of_view)


def _invert_transform(from_mni: Affine) -> Affine:
    """Return the inverse. Reject the scan if `from_mni` is a reflection or has an implausible scale."""
    scales = np.linalg.svd(from_mni[:3, :3], compute_uv=False)
    if np.linalg.det(from_mni) < 0 or scales.min() < _MIN_SCALE or scales.max() > _MAX_SCALE:
        raise ScanRejectedError("misaligned", "No plausible transform aligns the scan with the T1 template.")
    return np.asarray(np.linalg.inv(from_mni))


def _detect_existing_mask(head: Volume, probability: Voxels) -> Volume | None:
    """Return the mask of a scan that is already brain-extracted, or None for a head.

    A head has scalp outside the predicted brain, however tightly it is cropped or masked.
    """
    signal, brain = head.data > 0.3 * head.data[head.data > 0].mean(), probability > 0.5
    filled_signal, extracranial = fill_holes(signal), signal & ~dilate_mask(brain)
    nonzero_ml, signal_ml, brain_ml, extracranial_ml = (
        np.count_nonzero(mask) * head.voxel_volume / 1000
        for mask in (head.data, filled_signal, brain, extracranial)
    )
    has_scalp = brain_ml > _MIN_BRAIN_ML and extracranial_ml > _MAX_EXTRACRANIAL_FRACTION * brain_ml
    if has_scalp or nonzero_ml > 1.5 * _MAX_BRAIN_ML or signal_ml > _MAX_BRAIN_ML:
        return None
    return _clean_mask(filled_signal, head.affine)


def correct_bias(head: Volume, mask: Volume, *, voxel_mm: float = 6) -> tuple[Volume, Voxels]:
    """Return the corrected head and the bias field, both on the grid that `head` and `mask` share.

    The field is estimated on a grid with a spacing of `voxel_mm`.
    """
    coverage = mask.downsample(voxel_mm)
    brain = Volume(head.data * mask.data, head.affine).downsample(voxel_mm).data / np.maximum(
        coverage.data, 0.5
    )
    coarse_field = estimate_bias_field(
        Volume(brain.astype(np.float32), coverage.affine), coverage.data > 0.75
    )
    padded_field = Volume(np.pad(coarse_field, (0, 1), mode="edge"), coverage.affine)
    field = padded_field.resample(head.data.shape, head.affine)
    return Volume(head.data / field, head.affine), field


def preload_resources() -> None:
    """Load the libraries, the template and the CPU's network, so that the first scan is as fast as the next."""
    importlib.import_module("SimpleITK")
    load_network("cpu")
    for tissue in get_args(Tissue):
        load_template(Recipe(), tissue)


def extract_and_align(scan: Volume, device: str) -> ExtractedBrain:
    """`scan` is non-negative and cropped to its nonzero voxels. `device` runs the brain extraction network."""
    head = _suppress_background_noise(scan).downsample(2)
    shape, affine = _make_cube_grid(_estimate_head_center(head), 96)
    cube = Volume(head.resample(shape, affine), affine)
    probability = predict_brain_probability(cube.data, device)
    if existing_mask := _detect_existing_mask(cube, probability):
        probability = existing_mask.data
    to_mni = _invert_transform(
        create_registration(cube, _clean_mask(probability > 0.5, affine), scan).search()
    )

    # From here on, `aligned` and `mask` are on an MNI grid, by the initial estimate of `to_mni`.
    shape, affine = _make_cube_grid(_HEAD_CENTER_MNI, 128)
    cube = Volume(head.apply_transform(to_mni).sample(shape, affine), affine)
    if existing_mask:
        probability = existing_mask.apply_transform(to_mni).sample(shape, affine)
    else:
        probability = predict_brain_probability(cube.data, device)
    if not (probability > 0.5).any():
        raise ScanRejectedError("no_brain", "No brain was found. The scan is not a T1 of a head.")
    box = compute_bounding_box(probability > 0.5, margin=4)
    aligned = cube.crop(box)
    from_mni = np.asarray(np.linalg.inv(to_mni), dtype=np.float64)
    mask = _clean_mask(probability[box] > 0.5, from_mni @ aligned.affine).apply_transform(to_mni)
    aligned, field = correct_bias(aligned, mask)
    refinement = create_registration(aligned, mask, scan.apply_transform(to_mni)).refine(np.eye(4))
    to_mni = _invert_transform(from_mni @ refinement)

    mask = mask.apply_transform(from_mni)
    native = scan.crop(scan.compute_enclosing_box(mask))
    weight = Volume(mask.data / field, mask.affine).sample(native.data.shape, native.affine)
    return ExtractedBrain(Volume(native.data * weight, native.affine), mask, to_mni)
