"""Random transforms of a batch of volumes (N, 1, X, Y, Z), computed on its device."""

from collections.abc import Callable

import torch
from torch import Tensor

from attune.ops.spatial import apply_matrix_along_axis, evaluate_cosine_field, make_gaussian_matrix

Augmentation = Callable[[Tensor], Tensor]
_MAX_LOG_GAMMA = 0.3
_BIAS_FIELD_STRENGTH = 0.03


def apply_random_blur(volumes: Tensor) -> Tensor:
    """Apply the Gaussian blur of Wang et al., with a standard deviation of 0.1 to 1 voxel."""
    sigma = 0.1 + 0.9 * float(torch.rand(()))
    for axis in (2, 3, 4):
        matrix = make_gaussian_matrix(volumes.shape[axis], sigma, volumes.device)
        volumes = apply_matrix_along_axis(volumes, matrix, axis)
    return volumes


def apply_contrast_bias_crop(volumes: Tensor) -> Tensor:
    """Apply the gamma, bias field and crop of Lteif et al. The crop is a shift, which preserves the shape."""
    scan_count, device = len(volumes), volumes.device
    log_gamma = torch.empty(scan_count, 1, 1, 1, 1, device=device).uniform_(-_MAX_LOG_GAMMA, _MAX_LOG_GAMMA)
    coefficients = _BIAS_FIELD_STRENGTH * torch.randn(scan_count, 1, 3, 3, 3, device=device)
    bias_field = 1 + evaluate_cosine_field(coefficients, volumes.shape[2:])
    volumes = volumes.clamp_min(0) ** log_gamma.exp() * bias_field
    max_shift = max(1, volumes.shape[2] // 40)
    return volumes.roll(torch.randint(-max_shift, max_shift + 1, (3,)).tolist(), (2, 3, 4))
