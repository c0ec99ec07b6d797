"""Resampling from a recipe's grid to a scan's native grid. The manual documents this module's path."""

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike

from attune.imaging.dataset.records import PreparedScan
from attune.imaging.dataset.resampling import make_image
from attune.imaging.volume import Volume
from attune.schema.recipe import Recipe


def to_native(volume: ArrayLike, scan: PreparedScan, recipe: Recipe) -> nib.Nifti1Image:
    """Resample a map from the recipe's grid to the grid of the scan's source file.

    Args:
        volume: A map with the shape `recipe.shape`.
        scan: A scan from `open_cohort`. For an image of a derivative, the target is its raw source's grid.
        recipe: The recipe of the scan's cohort.

    Returns:
        A float32 image that overlays the source file.

    Raises:
        ValueError: `volume` has another shape, or `scan` has no native grid.
    """
    data, grid, to_mni = np.asarray(volume, dtype=np.float32), scan.result.native, scan.result.to_mni
    if data.shape != recipe.shape:
        raise ValueError(f"volume must have shape {recipe.shape}, got {data.shape}.")
    if grid is None:
        raise ValueError("scan has no native grid. Use a scan from `open_cohort`.")
    affine = np.array(grid.affine)
    resampled = Volume(data, recipe.affine).sample(grid.shape, np.array(to_mni or np.eye(4)) @ affine)
    return make_image(resampled, affine, "scanner" if to_mni else "mni")
