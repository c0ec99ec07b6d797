"""3D arrays with a voxel-to-world affine, resampling, and mask operations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cc3d
import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from scipy import ndimage

Voxels = NDArray[np.float32]
Mask = NDArray[np.bool_]
Affine = NDArray[np.float64]
Shape = tuple[int, ...]

# Standard deviation of the anti-aliasing filter in voxels of the coarser grid: a FWHM of one voxel.
_ANTI_ALIAS_SIGMA = 0.425
_BAND_ROW_COUNT = 32


def get_voxel_spacing(affine: Affine) -> NDArray[np.float64]:
    spacing: NDArray[np.float64] = np.linalg.norm(affine[:3, :3], axis=0)
    return spacing


@dataclass(frozen=True)
class Volume:
    data: Voxels
    # Voxel indices to right-anterior-superior (RAS) coordinates in mm.
    affine: Affine

    @property
    def voxel_volume(self) -> float:
        """In mm³."""
        return float(abs(np.linalg.det(self.affine)))

    def apply_transform(self, transform: Affine) -> "Volume":
        """Return the same array with transformed world coordinates. Nothing is interpolated."""
        return Volume(self.data, transform @ self.affine)

    def crop(self, box: tuple[slice, ...]) -> "Volume":
        to_source = np.diag([*(axis_slice.step or 1 for axis_slice in box), 1.0])
        to_source[:3, 3] = [axis_slice.start or 0 for axis_slice in box]
        return Volume(self.data[box], self.affine @ to_source)

    def compute_enclosing_box(self, mask: "Volume") -> tuple[slice, ...]:
        """Return the slices of this grid that contain `mask`, with a margin of one voxel of each grid."""
        to_self = np.linalg.inv(self.affine) @ mask.affine
        foreground = mask.data > 0
        x, y = np.nonzero(foreground.any(axis=2))
        columns = foreground[x, y]  # the extremes of each column along z are its first and last voxel
        endpoints = [columns.argmax(axis=1), columns.shape[1] - 1 - columns[:, ::-1].argmax(axis=1)]
        indices = apply_affine(to_self, np.vstack([np.column_stack([x, y, z]) for z in endpoints]))
        margin = np.abs(to_self[:3, :3]).sum(axis=1) + 1
        bounds = [indices.min(axis=0) - margin, indices.max(axis=0) + margin + 1]
        starts, stops = np.maximum(bounds, 0).astype(int)
        return tuple(map(slice, starts.tolist(), stops.tolist()))

    def find_points_outside(
        self, points: NDArray[np.float64], transform: Affine, margin_mm: float = 0
    ) -> Mask:
        """Return whether each of `points` (3, n), once transformed, lies beyond each face, as (2, 3, n).

        `margin_mm` moves the faces inward.
        """
        indices = self.find_indices(points, transform)
        inset = margin_mm / get_voxel_spacing(self.affine)[:, None] - 0.5
        return np.array([indices < inset, indices > np.array(self.data.shape)[:, None] - 1 - inset])

    def find_indices(self, points: NDArray[np.float64], transform: Affine) -> NDArray[np.float64]:
        """Return the fractional voxel indices (3, n) of `points` (3, n) after `transform`."""
        to_self = np.linalg.inv(self.affine) @ transform
        return np.asarray(to_self[:3, :3] @ points + to_self[:3, 3:])

    def sample(self, shape: Shape, affine: Affine, *, order: int = 1) -> Voxels:
        """Interpolate on another grid, with 0 outside. `order` is 1 for trilinear and 0 for nearest neighbor."""
        if self.data.shape == shape and np.allclose(self.affine, affine, atol=1e-3):
            return self.data
        import SimpleITK as sitk  # four times as fast as SciPy on one core, and multithreaded

        # ITK orders the axes in reverse. Zero padding makes the edge decay to 0, where ITK would extend it.
        to_source = (np.linalg.inv(self.affine) @ affine)[2::-1]
        transform = sitk.AffineTransform(to_source[:, 2::-1].ravel().tolist(), (to_source[:, 3] + 1).tolist())
        interpolator = sitk.sitkLinear if order else sitk.sitkNearestNeighbor
        source = sitk.GetImageFromArray(np.pad(self.data, 1))
        sampled: Voxels = sitk.GetArrayFromImage(
            sitk.Resample(source, list(map(int, shape[::-1])), transform, interpolator)
        )
        return sampled

    def resample(self, shape: Shape, affine: Affine) -> Voxels:
        """Interpolate on another grid, with an anti-aliasing filter along each axis on which it is coarser."""
        to_source = np.linalg.inv(self.affine) @ affine
        steps = np.linalg.norm(to_source[:3, :3], axis=1)
        matrices = list(map(_make_blur_matrix, self.data.shape, steps))
        if np.abs(to_source[:3, :3] - np.diag(steps)).max() > 1e-6:
            data = apply_axis_matrices(self.data, matrices) if steps.max() > 1.1 else self.data
            return Volume(data, self.affine).sample(shape, affine)
        # On parallel grids, filtering and interpolation combine into one small matrix per axis.
        for axis, blur in enumerate(matrices):
            positions = (to_source[axis, 3] + steps[axis] * np.arange(shape[axis])).round(4)
            matrices[axis] = np.clip(1 - np.abs(positions[:, None] - np.arange(len(blur))), 0, None) @ blur
        return apply_axis_matrices(self.data, matrices)

    def downsample(self, min_spacing_mm: float) -> "Volume":
        """Resample each axis whose spacing is below `min_spacing_mm` to that spacing."""
        steps = np.maximum(min_spacing_mm / get_voxel_spacing(self.affine), 1)
        if steps.max() < 1 + 1e-6:
            return self
        affine = self.affine @ np.diag([*steps, 1])
        shape = tuple(int(length) for length in (np.array(self.data.shape) - 1) / steps + 1.001)
        return Volume(self.resample(shape, affine), affine)


def _make_blur_matrix(length: int, step: float) -> NDArray[np.float64]:
    sigma = _ANTI_ALIAS_SIGMA * np.sqrt(max(step**2 - 1, 0))
    return np.asarray(ndimage.gaussian_filter(np.eye(length), (0, sigma), truncate=3))


def _split_into_bands(matrix: NDArray[np.float64]) -> Iterator[tuple[slice, slice, Voxels]]:
    """Yield the rows, columns and values of blocks that together hold each nonzero entry of `matrix`."""
    for start in range(0, len(matrix), _BAND_ROW_COUNT):
        rows = slice(start, start + _BAND_ROW_COUNT)
        nonzero = np.flatnonzero(matrix[rows].any(axis=0))
        columns = slice(nonzero[0], nonzero[-1] + 1) if nonzero.size else slice(0)
        yield rows, columns, matrix[rows, columns].astype(np.float32)


def apply_axis_matrices(data: Voxels, matrices: Sequence[NDArray[np.float64]]) -> Voxels:
    """Multiply by one (output size, input size) matrix along each axis. The zeros around a band cost nothing."""
    if np.isfortran(data):
        return np.ascontiguousarray(apply_axis_matrices(data.T, matrices[::-1]).T)
    for matrix in matrices:
        # Each product moves its axis to the end, so that the next one is first and needs no copy.
        planes = data.reshape(len(data), -1).T
        product = np.empty((len(planes), len(matrix)), np.float32)
        for rows, columns, block in _split_into_bands(matrix):
            np.matmul(planes[:, columns], block.T, out=product[:, rows])
        data = product.reshape(*data.shape[1:], len(matrix))
    return data


def keep_largest_component(mask: Mask) -> Mask:
    labels, component_count = cc3d.connected_components(mask, connectivity=6, return_N=True)
    if component_count <= 1:
        return mask
    return np.asarray(labels == np.bincount(labels[mask]).argmax())


def fill_holes(mask: Mask) -> Mask:
    """Equivalent to `binary_fill_holes`. One labeling pass is several times faster."""
    labels = cc3d.connected_components(np.pad(~mask, 1, constant_values=True), connectivity=6)
    return np.asarray(labels[1:-1, 1:-1, 1:-1] != labels[0, 0, 0])


def dilate_mask(mask: Mask) -> Mask:
    """Equivalent to `binary_dilation`, and ten times as fast."""
    dilated = mask.copy()
    for axis in range(mask.ndim):
        source, target = mask.swapaxes(0, axis), dilated.swapaxes(0, axis)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
    return dilated


def compute_bounding_box(mask: Mask, margin: int = 0) -> tuple[slice, ...]:
    """Return the slices that contain a non-empty `mask`, extended by `margin` voxels."""
    projection = np.asarray(mask.any(axis=0))
    occupied = map(np.flatnonzero, (mask.any(axis=(1, 2)), projection.any(axis=1), projection.any(axis=0)))
    return tuple(
        slice(max(int(indices[0]) - margin, 0), int(indices[-1]) + 1 + margin) for indices in occupied
    )


def compute_dice(a: Mask, b: Mask) -> float:
    return float(2 * np.count_nonzero(a & b) / max(int(np.count_nonzero(a) + np.count_nonzero(b)), 1))
