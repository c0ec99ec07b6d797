"""Simulated scanners. Shading and distortion are fixed for a scanner; noise is new in every scan."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from attune.ops.spatial import apply_matrix_along_axis, make_gaussian_matrix, warp_volumes
from attune.schema.recipe import Recipe
from attune.simulate.anatomy import ANATOMY_GRID, BRAIN_THRESHOLD, Brain

# Bounds the gamma exponent for a brain with almost no contrast.
_MAX_GRAY_WHITE_RATIO = 0.9


def generate_random_field(
    rng: np.random.Generator, channel_count: int, knot_count: int, shape: tuple[int, ...]
) -> Tensor:
    """Return a smooth field with a standard deviation of about 1, from `knot_count` knots per axis."""
    field = torch.from_numpy(rng.standard_normal((channel_count, *[knot_count] * 3), dtype=np.float32))
    for axis, size in enumerate(shape, 1):
        distance = torch.linspace(0, knot_count - 1, size)[:, None] - torch.arange(knot_count)
        field = apply_matrix_along_axis(
            field, F.normalize((-1.5 * distance**2).clamp_min(-20).exp(), dim=1), axis
        )
    return field


@dataclass(frozen=True)
class Scanner:
    """The effects of a scanner and of the brain extraction of its scans.

    Attributes:
        contrast: The amplitude of a sigmoid gain that separates white from gray matter. Negative merges them.
        blur: The standard deviation of the point spread function along each axis, in mm.
        noise: The standard deviation of the noise in a 2 mm voxel, relative to the brain's mean.
        shading: The standard deviation of the log of a smooth gain field.
        distortion: The standard deviation of a smooth displacement field, in mm.
        seed: Seeds the fields that all scans share.
        gray_level: The factor by which a gamma curve changes the ratio of gray to white matter.
        mask_margin: How far the brain mask extends beyond the anatomy's own, in mm. Negative clips the cortex.
        mask_variation: The standard deviation of that margin over the surface, in mm.
        head_scale: The apparent head size along each axis.

    The last three take effect only in `generate_preprocessed_cohort`.
    """

    contrast: float = 0.0
    blur: tuple[float, float, float] = (1.0, 1.0, 1.0)
    noise: float = 0.03
    shading: float = 0.0
    distortion: float = 0.0
    seed: int = 0
    gray_level: float = 1.0
    mask_margin: float = 0.0
    mask_variation: float = 0.0
    head_scale: tuple[float, float, float] = (1.0, 1.0, 1.0)

    @cached_property
    def _margin_mm(self) -> Tensor:
        field = generate_random_field(np.random.default_rng([self.seed, 2]), 1, 6, ANATOMY_GRID.shape)[0]
        return self.mask_margin + self.mask_variation * field

    @cached_property
    def _gain(self) -> Tensor:
        return (
            self.shading
            * generate_random_field(np.random.default_rng([self.seed, 0]), 1, 5, ANATOMY_GRID.shape)[0]
        ).exp()

    def compute_displacement(self, grid: Recipe) -> Tensor:
        return self.distortion * generate_random_field(
            np.random.default_rng([self.seed, 1]), 3, 5, grid.shape
        )

    def apply_gray_level(self, tissue: Tensor, brain: Brain) -> Tensor:
        """Apply the gamma curve that changes the gray-to-white ratio of `brain` by `gray_level`."""
        if self.gray_level == 1:
            return tissue
        gray, white = brain.tissue_levels
        gamma = 1 + math.log(self.gray_level) / math.log(min(gray / white, _MAX_GRAY_WHITE_RATIO))
        return white * (tissue / white) ** gamma

    def compute_mask(self, depth_mm: Tensor) -> Tensor:
        """Return the fraction of each anatomy voxel that brain extraction keeps."""
        return ((depth_mm + self._margin_mm) / ANATOMY_GRID.voxel_size + 0.5).clamp_(0, 1)

    def acquire_scan(self, brain: Tensor, shift_mm: Tensor, grid: Recipe, rng: np.random.Generator) -> Tensor:
        """Image a 2 mm brain, displaced by `shift_mm` (3, *grid.shape), on `grid`."""
        if self.contrast:
            brain = (
                (8 * brain).sub_(8.4).sigmoid_().mul_(2 * self.contrast).add_(1 - self.contrast).mul_(brain)
            )
        brain = brain * self._gain
        for axis, blur in enumerate(self.blur):
            # A large voxel also averages over its own width.
            sigma = (blur**2 + max(0, grid.voxel_size**2 - ANATOMY_GRID.voxel_size**2) / 12) ** 0.5
            brain = apply_matrix_along_axis(
                brain, make_gaussian_matrix(ANATOMY_GRID.shape[axis], sigma / ANATOMY_GRID.voxel_size), axis
            )
        image = warp_anatomy(brain, shift_mm, grid)
        sigma = self.noise * (ANATOMY_GRID.voxel_size / grid.voxel_size) ** 1.5
        noise = sigma * torch.from_numpy(rng.standard_normal(grid.shape, dtype=np.float32))
        return image.add(noise).abs() * (image > BRAIN_THRESHOLD)


def warp_anatomy(volume: Tensor, shift_mm: Tensor, grid: Recipe) -> Tensor:
    """Sample a volume of the anatomy grid at the voxels of `grid`, displaced by `shift_mm`."""
    # The shift as a fraction of each axis, including the difference in extent between the two grids.
    fractions = torch.empty_like(shift_mm)
    for axis, size in enumerate(grid.shape):
        index = torch.arange(size).view([-1 if a == axis else 1 for a in range(3)])
        position = (index * grid.voxel_size + shift_mm[axis]) / ANATOMY_GRID.voxel_size
        fractions[axis] = (position + 0.5) / ANATOMY_GRID.shape[axis] - (index + 0.5) / size
    return warp_volumes(volume[None, None], fractions)[0, 0]
