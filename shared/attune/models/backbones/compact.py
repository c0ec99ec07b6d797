"""The encoder of the `compact` preset."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from attune.models.encoder import Encoder
from attune.models.layers.conv_block import ConvBlock
from attune.models.layers.tissue_maps import ShortcutBlock, TissueMaps
from attune.models.scanner_correction import Window
from attune.schema.recipe import Recipe

# A box that contains any registered brain, in MNI coordinates.
_BRAIN_BOUNDS_MM = ((-80, 80), (-112, 80), (-74, 86))
_TISSUE_CELL_MM = 8


def compute_brain_window(recipe: Recipe, stride: int) -> Window:
    """Return the part of the recipe's grid that contains the brain, in multiples of `stride` voxels."""
    slices = []
    for (low, high), origin, size in zip(_BRAIN_BOUNDS_MM, recipe.affine[:3, 3], recipe.shape, strict=True):
        start = max(0, round((low - origin) / recipe.voxel_size))
        cell_count = min(round((high - low) / recipe.voxel_size), size - start) // stride
        slices.append(slice(start, start + stride * cell_count))
    x, y, z = slices
    return x, y, z


class CompactEncoder(Encoder):
    """Standardized tissue maps in cells of about 8 mm, concatenated with the output of two convolutions."""

    cache_inputs = True
    needs_mean_brain = False

    def __init__(self, recipe: Recipe) -> None:
        pool_size = max(1, round(_TISSUE_CELL_MM / recipe.voxel_size))
        window = compute_brain_window(recipe, 2 * pool_size)
        convolutions = nn.Sequential(ConvBlock(TissueMaps.channel_count, 16, 4, 2), ConvBlock(16, 16, 3))
        super().__init__(recipe, [ShortcutBlock(convolutions)], stride=2 * pool_size, window=window)
        self.tissue = TissueMaps([(axis.stop - axis.start) // pool_size for axis in window], pool_size)
        self.input_stride = pool_size

    def fit_input_statistics(self, batches: Iterable[Tensor]) -> None:
        self.tissue.fit_statistics(volumes[(..., *self.window)] for volumes in batches)

    def preprocess_inputs(self, volumes: Tensor) -> Tensor:
        maps: Tensor = self.tissue(super().preprocess_inputs(volumes))
        return maps

    def compute_background(self, mean_brain: Tensor) -> Tensor:
        """Return zeros, which is the source's mean after standardization."""
        return torch.zeros_like(self.tissue.mean)[None]
