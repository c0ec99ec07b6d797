"""The MNI template (ICBM 2009a symmetric, brain only), read from nilearn's package data."""

from functools import cache
from importlib.metadata import distribution
from typing import Any, Literal

import nibabel as nib
import numpy as np
from numpy.typing import NDArray

from attune.imaging.volume import Affine, Mask, Volume, Voxels, fill_holes
from attune.schema.recipe import Recipe

Tissue = Literal["t1", "gm", "wm"]


@cache
def _read_template(tissue: Tissue) -> tuple[NDArray[np.uint8], Affine]:
    """Return the 1 mm image as stored. Importing nilearn would take longer than preprocessing a scan."""
    name = f"nilearn/datasets/data/mni_icbm152_{tissue}_tal_nlin_sym_09a_converted.nii.gz"
    image: Any = nib.Nifti1Image.from_filename(str(distribution("nilearn").locate_file(name)))
    return image.dataobj.get_unscaled(), image.affine


@cache
def _resample_template(tissue: Tissue | Literal["mask"], recipe: Recipe) -> Voxels:
    stored, affine = _read_template("t1" if tissue == "mask" else tissue)
    if tissue == "mask":
        brain = Volume((stored > int(stored.max()) // 5).astype(np.float32), affine)
        data = fill_holes(brain.resample(recipe.shape, recipe.affine) > 0.5).astype(np.float32)
    else:
        data = Volume(stored.astype(np.float32), affine).resample(recipe.shape, recipe.affine) / stored.max()
    data.flags.writeable = False
    return np.asarray(data)


def load_template(recipe: Recipe, tissue: Tissue = "t1") -> Voxels:
    """Return the T1 image or a tissue probability map on the recipe's grid: in [0, 1], and 0 outside the brain."""
    return _resample_template(tissue, recipe) * load_brain_mask(recipe)


def load_brain_mask(recipe: Recipe) -> Mask:
    return _resample_template("mask", recipe) > 0
