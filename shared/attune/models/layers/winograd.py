"""Winograd convolution (Lavin and Gray), for training in float32 on a CPU.

oneDNN's direct convolution runs at the processor's peak, so only fewer multiplications are faster. Each axis that
is transformed divides their number by 2 to 3. The relative rounding error is about 1e-5, and that of bfloat16 4e-3.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# The interpolation points other than infinity. A tile uses as many as its input has voxels, less one.
_POINTS = (0, 1, -1, 1 / 2, -1 / 2, 2, -2, 3 / 4, -4 / 3)
# The largest tile, in output voxels, if one axis is transformed and if all are. Errors multiply across axes.
_MAX_TILE_SIZE_ONE_AXIS, _MAX_TILE_SIZE_ALL_AXES = 6, 4
# With fewer input channels, transforming a second axis costs more than it saves.
_MIN_CHANNELS_ALL_AXES = 32
_MIN_CHANNELS = 8
# In a smaller batch, transforming the kernel dominates. In a larger one, the transformed copies take gigabytes.
_MIN_VOXELS, _MAX_OUTPUT_VALUES = 1000, 2**27


class _SparseMatrix:
    """A matrix with `values` at (`rows`, `columns`), and its transpose, in compressed sparse row form."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> None:
        self._forms = []
        for outer, inner, size in ((rows, columns, shape[0]), (columns, rows, shape[1])):
            order = outer.argsort(stable=True)
            offsets = torch.searchsorted(outer[order], torch.arange(size))
            self._forms.append((inner[order].int(), offsets.int(), values[order]))

    def multiply(self, dense: Tensor, *, transposed: bool) -> Tensor:
        """Multiply along the first axis. `embedding_bag` is the fastest sparse product on a CPU."""
        indices, offsets, values = self._forms[transposed]
        rows = dense.detach().contiguous().flatten(1)
        product = F.embedding_bag(indices, rows, offsets, mode="sum", per_sample_weights=values)
        return product.view(-1, *dense.shape[1:])


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: _SparseMatrix, dense: Tensor, transposed: bool) -> Tensor:
        ctx.matrix, ctx.transposed = matrix, transposed
        return matrix.multiply(dense, transposed=transposed)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        return None, _multiply_sparse(ctx.matrix, gradients[0], not ctx.transposed), None


_multiply_sparse: Callable[[_SparseMatrix, Tensor, bool], Tensor] = _SparseProduct.apply


@lru_cache(64)
def _make_transforms(
    line_count: int, length: int, kernel_size: int, max_tile_size: int
) -> tuple[_SparseMatrix, Tensor, _SparseMatrix]:
    """Return B, G and A, for which the correlation of lines with a kernel is Aᵀ · ((G · kernel) ⊙ (B · lines)).

    The columns of B and A are (line, voxel), and their rows (point, line, tile), so they also pad and split the lines.
    """
    tile_size = min(
        range(2, max_tile_size + 1), key=lambda size: math.ceil(length / size) * (size + kernel_size - 1)
    )
    tile_count, point_count = math.ceil(length / tile_size), tile_size + kernel_size - 1
    points = torch.tensor(_POINTS[: point_count - 1], dtype=torch.float64)

    def evaluate_powers(count: int) -> Tensor:
        return torch.cat([torch.linalg.vander(points, N=count), torch.eye(count)[-1:]])

    def repeat_for_tiles(matrix: Tensor, padding: int) -> _SparseMatrix:
        shape = point_count, line_count, tile_count, matrix.shape[1]
        point, line, tile, offset = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        voxel, values = tile * tile_size + offset - padding, matrix.float()[point, offset]
        is_used = (voxel >= 0) & (voxel < length) & (values.abs() > 1e-9)
        rows, columns = (point * line_count + line) * tile_count + tile, line * length + voxel
        return _SparseMatrix(
            rows[is_used], columns[is_used], values[is_used], (math.prod(shape[:3]), line_count * length)
        )

    return (
        repeat_for_tiles(evaluate_powers(point_count).inverse().T, kernel_size // 2),
        evaluate_powers(kernel_size).float(),
        repeat_for_tiles(evaluate_powers(tile_size), 0),
    )


def _convolve_axis(
    convolve_rest: Callable[[Tensor, Tensor], Tensor], max_tile_size: int, inputs: Tensor, kernels: Tensor
) -> Tensor:
    """Convolve `inputs` (groups × N, length, ..., I) with each group's `kernels` (groups, size, ..., O, I).

    The transform turns the first spatial axis into more groups. `convolve_rest` does the same for the other axes.
    """
    to_inputs, to_kernels, to_outputs = _make_transforms(*inputs.shape[:2], kernels.shape[1], max_tile_size)
    products = convolve_rest(
        _multiply_sparse(to_inputs, inputs.flatten(0, 1), False),
        torch.tensordot(to_kernels, kernels, ([1], [1])).flatten(0, 1),
    )
    return _multiply_sparse(to_outputs, products, True).view(*inputs.shape[:-1], -1)


def _mix_channels(inputs: Tensor, kernels: Tensor) -> Tensor:
    return torch.bmm(inputs.view(len(kernels), -1, inputs.shape[1]), kernels.mT).flatten(0, 1)


def _convolve_planes_directly(planes: Tensor, kernels: Tensor) -> Tensor:
    outputs = F.conv2d(planes.movedim(-1, 1), kernels[0].permute(2, 3, 0, 1), padding=kernels.shape[1] // 2)
    return outputs.movedim(1, -1)


def _convolve_each_group(
    convolve: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, kernels: Tensor
) -> Tensor:
    return torch.cat(list(map(convolve, inputs.chunk(len(kernels)), kernels.split(1))))


def is_winograd_faster(volumes: Tensor, weight: Tensor) -> bool:
    """Return whether a training step gains from `convolve_by_winograd`. Inference always uses the direct form."""
    voxel_count = volumes[:, 0].numel()
    return (
        volumes.is_cpu
        and volumes.dtype == torch.float32
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and volumes.shape[1] >= _MIN_CHANNELS
        and _MIN_VOXELS <= voxel_count <= _MAX_OUTPUT_VALUES / len(weight)
    )


def convolve_by_winograd(volumes: Tensor, weight: Tensor) -> Tensor:
    """Equivalent to `conv3d(volumes, weight, padding="same")`, for float32 and a kernel of 3³ or 5³."""
    convolve_planes: Callable[[Tensor, Tensor], Tensor] = _convolve_planes_directly
    max_tile_size = _MAX_TILE_SIZE_ONE_AXIS
    if volumes.shape[1] >= _MIN_CHANNELS_ALL_AXES:
        max_tile_size = _MAX_TILE_SIZE_ALL_AXES
        convolve_lines = partial(_convolve_axis, _mix_channels, max_tile_size)
        convolve_planes = partial(_convolve_axis, convolve_lines, max_tile_size)
    outputs = _convolve_axis(
        partial(_convolve_each_group, convolve_planes),
        max_tile_size,
        volumes.movedim(1, -1),
        weight.permute(2, 3, 4, 0, 1)[None],
    )
    return outputs.movedim(-1, 1)
