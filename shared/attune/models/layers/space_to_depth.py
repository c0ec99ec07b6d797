"""The block of the `paper` encoder, with an equivalent space-to-depth form that is faster for few channels.

Layers of 1 to 16 channels underuse tensor cores. With each 2×2×2 cell of voxels folded into channels,
the 5³ convolution becomes a 3³ one with eight times the channels, and pooling a maximum over a cell's
eight phases. That maximum commutes with BatchNorm's scaling, which then processes an eighth of the values.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attune.models.layers.conv_block import ConvBlock

# Folding costs 1.7 times the arithmetic, and is faster up to this many input channels.
_MAX_FOLDED_CHANNELS = {"cpu": 1, "cuda": 16}


def space_to_depth(volumes: Tensor) -> Tensor:
    """Return a view of (N, C, 2x, 2y, 2z) as (N, C, 2, 2, 2, x, y, z)."""
    scan_count, channels, x, y, z = volumes.shape
    cells = volumes.reshape(scan_count, channels, x // 2, 2, y // 2, 2, z // 2, 2)
    return cells.permute(0, 1, 3, 5, 7, 2, 4, 6)


def _fold_volumes(volumes: Tensor) -> Tensor:
    """Return (N, 8C, x, y, z) in channels-last layout. An axis of odd size is zero-padded."""
    x, y, z = volumes.shape[2:]
    cells = space_to_depth(F.pad(volumes, (0, z % 2, 0, y % 2, 0, x % 2)))
    return cells.permute(0, 5, 6, 7, 2, 3, 4, 1).flatten(4).contiguous().movedim(-1, 1)


def _fold_kernel(weight: Tensor) -> Tensor:
    """Convert (O, I, 5, 5, 5) to (8O, 8I, 3, 3, 3) by shifting the kernel in a 6³ window for each phase."""
    windows = F.pad(weight, (1,) * 6).unfold(2, 6, 1).unfold(3, 6, 1).unfold(4, 6, 1).flip(2, 3, 4)
    return _fold_volumes(windows.permute(2, 3, 4, 0, 1, 5, 6, 7).flatten(0, 3))


def _iterate_padding_views(cells: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
    """Yield views of the values in `cells` (N, x, y, z, 8, C) that are outside a grid of `shape`."""
    for axis, size in enumerate(shape):
        if size % 2:
            yield cells.unflatten(4, (2, 2, 2)).select(4 + axis, 1).select(1 + axis, -1)


class _MaxPoolWithMoments(torch.autograd.Function):
    """Reduces (N, x, y, z, 8, C) to each cell's maximum and each channel's sum and sum of squares.

    Autograd would read the input several times for each of the three. The input's padding is overwritten.
    """

    @staticmethod
    def forward(ctx: Any, cells: Tensor, shape: Sequence[int], compute_moments: bool) -> tuple[Tensor, ...]:
        sums = []
        if compute_moments:
            for plane in _iterate_padding_views(cells, shape):
                plane.zero_()
            rows = cells.flatten(4).flatten(0, 3)
            # A single pass. The running statistics are unused, and only select the dtype of the results.
            running_statistics = rows.new_zeros(
                2, rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32)
            )
            mean, variance = torch.batch_norm_update_stats(
                rows, running_statistics[0], running_statistics[1], 0.0
            )
            sums = [len(rows) * mean, len(rows) * (variance + mean.square())]
        for plane in _iterate_padding_views(cells, shape):
            plane.fill_(-torch.inf)
        planes = cells.flatten(2, 3).flatten(0, 1).movedim(-1, 1)
        pooled = F.max_pool2d(planes, (1, 8), return_indices=True)  # four times as fast as `max` on a CPU
        maxima, max_indices = (output.movedim(1, -1).reshape(*cells.shape[:4], 1, -1) for output in pooled)
        ctx.shape = shape
        ctx.save_for_backward(max_indices.to(torch.uint8) & 7, *([cells] if compute_moments else []))
        return maxima, *(phase_sums.view(8, -1).sum(0) for phase_sums in sums)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (max_indices, *saved), (maxima_gradient, *sum_gradients) = ctx.saved_tensors, gradients
        cells_gradient = maxima_gradient.new_empty(*max_indices.shape[:4], 8, max_indices.shape[5])
        if saved:
            # A CPU vectorizes only along the last axis, so the phases are merged into it.
            offsets, scales = (gradient.repeat(8) for gradient in sum_gradients)
            torch.addcmul(offsets, saved[0].flatten(4), 2 * scales, out=cells_gradient.flatten(4))
        else:
            cells_gradient.zero_()
        cells_gradient.scatter_add_(4, max_indices.long(), maxima_gradient)
        for plane in _iterate_padding_views(cells_gradient, ctx.shape):
            plane.zero_()
        return cells_gradient, None, None


_max_pool_with_moments: Callable[[Tensor, Sequence[int], bool], tuple[Tensor, ...]] = (
    _MaxPoolWithMoments.apply
)


class PooledConvBlock(ConvBlock):
    """A block with a kernel of 5³, whose pooling keeps the last voxel of an axis of odd size."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 5, pooling=nn.MaxPool3d(2, ceil_mode=True))

    def forward_optimized(self, volumes: Tensor) -> Tensor:
        use_folding = len(volumes) and volumes.shape[1] <= _MAX_FOLDED_CHANNELS[volumes.device.type]
        return self.forward_folded(volumes) if use_folding else super().forward_optimized(volumes)

    def forward_folded(self, volumes: Tensor) -> Tensor:
        """Compute the same outputs, gradients and running statistics as `forward`, in space-to-depth form."""
        convolution: Any = self[0]
        norm: Any = self[1]
        # A negative scale would turn the maximum into a minimum, so its sign is applied to the kernel.
        sign = torch.where(norm.weight < 0, -1.0, 1.0)
        cells = F.conv3d(
            _fold_volumes(volumes), _fold_kernel(convolution.weight * sign.view(-1, 1, 1, 1, 1)), padding=1
        )
        cells = cells.movedim(1, -1).contiguous().unflatten(4, (8, -1))
        maxima, *sums = _max_pool_with_moments(cells, volumes.shape[2:], norm.training)
        mean, variance = sign * norm.running_mean, norm.running_var
        if norm.training:
            voxel_count = volumes[:, 0].numel()
            mean = sums[0] / voxel_count
            variance = (sums[1] / voxel_count - mean.square()).clamp_min(0)
            with torch.no_grad():
                norm.num_batches_tracked += 1
                momentum = norm.momentum or 1 / norm.num_batches_tracked
                norm.running_mean.lerp_(sign * mean, momentum)
                norm.running_var.lerp_(variance * voxel_count / (voxel_count - 1), momentum)
        scale = sign * norm.weight * (variance + norm.eps).rsqrt()
        outputs: Tensor = torch.addcmul(norm.bias - mean * scale, maxima[..., 0, :], scale)
        return outputs.to(cells.dtype).relu().movedim(-1, 1)
