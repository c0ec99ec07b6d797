"""Voxel values as feature vectors, for the baselines that are not networks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.template import load_brain_mask
from attune.imaging.volume import Mask, Volume, Voxels
from attune.schema.recipe import Recipe

_VOXEL_MM = 4.0


def _get_feature_grid(recipe: Recipe) -> Recipe:
    return recipe.replace(voxel_size=max(_VOXEL_MM, recipe.voxel_size))


def _load_on_feature_grid(scan: PreparedScan, recipe: Recipe) -> Voxels:
    volume, grid = scan.load_volume().astype(np.float32), _get_feature_grid(recipe)
    return volume if grid == recipe else Volume(volume, recipe.affine).resample(grid.shape, grid.affine)


@dataclass(frozen=True)
class VoxelMask:
    """Selected voxels of a 4 mm grid, or of the grid of `recipe` if that is coarser."""

    recipe: Recipe
    mask: Mask

    def extract_features(self, cohort: PreparedCohort) -> Voxels:
        """Return a (scans, voxels) matrix."""
        return np.stack([_load_on_feature_grid(scan, self.recipe)[self.mask] for scan in cohort.scans])

    def make_volume(self, features: NDArray[np.floating]) -> Voxels:
        """Return one scan's `features` on the grid of `recipe`, with 0 outside the mask."""
        volume = np.zeros(self.mask.shape, np.float32)
        volume[self.mask] = features
        return Volume(volume, _get_feature_grid(self.recipe).affine).sample(
            self.recipe.shape, self.recipe.affine
        )


def make_cohort_mask(cohort: PreparedCohort) -> VoxelMask:
    """Select the voxels where the cohort's mean scan exceeds a tenth of its maximum."""
    total = np.asarray(sum(_load_on_feature_grid(scan, cohort.recipe) for scan in cohort.scans))
    return VoxelMask(cohort.recipe, total > total.max() / 10)


def make_interior_mask(recipe: Recipe, margin_mm: float) -> VoxelMask:
    """Select the voxels at least `margin_mm` from every 4 mm voxel outside the template's brain mask."""
    template_grid, grid = recipe.replace(voxel_size=_VOXEL_MM), _get_feature_grid(recipe)
    depth = ndimage.distance_transform_edt(load_brain_mask(template_grid), _VOXEL_MM).astype(np.float32)
    return VoxelMask(recipe, Volume(depth, template_grid.affine).sample(grid.shape, grid.affine) >= margin_mm)
