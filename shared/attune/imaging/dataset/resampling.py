"""NIfTI images on a recipe's grid, and resampling to it from other grids in MNI space."""

from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike

from attune.errors import DataError
from attune.imaging.errors import ScanRejectedError
from attune.imaging.io.reader import open_image, read_voxels
from attune.imaging.volume import Affine, Voxels
from attune.schema.recipe import Recipe


def make_image(data: Voxels, affine: Affine, space: str) -> nib.Nifti1Image:
    image = nib.Nifti1Image(data, affine)
    image.set_sform(affine, space)
    image.set_qform(affine, space)
    image.header.set_xyzt_units("mm")
    return image


def make_mni_image(volume: ArrayLike, recipe: Recipe) -> nib.Nifti1Image:
    """Return a volume on the recipe's grid as a NIfTI image in MNI space."""
    return make_image(np.asarray(volume, dtype=np.float32), recipe.affine, "mni")


def resample_to_grid(path: Path, recipe: Recipe, *, labels: bool = False) -> Voxels:
    """Read an image in MNI space onto the recipe's grid. `labels` selects nearest-neighbor interpolation."""
    try:
        volume = read_voxels(open_image(path))[0]
    except ScanRejectedError as rejection:
        raise DataError(f"{path}: {rejection}") from rejection
    if labels:
        return volume.sample(recipe.shape, recipe.affine, order=0)
    return volume.resample(recipe.shape, recipe.affine)
