"""The encoder of the `paper` preset."""

from itertools import pairwise

from attune.models.encoder import Encoder
from attune.models.layers.space_to_depth import PooledConvBlock
from attune.schema.recipe import Recipe


class PaperEncoder(Encoder):
    """The encoder of Wang et al.: five blocks of 5³ convolution, BatchNorm, ReLU and max pooling."""

    def __init__(self, recipe: Recipe) -> None:
        blocks = [PooledConvBlock(*channels) for channels in pairwise([1, 8, 16, 32, 64, 128])]
        super().__init__(recipe, blocks, stride=32)
