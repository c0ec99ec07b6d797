"""Heads: feature maps (N, C, x, y, z) to outputs (N, K)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Builds a head from the feature shape (C, x, y, z) and the number of outputs.
HeadFactory = Callable[[torch.Size, int], nn.Module]
_LINEAR_GAIN = 20.0


class LinearHead(nn.Linear):
    """One weight per channel and position, because position is informative in registered brains."""

    def __init__(self, feature_shape: torch.Size, output_count: int) -> None:
        super().__init__(math.prod(feature_shape), output_count)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        # shap warns about a leaf module whose class name it does not know. With a child, this is not a leaf.
        self.flatten = nn.Flatten()

    @torch.no_grad()
    def set_coefficients(self, weight: Tensor, bias: Tensor) -> None:
        """Make the outputs equal `features.flatten(1) @ weight.T + bias`."""
        self.weight.copy_(weight * math.sqrt(self.in_features) / _LINEAR_GAIN)
        self.bias.copy_(bias)

    def forward(self, features: Tensor) -> Tensor:
        # Adam's step size is the same for every weight, so the sum is scaled by the number of weights.
        with torch.autocast(features.device.type, enabled=False):
            sums = F.linear(self.flatten(features).float(), self.weight)
            return torch.add(self.bias, sums, alpha=_LINEAR_GAIN / math.sqrt(self.in_features))


def build_dense_head(feature_shape: torch.Size, output_count: int) -> nn.Module:
    """Build the three fully connected layers of Wang et al."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(math.prod(feature_shape), 1300),
        nn.ReLU(),
        nn.Linear(1300, 50),
        nn.ReLU(),
        nn.Linear(50, output_count),
    )


def build_pooled_head(feature_shape: torch.Size, output_count: int) -> nn.Module:
    """Build a 1³ convolution followed by global average pooling."""
    return nn.Sequential(nn.Conv3d(feature_shape[0], output_count, 1), nn.AdaptiveAvgPool3d(1), nn.Flatten())
