"""Affine registration of an extracted brain to the template.

Inverse-compositional Gauss-Newton (Baker and Matthews): the Jacobian is the template's and is computed once,
so an iteration costs one interpolation of a few thousand points and one small linear solve.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from scipy import linalg, ndimage
from scipy.spatial.transform import Rotation

from attune.imaging.template import load_brain_mask, load_template
from attune.imaging.volume import Affine, Mask, Volume, Voxels, get_voxel_spacing
from attune.schema.recipe import Recipe

_GRID = Recipe(voxel_size=4)
_BRAIN_CENTER_MNI = np.array([0.0, -22.0, 10.0])
_BRAIN_RADIUS_MM = 80.0
# Initial pitch, roll and yaw in degrees. Pitch varies most between scans.
_INITIAL_ANGLES = [
    *((pitch, 0, 0) for pitch in (0, -25, 25, -50, 50)),
    *((0, roll, 0) for roll in (30, -30)),
    *((0, 0, yaw) for yaw in (30, -30)),
]

_AFFINE_BASIS = np.eye(12)
# Translations, rotations and an isotropic scale, as linear combinations of the entries of a 3 × 4 matrix.
_SIMILARITY_BASIS = np.stack(
    [
        *_AFFINE_BASIS[[3, 7, 11]],
        *(_AFFINE_BASIS[[1, 2, 6]] - _AFFINE_BASIS[[4, 8, 9]]),
        _AFFINE_BASIS[[0, 5, 10]].sum(axis=0),
    ],
    axis=1,
)


@dataclass(frozen=True)
class _PyramidLevel:
    # MNI coordinates, as (3, n).
    points: NDArray[np.float64]
    # One row per point: the template's derivatives by the twelve matrix entries, its value, and 1.
    design: NDArray[np.float64]
    blur_mm: float


def _compute_feature_image(data: Voxels, mask: Mask, sigma: NDArray[np.float64] | float) -> Voxels:
    """Add the mask to the intensity, so that the brain surface is matched regardless of tissue contrast."""
    scaled = np.minimum(data / max(float(np.median(data[mask])), 1e-20), 2) * mask
    return np.asarray(ndimage.gaussian_filter((scaled + 0.5 * mask).astype(np.float32), sigma, truncate=3))


@cache
def _build_level(stride: int, blur_mm: float) -> _PyramidLevel:
    mask = load_brain_mask(_GRID)
    image = _compute_feature_image(load_template(_GRID), mask, blur_mm / _GRID.voxel_size)
    sampled = np.zeros_like(mask)
    sampled[::stride, ::stride, ::stride] = True
    sampled &= ndimage.binary_dilation(mask, iterations=1 + stride)
    points = apply_affine(_GRID.affine, np.argwhere(sampled))
    gradient = np.stack(list(np.gradient(image, _GRID.voxel_size)), axis=-1)[sampled]
    offsets = np.column_stack([points - _BRAIN_CENTER_MNI, np.full(len(points), _BRAIN_RADIUS_MM)])
    jacobian = (gradient[:, :, None] * offsets[:, None, :]).reshape(-1, 12)
    return _PyramidLevel(
        points.T.copy(), np.column_stack([jacobian, image[sampled], np.ones(len(points))]), blur_mm
    )


class AffineRegistration:
    """Estimates the transform from MNI coordinates to a brain's coordinates.

    Args:
        brain: The extracted brain, with voxels of about 4 mm.
        mask: Its mask, on the same grid.
        field_of_view: The scanned volume. Points outside it are excluded from the fit.
    """

    def __init__(self, brain: Volume, mask: Mask, field_of_view: Volume) -> None:
        self._brain, self._mask, self._field_of_view = brain, mask, field_of_view
        self._feature_images: dict[float, Voxels] = {}

    def _fit(
        self, initial: Affine, level: _PyramidLevel, basis: NDArray[np.float64], max_iterations: int
    ) -> tuple[float, Affine]:
        """Return the correlation with the template (-1 if the fit fails) and the transform."""
        if level.blur_mm not in self._feature_images:
            sigma = level.blur_mm / get_voxel_spacing(self._brain.affine)
            self._feature_images[level.blur_mm] = _compute_feature_image(self._brain.data, self._mask, sigma)
        design = level.design @ linalg.block_diag(basis, np.eye(2))
        normal_matrix = design.T @ design
        centering = from_matvec(np.eye(3), _BRAIN_CENTER_MNI)
        transform = initial
        for _ in range(max_iterations):
            indices = self._brain.find_indices(level.points, transform)
            values = ndimage.map_coordinates(self._feature_images[level.blur_mm], indices, order=1)
            # Including these points would stretch a truncated brain to fill the template.
            beyond_faces = self._field_of_view.find_points_outside(level.points, transform, level.blur_mm)
            outside = beyond_faces.any(axis=(0, 1))
            values[outside] = 0
            solution = np.linalg.lstsq(
                normal_matrix - design[outside].T @ design[outside], design.T @ values
            )[0]
            if (gain := solution[-2]) < 0.05:
                return -1.0, initial
            update = (basis @ solution[:-2] / gain).reshape(3, 4)
            step_size = np.abs(update).max()
            update *= min(1, 0.15 / max(step_size, 1e-9))
            step = from_matvec(np.eye(3) + update[:, :3], update[:, 3] * _BRAIN_RADIUS_MM)
            transform = transform @ centering @ np.linalg.inv(centering @ step)
            if step_size < 1e-4 * level.blur_mm:
                break
        return float(np.corrcoef(values[~outside], design[~outside, -2])[0, 1]), transform

    def search(self) -> Affine:
        """Fit a similarity transform from each initial rotation, then an affine transform from the best one."""
        center = apply_affine(self._brain.affine, ndimage.center_of_mass(self._mask))
        brain_volume = np.count_nonzero(self._mask) * self._brain.voxel_volume
        scale = np.cbrt(brain_volume / (np.count_nonzero(load_brain_mask(_GRID)) * _GRID.voxel_size**3))
        fits = []
        for angles in _INITIAL_ANGLES:
            linear = scale * Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
            initial = from_matvec(linear, center - linear @ _BRAIN_CENTER_MNI)
            fits.append(self._fit(initial, _build_level(3, 6.0), _SIMILARITY_BASIS, 15))
        return self._fit(max(fits, key=lambda fit: fit[0])[1], _build_level(2, 4.0), _AFFINE_BASIS, 15)[1]

    def refine(self, initial: Affine) -> Affine:
        """Fit an affine transform at the finest level."""
        return self._fit(initial, _build_level(1, 2.0), _AFFINE_BASIS, 20)[1]
