"""Random changes of scanner, applied to preprocessed scans. Their sizes are those seen between real cohorts."""

import math
from functools import cache

import torch
from torch import Tensor

from attune.ops.spatial import (
    apply_separable,
    compute_foreground_mean,
    make_cosine_matrix,
    make_gaussian_matrix,
    warp_volumes,
)

# Intensities are relative to the brain's mean.
_FLUID_LEVEL, _GRAY_LEVEL, _WHITE_LEVEL = 0.4, 0.8, 1.25
_FOREGROUND_THRESHOLD = 0.3
_SHARPENING_MM, _MASK_SMOOTHING_MM = 3.2, 4.0
_DISTORTION_MM = 1.0
_LOG_EXPONENT_STD = 0.4


_get_gaussian_matrix = cache(make_gaussian_matrix)
_get_cosine_matrix = cache(make_cosine_matrix)


def _blur_volume(volume: Tensor, sigma: float) -> Tensor:
    return apply_separable(volume, [_get_gaussian_matrix(size, sigma) for size in volume.shape])


@cache
def _get_spectrum(order: int) -> Tensor:
    squares = torch.arange(order).square()
    spectrum: Tensor = 1 / (1 + (squares[:, None, None] + squares[:, None] + squares) / 2)
    return spectrum / spectrum.square().sum().sqrt()


class _Sampler:
    def __init__(self, shape: torch.Size, seed: int) -> None:
        self._shape = shape
        self.generator = torch.Generator().manual_seed(seed)

    def draw_scalar(self, std: float) -> float:
        return std * float(torch.randn((), generator=self.generator))

    def draw_field(self, std: float, order: int = 4) -> Tensor:
        """Return a smooth random field with `order` cosines along each axis."""
        coefficients = torch.randn((order,) * 3, generator=self.generator) * _get_spectrum(order)
        return apply_separable(
            1.4 * std * coefficients, [_get_cosine_matrix(size, order) for size in self._shape]
        )


def randomize_scanner(volume: Tensor, voxel_size: float, seed: int) -> Tensor:
    """Return a scan (X, Y, Z) with another sharpness, contrast, shading, brain mask, distortion and noise.

    The foreground mean of `volume` is its head size, and that of the result is the size with the new mask.
    """
    sampler, head_size = _Sampler(volume.shape, seed), compute_foreground_mean(volume[None])[0].cpu()
    image = volume.cpu() / head_size
    foreground = (image > _FOREGROUND_THRESHOLD).float()
    mask = foreground.maximum(_blur_volume(foreground, _MASK_SMOOTHING_MM / voxel_size) > 0.75)

    # Stronger T1 weighting darkens fluid and gray matter together, nearly as a power does.
    image = image ** math.exp(sampler.draw_scalar(_LOG_EXPONENT_STD))
    image /= compute_foreground_mean(image)

    sharpening = sampler.draw_scalar(0.4)
    unsharp_masks = [
        torch.eye(size).lerp(
            _get_gaussian_matrix(size, _SHARPENING_MM / voxel_size), -sharpening - sampler.draw_scalar(0.15)
        )
        for size in image.shape
    ]
    image = apply_separable(image, unsharp_masks).clamp_min(0)

    white_gain = 0.15 + sampler.draw_scalar(0.3) + sampler.draw_field(0.1)
    fluid_gain = (sampler.draw_scalar(0.15) + sampler.draw_field(0.05)) * (image / _FLUID_LEVEL).clamp_max(1)
    image = (
        image
        + white_gain * (image.clamp(_GRAY_LEVEL, _WHITE_LEVEL) - _GRAY_LEVEL)
        + fluid_gain * (image.clamp(_FLUID_LEVEL, _GRAY_LEVEL) - _GRAY_LEVEL)
    ) * sampler.draw_field(0.03).exp()

    threshold = 0.45 + sampler.draw_scalar(0.12) + sampler.draw_field(0.12, order=6)
    image = image * ((_blur_volume(mask, _MASK_SMOOTHING_MM / voxel_size) - threshold) / 0.2 + 0.5).clamp(
        0, 1
    )
    volume_ratio = float((image > _FOREGROUND_THRESHOLD).sum() / mask.sum())

    # Affine registration stretches a tighter mask to the template's size. Shifts are fractions of each axis.
    shifts = []
    for axis, size in enumerate(image.shape):
        position = torch.linspace(-0.5, 0.5, size).view(-1, *[1] * (2 - axis))
        zoom = volume_ratio ** (1 / 3) - 1 + sampler.draw_scalar(0.005)
        shifts.append(zoom * position + sampler.draw_field(_DISTORTION_MM / (size * voxel_size)))
    image = warp_volumes(image[None, None], torch.stack(shifts))[0, 0]

    noise = sampler.draw_scalar(0.015) * torch.randn(image.shape, generator=sampler.generator)
    image = (image + noise * (image > 0)).clamp_min(0)
    return (image * (head_size * volume_ratio / compute_foreground_mean(image[None])[0])).to(volume.device)
