"""The layers that let the `compact` encoder learn from a few hundred scans."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attune.models.layers.space_to_depth import space_to_depth

# The intensity of gray matter in a T1 scan whose brain has a mean of 1.
_GRAY_MATTER_INTENSITY, _GRAY_MATTER_WIDTH = 0.9, 0.15
_LEARNED_FEATURE_GAIN = 0.3


class TissueMaps(nn.Module):
    """Each cell's mean intensity and gray matter fraction, standardized over the source cohort.

    Registered brains are mostly alike. Subtracting their mean exposes the differences to the first training
    steps, so that the loss does not plateau for some seeds.
    """

    channel_count = 2
    mean: Tensor
    precision: Tensor

    def __init__(self, shape: Sequence[int], pool_size: int) -> None:
        super().__init__()
        self.pool_size = pool_size
        self.register_buffer("mean", torch.zeros(self.channel_count, *shape))
        self.register_buffer("precision", torch.ones(self.channel_count, *shape))

    def compute_maps(self, volumes: Tensor) -> Tensor:
        """Return the maps (N, 2, x, y, z) before standardization."""
        exponent = (volumes - _GRAY_MATTER_INTENSITY).square().mul_(-1 / _GRAY_MATTER_WIDTH**2)
        gray_matter = exponent.clamp_min_(-12).exp_()  # the clamp avoids denormals, which are slow on a CPU
        return torch.cat([F.avg_pool3d(channel, self.pool_size) for channel in (volumes, gray_matter)], 1)

    def fit_statistics(self, batches: Iterable[Tensor]) -> None:
        """Set `mean` and `precision` from batches of volumes."""
        total, total_squares, scan_count = torch.zeros_like(self.mean), torch.zeros_like(self.mean), 0
        for maps in map(self.compute_maps, batches):
            total += maps.sum(0)
            total_squares += maps.square().sum(0)
            scan_count += len(maps)
        self.mean.copy_(total / scan_count)
        variance = (total_squares / scan_count - self.mean.square()).clamp_min(0)
        # Adding the mean variance keeps nearly constant cells, such as the background, from dominating.
        self.precision.copy_((variance + variance.mean((1, 2, 3), keepdim=True) + 1e-8).rsqrt())

    def forward(self, volumes: Tensor) -> Tensor:
        return (self.compute_maps(volumes) - self.mean) * self.precision


class ShortcutBlock(nn.Module):
    """Concatenates learned features at half the resolution with the input, rearranged by `space_to_depth`.

    With the shortcut, the network can always represent a linear model of its input.
    """

    def __init__(self, learned: nn.Module) -> None:
        super().__init__()
        self.learned = learned

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([space_to_depth(maps).flatten(1, 4), _LEARNED_FEATURE_GAIN * self.learned(maps)], 1)
