"""The encoder's first layer, which inverts the systematic effects of a site's scanner."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from attune.ops.spatial import (
    apply_matrix_along_axis,
    evaluate_cosine_field,
    make_gaussian_matrix,
    make_sampling_grid,
    sample_volumes,
)
from attune.schema.recipe import Recipe

# The number of cosine terms per axis of a smooth field. The shortest wavelength, about 65 mm, is too long
# to represent anatomy, so these parameters describe the scanner and may be sent to the coordinator.
FIELD_ORDER = 7
# The knots of the piecewise linear contrast curve, as multiples of the brain's mean intensity.
KNOTS = (0.0, 0.3, 0.55, 0.75, 0.9, 1.05, 1.2)
# The standard deviation of the Gaussian blur in unsharp masking.
SHARPEN_MM = 3.0

Window = tuple[slice, slice, slice]
FULL_WINDOW: Window = (slice(None), slice(None), slice(None))


def get_prior_deviations(device: torch.device) -> dict[str, Tensor]:
    """Return the prior standard deviation of each correction parameter. For fields it falls with frequency."""
    squared_orders = torch.arange(FIELD_ORDER, device=device).square()
    squared_frequency = squared_orders[:, None, None] + squared_orders[:, None] + squared_orders
    falloff = (squared_frequency <= 40) / (1 + squared_frequency / 12)
    one = torch.ones((), device=device)
    return {
        "shading": 0.05 * falloff,
        "contrast": 0.3 * one,
        "sharpening": 0.7 * one,
        "distortion": 1.5 * falloff,
    }


class ScannerCorrection(nn.Module):
    """Corrects shading, contrast, blur and distortion, in that order.

    The buffer names are tensor names in stored bundles.

    Attributes:
        fitted: 1 after a site has fitted the correction. At 0 the layer is the identity.
        unit: The brain's mean intensity.
        shading: Cosine coefficients of the log gain.
        contrast: The change of slope at each of `KNOTS`.
        sharpening: The amount of unsharp masking along each axis.
        distortion: Cosine coefficients of the displacement along each axis, in mm.
    """

    fitted: Tensor
    unit: Tensor
    shading: Tensor
    contrast: Tensor
    sharpening: Tensor
    distortion: Tensor

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.extent_mm = tuple(size * recipe.voxel_size for size in recipe.shape)
        field_shape = (FIELD_ORDER,) * 3
        self.register_buffer("fitted", torch.zeros(()))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("shading", torch.zeros(field_shape))
        self.register_buffer("contrast", torch.zeros(len(KNOTS)))
        self.register_buffer("sharpening", torch.zeros(3))
        self.register_buffer("distortion", torch.zeros(3, *field_shape))
        self._field_cache: tuple[object, Tensor, Tensor] | None = None

    @contextmanager
    def bypass_correction(self) -> Iterator[None]:
        """Make the layer the identity within the block."""
        fitted = self.fitted.clone()
        self.fitted.zero_()
        try:
            yield
        finally:
            self.fitted.copy_(fitted)

    def compute_gain(self, shape: torch.Size) -> Tensor:
        return evaluate_cosine_field(self.shading, shape[-3:]).exp()

    def get_knots(self) -> list[float]:
        """Return `KNOTS` in the intensity units of the volumes."""
        return (self.unit * self.unit.new_tensor(KNOTS)).tolist()

    def make_high_pass_matrix(self, size: int, axis: int) -> Tensor:
        """Return the identity minus the Gaussian blur matrix, for an axis of `size` voxels."""
        device = self.unit.device
        sigma = SHARPEN_MM * size / self.extent_mm[axis]
        return torch.eye(size, device=device) - make_gaussian_matrix(size, sigma, device)

    def compute_sampling_grid(self, shape: torch.Size) -> Tensor:
        """Return the distorted coordinates of each voxel, for `sample_volumes`."""
        extent_mm = self.distortion.new_tensor(self.extent_mm).view(3, 1, 1, 1)
        return make_sampling_grid(evaluate_cosine_field(self.distortion, shape[-3:]) / extent_mm)

    def restore_geometry(self, volumes: Tensor, sampling_grid: Tensor) -> Tensor:
        """Sharpen and resample. Both are linear in the image, so they commute with a mean over scans."""
        for axis, size in enumerate(volumes.shape[2:]):
            high_pass = self.sharpening[axis] * self.make_high_pass_matrix(size, axis)
            unsharp_mask = torch.eye(size, device=volumes.device) + high_pass
            volumes = apply_matrix_along_axis(volumes, unsharp_mask, 2 + axis)
        return sample_volumes(volumes, sampling_grid)

    def _get_fields(self, shape: torch.Size, window: Window) -> tuple[Tensor, Tensor]:
        """Return the gain and the window's sampling grid. They cost as much as one scan, so they are cached."""
        key = (shape, window, self.unit.device, self.shading.tolist(), self.distortion.tolist())
        if not self._field_cache or self._field_cache[0] != key:
            sampling_grid = self.compute_sampling_grid(shape)[window].contiguous()
            self._field_cache = (key, self.compute_gain(shape), sampling_grid)
        return self._field_cache[1:]

    def forward(self, volumes: Tensor, window: Window = FULL_WINDOW) -> Tensor:
        """Correct volumes (N, 1, X, Y, Z) on any grid with the recipe's extent, and crop them to `window`."""
        if not self.fitted:
            return volumes[(..., *window)]
        with torch.autocast(volumes.device.type, enabled=False):
            gain, sampling_grid = self._get_fields(volumes.shape[2:], window)
            unshaded = volumes.float() * gain
            # unshaded + Σ slope_change·relu(unshaded − knot), with the constant terms moved out of the loop.
            segments = list(zip(self.get_knots(), self.contrast.tolist(), strict=True))
            corrected = unshaded - sum(knot * slope_change for knot, slope_change in segments)
            for knot, slope_change in segments:
                corrected.add_(unshaded.clamp_min(knot), alpha=slope_change)
            return self.restore_geometry(corrected, sampling_grid)
