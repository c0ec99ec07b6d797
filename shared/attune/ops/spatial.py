"""Smooth fields, blurs and warps of volumes, implemented as small matrix products that are fast on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def apply_matrix_along_axis(volumes: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Multiply by `matrix` (output size, input size) along `axis`."""
    leading_shape, trailing_shape = volumes.shape[:axis], volumes.shape[axis + 1 :]
    if not trailing_shape:
        return volumes @ matrix.T
    stacked = volumes.reshape(math.prod(leading_shape), volumes.shape[axis], math.prod(trailing_shape))
    product = torch.bmm(matrix.expand(len(stacked), -1, -1), stacked)
    return product.view(*leading_shape, len(matrix), *trailing_shape)


def apply_separable(volumes: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply volumes (..., X, Y, Z) by one matrix along each of the last three axes."""
    leading_shape = volumes.shape[:-3]
    for matrix in reversed(matrices):
        # Each product moves the last axis to the front. That makes the matrices large, and needs no copy.
        lines = volumes.reshape(math.prod(leading_shape), -1, matrix.shape[1])
        volumes = torch.bmm(matrix.to(volumes).expand(len(lines), -1, -1), lines.mT)
    return volumes.view(*leading_shape, *map(len, matrices))


def gather_values(values: Tensor, indices: Tensor) -> Tensor:
    """Equivalent to `values[..., indices]`, which is several times slower on a CPU."""
    return values.gather(-1, indices.expand(*values.shape[:-1], -1))


def downsample_average(volumes: Tensor, shape: Sequence[int]) -> Tensor:
    """Equivalent to `adaptive_avg_pool3d`, whose CUDA kernel is slow because it uses one thread per window."""
    with torch.autocast(volumes.device.type, enabled=False):
        for axis, size in enumerate(shape, 2):
            if volumes.shape[axis] != size:
                identity = torch.eye(volumes.shape[axis], device=volumes.device)
                volumes = apply_matrix_along_axis(volumes, F.adaptive_avg_pool1d(identity, size).T, axis)
    return volumes


def make_gaussian_matrix(size: int, sigma: float, device: torch.device | None = None) -> Tensor:
    """Return the matrix (size, size) of a Gaussian blur with a standard deviation of `sigma` voxels."""
    indices = torch.arange(size, device=device)
    exponent = -0.5 * ((indices[:, None] - indices) / sigma) ** 2
    # Truncating the tails avoids denormals, which are slow on a CPU.
    return exponent.masked_fill(exponent < -12, -torch.inf).softmax(1)


def make_cosine_matrix(size: int, order_count: int, device: torch.device | None = None) -> Tensor:
    """Return the (size, order_count) values of the first cosines along an axis."""
    coordinates = (torch.arange(size, device=device) + 0.5) / size
    return torch.cos(torch.pi * coordinates[:, None] * torch.arange(order_count, device=device))


def evaluate_cosine_field(coefficients: Tensor, shape: torch.Size | tuple[int, ...]) -> Tensor:
    """Evaluate cosine series with `coefficients` (..., n, n, n) on a grid. The result is (..., *shape)."""
    field = coefficients
    for axis, size in enumerate(shape, field.dim() - 3):
        field = apply_matrix_along_axis(
            field, make_cosine_matrix(size, field.shape[axis], field.device), axis
        )
    return field


def make_sampling_grid(displacement: Tensor) -> Tensor:
    """Return the grid (x, y, z, 3) for `sample_volumes`. `displacement` (3, x, y, z) is in axis lengths."""
    axes = [(torch.arange(size, device=displacement.device) + 0.5) / size for size in displacement.shape[1:]]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij")) + displacement
    return (2 * coordinates - 1).flip(0).movedim(0, -1)


def sample_volumes(volumes: Tensor, sampling_grid: Tensor) -> Tensor:
    """Interpolate volumes (N, C, X, Y, Z) at `sampling_grid` (..., 3). The result is (N, C, ...)."""
    # The CPU kernel uses one thread per grid, so the grid is split into slices. With gradients it is not,
    # because the backward pass would allocate one volume per slice.
    needs_gradient = volumes.requires_grad or sampling_grid.requires_grad
    slice_count = len(sampling_grid) if volumes.is_cpu and not needs_gradient else 1
    # Scans are passed as channels, so that they share the interpolation weights.
    channels = volumes.flatten(0, 1).expand(slice_count, -1, -1, -1, -1)
    values = F.grid_sample(channels, sampling_grid.reshape(slice_count, 1, 1, -1, 3), align_corners=False)
    return values.transpose(0, 1).reshape(*volumes.shape[:2], *sampling_grid.shape[:-1])


def warp_volumes(volumes: Tensor, displacement: Tensor) -> Tensor:
    return sample_volumes(volumes, make_sampling_grid(displacement))


def compute_foreground_mean(volumes: Tensor) -> Tensor:
    """Return the mean of the positive voxels of each volume (..., X, Y, Z), as (..., 1, 1, 1)."""
    axes = (-3, -2, -1)
    positive = volumes.clamp_min(0)
    return (
        positive.sum(axes, keepdim=True) / positive.sign().sum(axes, keepdim=True).clamp_min(1)
    ).clamp_min(1e-12)
