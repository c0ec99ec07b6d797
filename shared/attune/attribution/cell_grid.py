"""Resampling of maps whose cells each cover several voxels of the model's grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attune.models.scanner_correction import Window
from attune.ops.spatial import apply_matrix_along_axis


@dataclass(frozen=True)
class CellGrid:
    """Along each axis, cell `i` covers `stride` voxels, starting at `window.start + i * stride`."""

    grid_shape: tuple[int, int, int]
    window: Window
    stride: int

    def _make_interpolation_matrices(self, maps: Tensor) -> Iterator[Tensor]:
        """Yield each axis's linear interpolation matrix (voxels, cells), which is 0 outside the window."""
        for size, axis_slice, cell_count in zip(self.grid_shape, self.window, maps.shape[-3:], strict=True):
            start, stop, _ = axis_slice.indices(size)
            coordinates = ((torch.arange(stop - start) + 0.5) / self.stride - 0.5).clamp(0, cell_count - 1)
            matrix = torch.zeros(size, cell_count)
            matrix[start:stop] = (1 - (coordinates[:, None] - torch.arange(cell_count)).abs()).clamp_min(0)
            yield matrix.to(maps.device)

    def interpolate_maps(self, maps: Tensor) -> Tensor:
        """Upsample maps (..., x, y, z) to the voxel grid, preserving their values. For attention."""
        for axis, matrix in enumerate(self._make_interpolation_matrices(maps), maps.dim() - 3):
            maps = apply_matrix_along_axis(maps, matrix, axis)
        return maps

    def distribute_maps(self, maps: Tensor) -> Tensor:
        """Upsample maps (..., x, y, z) to the voxel grid, preserving their sums. For SHAP values."""
        for axis, matrix in enumerate(self._make_interpolation_matrices(maps), maps.dim() - 3):
            maps = apply_matrix_along_axis(maps, matrix / matrix.sum(0), axis)
        return maps

    def aggregate_maps(self, maps: Tensor, stride: int, shape: Sequence[int]) -> Tensor:
        """Sum maps into `shape` larger cells of `stride` voxels. The last cells include any remainder."""
        for axis, cell_count in enumerate(shape, maps.dim() - 3):
            cell_indices = (torch.arange(maps.shape[axis]) * self.stride // stride).clamp_max(cell_count - 1)
            matrix = (cell_indices == torch.arange(cell_count)[:, None]).to(maps)
            maps = apply_matrix_along_axis(maps, matrix, axis)
        return maps
