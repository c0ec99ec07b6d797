"""The preprocessing parameters. They are stored in the bundle, so that every site applies the same ones."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from attune.schema.record import Record

# Shape at 1 mm, and the MNI coordinates of voxel (0, 0, 0). Axes run right, anterior, superior.
_GRIDS = {
    "mni2009c": ((193, 229, 193), (-96.0, -132.0, -78.0)),
    "mni152": ((182, 218, 182), (-91.0, -126.0, -72.0)),
}
# FSL's MNI152 grids store x from right to left, and start at this coordinate at every voxel size.
_FSL_FIRST_X_MM = 90.0


class Recipe(Record):
    """The grid and intensity scale of preprocessed scans.

    Attributes:
        version: The version of the grid's definition. In version 2, the default for `mni152`, that grid is FSL's
            at every voxel size. In version 1 it is FSL's only at 1 mm.
        grid: The name of the field of view in MNI space.
        voxel_size: The isotropic voxel size in mm, from 1 to 16.
        normalisation: `mean` scales the brain's mean to 1, and `minmax` its range to [0, 1]. The background
            is 0 in both.
    """

    version: Literal[1, 2] = 1
    grid: Literal["mni2009c", "mni152"] = "mni2009c"
    voxel_size: float = Field(4.0, ge=1, le=16)
    normalisation: Literal["mean", "minmax"] = "mean"

    @model_validator(mode="before")
    @classmethod
    def _set_default_version(cls, values: object) -> object:
        """Stored recipes always have a version, so only new ones are affected."""
        if isinstance(values, dict) and values.get("grid") == "mni152":
            return {"version": 2} | values
        return values

    @property
    def shape(self) -> tuple[int, int, int]:
        x, y, z = (math.ceil(extent / self.voxel_size) for extent in _GRIDS[self.grid][0])
        return x, y, z

    @property
    def affine(self) -> NDArray[np.float64]:
        """The transform from voxel indices to MNI coordinates in mm."""
        affine = np.diag([self.voxel_size] * 3 + [1.0])
        affine[:3, 3] = _GRIDS[self.grid][1]
        if self.grid == "mni152" and self.version >= 2:
            affine[0, 3] = _FSL_FIRST_X_MM - (self.shape[0] - 1) * self.voxel_size
        return affine

    def is_equivalent(self, other: "Recipe") -> bool:
        """Return whether both recipes give the same voxels, even if their versions differ."""
        return self.normalisation == other.normalisation and np.array_equal(self.affine, other.affine)
