"""Simulated diseases: where tissue shrinks and darkens, and by how much in each class."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from attune.simulate.anatomy import ANATOMY_GRID


@dataclass(frozen=True)
class Lesion:
    """A soft ellipsoid in MNI coordinates.

    At severity 1, the CSF expands by `shrink` voxels of 2 mm, and the intensity falls by the fraction `darken`.
    """

    center: tuple[float, float, float]
    radii: tuple[float, float, float]
    shrink: float = 0.0
    darken: float = 0.0

    def mirror_x(self) -> "Lesion":
        x, y, z = self.center
        return Lesion((-x, y, z), self.radii, self.shrink, self.darken)


@dataclass(frozen=True)
class Disease:
    lesions: tuple[Lesion, ...]
    # The severity range of each class. The first class is the control.
    severity: Mapping[str, tuple[float, float]]


def make_bilateral(*lesions: Lesion) -> tuple[Lesion, ...]:
    return (*lesions, *(lesion.mirror_x() for lesion in lesions))


@cache
def compute_lesion_maps(lesions: tuple[Lesion, ...]) -> tuple[Tensor, Tensor]:
    """Return the `shrink` and `darken` value of each voxel."""
    axes = [
        ANATOMY_GRID.affine[a, 3] + ANATOMY_GRID.voxel_size * torch.arange(size)
        for a, size in enumerate(ANATOMY_GRID.shape)
    ]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).float()
    shrink, darken = torch.zeros(ANATOMY_GRID.shape), torch.zeros(ANATOMY_GRID.shape)
    for lesion in lesions:
        distance = ((coordinates - torch.tensor(lesion.center)) / torch.tensor(lesion.radii)).norm(dim=-1)
        inside = torch.sigmoid(8 * (1 - distance))
        shrink = shrink.maximum(lesion.shrink * inside)
        darken = darken.maximum(lesion.darken * inside)
    return shrink, darken


def _make_ventricle_lesion(shrink: float) -> Lesion:
    return Lesion((0, -14, 16), (28, 46, 18), shrink=shrink)


_MEDIAL_TEMPORAL = make_bilateral(
    Lesion((27, -23, -14), (11, 19, 11), shrink=0.5, darken=0.1),  # hippocampus
    Lesion((23, -4, -20), (10, 9, 10), shrink=0.5, darken=0.1),  # amygdala
    Lesion((24, -8, -33), (10, 13, 8), shrink=0.5, darken=0.1),  # entorhinal cortex
)
_FRONTOTEMPORAL = make_bilateral(
    Lesion((30, 38, 18), (26, 26, 30), shrink=0.12, darken=0.02),
    Lesion((50, -10, -2), (20, 36, 20), shrink=0.12, darken=0.02),
    Lesion((11, -18, 7), (10, 14, 9), darken=0.04),  # thalamus
)
# The change over 50 years, applied to the template only.
AGING_LESIONS = (_make_ventricle_lesion(0.9), Lesion((0, -18, 15), (90, 110, 90), shrink=0.3))

DISEASES = {
    "alzheimer": Disease((*_MEDIAL_TEMPORAL, _make_ventricle_lesion(0.4)), {"CN": (0, 0), "AD": (0.5, 1.3)}),
    "alzheimer3": Disease(
        (*_MEDIAL_TEMPORAL, _make_ventricle_lesion(0.4)), {"CN": (0, 0), "MCI": (0.45, 0.9), "AD": (1.1, 1.7)}
    ),
    "schizophrenia": Disease(
        (*_FRONTOTEMPORAL, _make_ventricle_lesion(0.15)), {"CN": (0, 0), "SZ": (0.6, 1.4)}
    ),
}
