"""Three orthogonal slices of a brain, with a color overlay."""

import base64
import io
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from PIL import Image

from attune.imaging.volume import Affine, Volume, Voxels
from attune.reports.color_scale import blend_overlay

Point = tuple[int, int, int]
# Radiological: the patient's right, and in a sagittal slice the front, is on the image's left.
Orientation = Literal["radiological", "neurological"]
# A box that contains any registered brain, in MNI coordinates.
_BOX_ORIGIN_MM, _BOX_SIZE_MM = (-80, -114, -76), (160, 196, 168)
# Includes margins for the labels above and below.
_IMAGE_HEIGHT_MM = 216


def find_peak(volume: Volume) -> Point:
    """Return the MNI coordinates of the map's maximum."""
    x, y, z = apply_affine(volume.affine, np.unravel_index(volume.data.argmax(), volume.data.shape)).round()
    return int(x), int(y), int(z)


def _encode_jpeg_uri(pixels: NDArray[np.uint8], zoom: float) -> str:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    size = round(zoom * image.width), round(zoom * image.height)
    image.resize(size, Image.Resampling.LANCZOS).save(buffer, "jpeg", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


@dataclass(frozen=True)
class OverlayRenderer:
    """Draws maps on one prepared scan. The scan is brain-extracted, so no image shows a face."""

    brain: Voxels
    affine: Affine
    orientation: Orientation

    @cached_property
    def _white_level(self) -> float:
        return float(np.quantile(self.brain[self.brain > 0], 0.99))

    def _extract_slices(self, values: Voxels, center: Point) -> NDArray[np.float32]:
        """Return sagittal, coronal and axial slices side by side at 1 mm."""
        volume, slices = Volume(values, self.affine), []
        for axis, position in enumerate(center):
            shape, origin = list(_BOX_SIZE_MM), list(_BOX_ORIGIN_MM)
            shape[axis], origin[axis] = 1, position
            plane = np.rot90(volume.sample(tuple(shape), from_matvec(np.eye(3), origin)).squeeze(axis))
            plane = np.fliplr(plane) if self.orientation == "radiological" else plane
            slices.append(np.pad(plane, (((_IMAGE_HEIGHT_MM - len(plane)) // 2,) * 2, (0, 0))))
        return np.hstack(slices)

    def render_map(self, levels: Voxels, center: Point, *, zoom: float) -> str:
        """Return a JPEG data URI at `zoom` pixels per mm. The colors saturate at levels of ±1."""
        gray = self._extract_slices(self.brain, center) / self._white_level
        return _encode_jpeg_uri(blend_overlay(gray, self._extract_slices(levels, center)), zoom)

    def render_attention(self, attention: Voxels, center: Point, *, zoom: float) -> str:
        """Return the scan darkened where `attention`, in [0, 1], is low. Colors are reserved for evidence."""
        brain = self.brain * (0.2 + 0.8 * attention / max(attention.max(), 1e-12))
        gray = self._extract_slices(brain.astype(np.float32), center) / self._white_level
        return _encode_jpeg_uri(blend_overlay(gray, np.zeros_like(gray)), zoom)
