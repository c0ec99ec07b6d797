"""The encoder of the `unet` preset."""

from itertools import pairwise

from torch import nn

from attune.models.encoder import Encoder
from attune.models.layers.conv_block import ConvBlock
from attune.schema.recipe import Recipe


class UNetEncoder(Encoder):
    """The encoder of Lteif et al.: the contracting path of a 3D U-Net."""

    def __init__(self, recipe: Recipe) -> None:
        blocks = []
        for in_channels, out_channels in pairwise([1, 64, 128, 256, 512]):
            blocks += [
                ConvBlock(in_channels, out_channels // 2, 3),
                ConvBlock(
                    out_channels // 2,
                    out_channels,
                    3,
                    pooling=nn.MaxPool3d(2) if out_channels < 512 else None,
                ),
            ]
        super().__init__(recipe, blocks, stride=8)
