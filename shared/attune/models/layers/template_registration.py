"""Tissue normalization and nonlinear registration of scans to the MNI template."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attune.ops.spatial import apply_separable, gather_values, make_gaussian_matrix

# After normalization, fluid is near 0.3, gray matter is at this level and white matter is at 1.
GRAY_LEVEL = 0.74
_MIN_CONTRAST = 0.02

# Each update is smoothed to the field's spacing, so the early iterations read only one voxel of each field
# cell: the one at this corner. The last iterations read every voxel.
_SPARSE_CORNERS = ((0, 0, 0), (1, 1, 1), (0, 1, 1), (1, 0, 0), (1, 0, 1), (0, 1, 0))
_DENSE_ITERATIONS = 2
_STEP_SIZE = 3.0
_FIELD_SPACING_MM = 8.0
# Standard deviations of the smoothing of each update and of the accumulated displacement.
_UPDATE_SMOOTHING_MM, _FIELD_SMOOTHING_MM = 6.0, 3.5
# At 4 mm, each entry takes 125 kB.
_MAX_CACHED_SCANS = 1280

Lattice = tuple[slice, ...]
_ALL_VOXELS: Lattice = (slice(None),) * 3


@lru_cache(_MAX_CACHED_SCANS)
def _get_cache_entry(key: bytes) -> list[Tensor]:
    """Return the list that holds the result for `key`. It is empty until the caller fills it."""
    return []


@dataclass(frozen=True)
class _SamplePoints:
    """The voxels of a lattice that are in or next to the template's brain. No force acts on any other.

    Attributes:
        shape: The shape of the lattice.
        indices: (points,) The flat index of each point in the lattice.
        coordinates: (3, points) Their positions, from -1 to 1 across the volume.
        template: (points,) The template's values.
        gradient: (3, points) Its gradient.
        tissues: The indices of the points in gray matter, and of those in white matter.
        upsampling: For each axis, the matrix from the field to the lattice.
        downsampling: For each axis, the matrix from the lattice to the field.
    """

    shape: torch.Size
    indices: Tensor
    coordinates: Tensor
    template: Tensor
    gradient: Tensor
    tissues: Sequence[Tensor]
    upsampling: Sequence[Tensor]
    downsampling: Sequence[Tensor]

    def scatter_values(self, values: Tensor) -> Tensor:
        """Return volumes (..., *shape) with `values` (..., points), and 0 elsewhere."""
        volumes = values.new_zeros(*values.shape[:-1], self.shape.numel())
        return volumes.scatter_(-1, self.indices.expand_as(values), values).view(
            *values.shape[:-1], *self.shape
        )


def _normalize_tissues(values: Tensor, tissues: Sequence[Tensor]) -> Tensor:
    """Map (scans, voxels) piecewise linearly: 0 to 0, gray matter to `GRAY_LEVEL`, white matter to 1."""
    gray, white = (gather_values(values, indices).median(1, keepdim=True).values for indices in tissues)
    gray = gray.clamp_min(1e-6)
    contrast = (white - gray).maximum(_MIN_CONTRAST * gray)
    extra_slope = (1 - GRAY_LEVEL) / contrast - GRAY_LEVEL / gray
    return (values - gray).relu_().mul_(extra_slope).addcmul_(values, GRAY_LEVEL / gray)


def _warp_normalized(volumes: Tensor, fields: Tensor, points: _SamplePoints) -> Tensor:
    """Return the (scans, points) values of the warped and normalized `volumes`."""
    displacements = gather_values(apply_separable(fields, points.upsampling).flatten(2), points.indices)
    voxel_sizes = 2 / volumes.new_tensor(volumes.shape[1:])[:, None]
    grids = torch.addcmul(points.coordinates, displacements, voxel_sizes)
    # grid_sample takes coordinates in the order (z, y, x), so the volumes are transposed instead.
    warped = F.grid_sample(volumes.permute(0, 3, 2, 1)[:, None], grids.mT[:, None, None], align_corners=False)
    return _normalize_tissues(warped.flatten(1), points.tissues)


class TemplateRegistration(nn.Module):
    """Demons registration (Thirion) with the template's gradient, on a displacement grid of about 8 mm.

    Args:
        shape: The grid of the template and of the scans.
        voxel_size: Its voxel size in mm.
    """

    template: Tensor
    gray_mask: Tensor
    white_mask: Tensor

    def __init__(self, shape: Sequence[int], voxel_size: float) -> None:
        super().__init__()
        self.register_buffer("template", torch.zeros(tuple(shape)))
        self.register_buffer("gray_mask", torch.zeros(tuple(shape), dtype=torch.bool))
        self.register_buffer("white_mask", torch.zeros(tuple(shape), dtype=torch.bool))
        step = max(1, round(_FIELD_SPACING_MM / voxel_size))
        self._lattices = [
            tuple(slice(offset % step, None, step) for offset in corner) for corner in _SPARSE_CORNERS
        ]
        self._lattices += [_ALL_VOXELS] * _DENSE_ITERATIONS
        # The points of each iteration, by a digest of the template and its device.
        self._schedules: dict[bytes, list[_SamplePoints]] = {}
        self._downsampling, self._smoothing, self._upsampling = [], [], []
        for size in shape:
            nodes = torch.arange(len(range(0, size, step)))
            positions = (torch.arange(size) / step).clamp_max(len(nodes) - 1)
            self._downsampling.append(make_gaussian_matrix(size, _UPDATE_SMOOTHING_MM / voxel_size)[::step])
            self._smoothing.append(make_gaussian_matrix(len(nodes), _FIELD_SMOOTHING_MM / voxel_size / step))
            self._upsampling.append((1 - (positions[:, None] - nodes).abs()).clamp_min(0))

    def set_template(self, template: Tensor, gray_mask: Tensor, white_mask: Tensor) -> None:
        """Store the T1 template and the masks of its purest gray and white matter."""
        self.gray_mask.copy_(gray_mask)
        self.white_mask.copy_(white_mask)
        tissues = [mask.flatten().nonzero()[:, 0] for mask in (self.gray_mask, self.white_mask)]
        normalized = _normalize_tissues(template.to(self.template).reshape(1, -1), tissues)
        self.template.copy_(normalized.view_as(self.template))

    def forward(self, volumes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized scans (N, X, Y, Z) in template space, and their displacements in voxels.

        The scans are 0 more than a voxel outside the template's brain.
        """
        # A round passes over each scan several times, and registration is most of the cost of a pass.
        prefix = hashlib.sha256(
            self.template.numpy(force=True).tobytes() + str(volumes.device).encode()
        ).digest()
        entries = [
            _get_cache_entry(prefix + hashlib.sha256(volume.tobytes()).digest())
            for volume in volumes.numpy(force=True)
        ]
        if prefix not in self._schedules:
            self._schedules = {prefix: list(map(self._select_points, self._lattices))}
        schedule = self._schedules[prefix]
        if missing := [index for index, entry in enumerate(entries) if not entry]:
            fields = self._estimate_fields(volumes[missing], schedule)
            warped = _warp_normalized(volumes[missing], fields, schedule[-1])
            for index, values, field in zip(missing, warped, fields, strict=True):
                entries[index][:] = values.half().cpu(), field.half().cpu()
        warped, fields = (torch.stack(tensors).to(volumes) for tensors in zip(*entries, strict=True))
        return schedule[-1].scatter_values(warped), apply_separable(fields, schedule[-1].upsampling)

    def _select_points(self, lattice: Lattice) -> _SamplePoints:
        device, gradient = (
            self.template.device,
            torch.stack(torch.gradient(self.template))[(slice(None), *lattice)],
        )
        is_selected = gradient.any(0) | (self.template[lattice] > 0)
        axes = [((2 * torch.arange(size, device=device) + 1) / size - 1) for size in self.template.shape]
        return _SamplePoints(
            shape=is_selected.shape,
            indices=is_selected.flatten().nonzero()[:, 0],
            coordinates=torch.stack(torch.meshgrid(*axes, indexing="ij"))[(slice(None), *lattice)][
                :, is_selected
            ],
            template=self.template[lattice][is_selected],
            gradient=gradient[:, is_selected],
            tissues=[
                mask[lattice][is_selected].nonzero()[:, 0] for mask in (self.gray_mask, self.white_mask)
            ],
            upsampling=[
                matrix[axis].to(device) for matrix, axis in zip(self._upsampling, lattice, strict=True)
            ],
            downsampling=[
                F.normalize(matrix[:, axis], p=1).to(device)
                for matrix, axis in zip(self._downsampling, lattice, strict=True)
            ],
        )

    def _estimate_fields(self, volumes: Tensor, schedule: Sequence[_SamplePoints]) -> Tensor:
        fields = volumes.new_zeros(len(volumes), 3, *map(len, self._smoothing))
        for points in schedule:
            errors = _warp_normalized(volumes, fields, points).sub_(points.template)
            errors /= errors.square().add_(points.gradient.square().sum(0) + 1e-3)
            update = apply_separable(
                points.scatter_values(errors[:, None] * points.gradient), points.downsampling
            )
            fields = apply_separable(fields.sub_(update, alpha=_STEP_SIZE), self._smoothing)
        return fields
