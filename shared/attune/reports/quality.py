"""The quality report: each aligned brain with the template's outline, lowest quality first."""

import base64
import io
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from PIL import Image
from scipy import ndimage

from attune.imaging.dataset.records import PreparedCohort, PreparedScan, RejectedScan
from attune.imaging.qc import checks as qc_checks
from attune.imaging.result import PreprocessingResult
from attune.imaging.template import load_brain_mask
from attune.imaging.volume import Volume, Voxels
from attune.reports.html import encode_png_uri, write_page
from attune.schema.recipe import Recipe

# MNI coordinates of the sagittal, coronal and axial slices, and of the corner of the displayed cube.
_SLICE_POSITIONS_MM = (-8.0, -20.0, 12.0)
_CORNER_MM = (-100.0, -118.0, -92.0)
_SIDE_MM = 200


def _make_montage(volume: Volume, pixel_size_mm: float) -> Voxels:
    """Return the three slices side by side, in neurological orientation (left on the left)."""
    slices = []
    for axis, position in enumerate(_SLICE_POSITIONS_MM):
        shape, corner = [round(_SIDE_MM / pixel_size_mm)] * 3, np.add(_CORNER_MM, pixel_size_mm / 2)
        shape[axis], corner[axis] = 1, position
        slices.append(
            np.rot90(volume.sample(tuple(shape), from_matvec(pixel_size_mm * np.eye(3), corner)).squeeze())
        )
    return np.hstack(slices)


@cache
def _make_mask_montage(pixel_size_mm: float) -> Voxels:
    recipe = Recipe(voxel_size=2)
    smooth = ndimage.gaussian_filter(load_brain_mask(recipe).astype(np.float32), 1)
    return _make_montage(Volume(smooth, recipe.affine), pixel_size_mm)


def _encode_image(image: Image.Image, image_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()


def _render_outline() -> str:
    mask = _make_mask_montage(0.5) > 0.5
    edge = mask & ~ndimage.binary_erosion(mask, iterations=2)
    return encode_png_uri(
        _encode_image(Image.fromarray((edge[..., None] * [255, 176, 46, 255]).astype(np.uint8)), "png")
    )


def _render_thumbnail(path: Path, recipe: Recipe, result: PreprocessingResult) -> str:
    montage = _make_montage(Volume(np.load(path).astype(np.float32), recipe.affine), 2)
    if result.code:  # brain extraction may have failed, and the report must not show a face
        montage *= ndimage.binary_dilation(_make_mask_montage(2) > 0.5, iterations=5)
    white_level = np.quantile(montage[montage > 0], 0.99) if montage.any() else 1
    image = Image.fromarray((np.clip(montage / white_level, 0, 1) * 240).astype(np.uint8))
    return "data:image/jpeg;base64," + base64.b64encode(_encode_image(image, "jpeg")).decode()


def _compute_sort_key(item: PreparedScan | RejectedScan) -> float:
    quality = item.result.quality
    return quality.dice * quality.similarity if quality else -1


def write_quality_page(path: Path, cohort: PreparedCohort) -> None:
    def iterate_cards(items: tuple[PreparedScan | RejectedScan, ...]) -> Iterator[dict[str, object]]:
        for item in sorted(items, key=_compute_sort_key):
            if item.volume_path:
                thumbnail = _render_thumbnail(item.volume_path, cohort.recipe, item.result)
                yield {"scan": item.scan, "result": item.result, "thumbnail": thumbnail}

    displayed = {(str(item.scan.path), item.result.code) for item in cohort.rejected if item.volume_path}
    write_page(
        path,
        "quality.html",
        cohort=cohort,
        rejected=list(iterate_cards(cohort.rejected)),
        passed=iterate_cards(cohort.scans),
        problems=[problem for problem in cohort.problems if (problem.subject, problem.code) not in displayed],
        outline=_render_outline(),
        limits=qc_checks,
    )
