"""A small MONAI DenseNet as the Attune preset `monai-densenet`."""

from monai.networks.nets import DenseNet
from torch import nn

import attune


def build_densenet(output_count: int) -> DenseNet:
    """Build the network as the code that trained its weights does."""
    return DenseNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=output_count,
        init_features=16,
        growth_rate=8,
        block_config=(2, 2),
    )


def split_densenet(network: DenseNet) -> tuple[list[nn.Module], nn.Module]:
    """Return the blocks that give the feature map, and the head that reads it."""
    return list(network.features), network.class_layers


PRESET = attune.wrap_classifier("monai-densenet", build_densenet, split_densenet, attune.Recipe(voxel_size=4))
