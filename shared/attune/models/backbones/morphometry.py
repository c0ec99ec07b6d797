"""The encoder of the `morphometry` preset: tissue and shape maps that depend little on the scanner."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attune.models.backbones.compact import compute_brain_window
from attune.models.encoder import Encoder
from attune.models.layers.template_registration import GRAY_LEVEL, TemplateRegistration
from attune.ops.spatial import apply_matrix_along_axis, compute_foreground_mean
from attune.schema.recipe import Recipe

_CELL_MM = 4.0
# Cells nearer to the surface of the brain are excluded, because extraction tools disagree there.
_MIN_DEPTH_MM = 8.0
_FLUID_LEVEL = 0.3
# The channels are intensity, gray matter, local volume, displacement along x, y and z, and log head size.
# These are their typical standard deviations among adults, in cells of 4 mm.
_CHANNEL_STDS = (0.05, 0.15, 0.16, 0.33, 0.33, 0.33, 0.1)
# Each channel's share of the variance in a ridge regression. The second set relies on the displacement, which
# is noisier than the intensity but shifts less between scanners.
BALANCED_WEIGHTS = (1.0, 1.0, 0.5, 0.5 / 3, 0.5 / 3, 0.5 / 3, 0.05)
GEOMETRIC_WEIGHTS = (0.1, 0.1, 0.125, 0.5 / 3, 0.5 / 3, 0.5 / 3, 0.05)
_X_DISPLACEMENT_CHANNEL = 3
_CHANNEL_COUNT = len(_CHANNEL_STDS)


def compute_feature_gains(features: Tensor, channel_weights: Sequence[float]) -> Tensor:
    """Return the factors that scale a cohort's (scans, channels × cells) features for a ridge regression.

    They identify the cohort's members, so the caller multiplies them into the weights and does not store them.
    """
    # `var` is five times slower along this axis. Slices keep the temporary arrays small.
    variances = torch.cat([(part - part.mean(0)).square_().mean(0) for part in features.split(4096, 1)])
    variances = variances.view(_CHANNEL_COUNT, -1).clamp_min(1e-6)
    # The median keeps cells that hardly vary from dominating.
    precisions = 1 / (variances + variances.median(1, keepdim=True).values)
    precisions /= (variances * precisions).mean(1, keepdim=True)
    precisions[-1] = 1  # A cohort may lack the head size, so its typical variance is assumed.
    return (precisions * features.new_tensor(channel_weights)[:, None]).sqrt().flatten()


class _ChannelAffine(nn.Conv3d):
    """A scale and an offset for each channel, initially the identity."""

    def __init__(self) -> None:
        super().__init__(_CHANNEL_COUNT, _CHANNEL_COUNT, 1, groups=_CHANNEL_COUNT)
        nn.init.ones_(self.weight)
        self.get_parameter("bias").data.zero_()

    def forward_optimized(self, maps: Tensor) -> Tensor:
        """A convolution would copy the maps to channels-last layout."""
        return torch.addcmul(self.get_parameter("bias").view(-1, 1, 1, 1), maps, self.weight[:, 0])


class MorphometryEncoder(Encoder):
    """Each scan's departure from the template, after tissue normalization and nonlinear registration."""

    cache_inputs = True
    needs_mean_brain = False
    is_thread_safe = True
    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, recipe: Recipe) -> None:
        stride = max(1, round(_CELL_MM / recipe.voxel_size))
        window = compute_brain_window(recipe, stride)
        # Only gradient-based methods, such as `paper` and fine-tuning, change the block.
        super().__init__(recipe, [_ChannelAffine()], stride=stride, window=window)
        self.input_stride = stride
        self.cell_mm = stride * recipe.voxel_size
        self._recipe = recipe
        shape = [(axis.stop - axis.start) // stride for axis in window]
        self.registration = TemplateRegistration(shape, self.cell_mm)
        self.register_buffer("feature_mean", torch.zeros(_CHANNEL_COUNT, *shape))
        self.register_buffer("feature_scale", torch.zeros(_CHANNEL_COUNT, *shape))

    def fit_input_statistics(self, batches: Iterable[Tensor]) -> None:
        """Load the template and its maps. No batch is read, because a cohort's mean identifies its members."""
        brain, mask = (tensor.to(self.feature_mean.device) for tensor in self._load_template())
        brain = brain / compute_foreground_mean(brain)
        self.feature_mean.copy_(self._compute_maps(self.pool_volumes(brain[None, None]))[0])
        self.feature_scale.copy_(mask / brain.new_tensor(_CHANNEL_STDS).view(-1, 1, 1, 1))

    def pool_volumes(self, volumes: Tensor) -> Tensor:
        """Crop volumes (N, 1, X, Y, Z) to the window and average them in cells (N, x, y, z)."""
        cropped = volumes[(..., *self.window)].float()
        cells = (F.avg_pool3d(cropped, self.stride) if self.stride > 1 else cropped)[:, 0]
        # Pooling blurs the brain's edge, which would change the mean that encodes the head size.
        return cells * (compute_foreground_mean(volumes)[:, 0] / compute_foreground_mean(cells))

    def compute_features(self, cells: Tensor) -> Tensor:
        """Return the standardized maps (N, C, x, y, z) of the output of `pool_volumes`."""
        if not len(cells):
            return cells.new_empty(0, *self.feature_mean.shape)
        return self._compute_maps(cells).sub_(self.feature_mean).mul_(self.feature_scale)

    def preprocess_inputs(self, volumes: Tensor) -> Tensor:
        return self.compute_features(self.pool_volumes(volumes))

    def compute_background(self, mean_brain: Tensor) -> Tensor:
        """Return zeros, which is the template after standardization."""
        return torch.zeros_like(self.feature_mean)[None]

    def mirror_features(self, features: Tensor) -> Tensor:
        """Reflect maps (N, C, x, y, z) about the midsagittal plane."""
        first_x = self._recipe.affine[0, 3] / self._recipe.voxel_size + self.window[0].start
        x = (first_x + (self.stride - 1) / 2) / self.stride + torch.arange(features.shape[2]).to(features)
        mirrored = apply_matrix_along_axis(features, (1 - (x[:, None] + x).abs()).clamp_min(0), 2)
        mirrored[:, _X_DISPLACEMENT_CHANNEL] *= -1
        return mirrored

    def _compute_maps(self, cells: Tensor) -> Tensor:
        with torch.autocast(cells.device.type, enabled=False):
            intensity, displacement = self.registration(cells)
        gray_matter = torch.minimum(
            (intensity - _FLUID_LEVEL) / (GRAY_LEVEL - _FLUID_LEVEL), (1 - intensity) / (1 - GRAY_LEVEL)
        ).clamp_min(0)
        # The divergence is the log Jacobian determinant, to first order.
        components = displacement.unbind(1)
        derivatives = [torch.gradient(values, dim=axis)[0] for axis, values in enumerate(components, 1)]
        divergence = torch.stack(derivatives).sum(0)
        log_head_size = compute_foreground_mean(cells).log().expand_as(cells)
        return torch.stack([intensity, gray_matter, divergence, *components, log_head_size], 1)

    def _load_template(self) -> tuple[Tensor, Tensor]:
        """Copy the template into the model, so that it does not depend on the installed file.

        Returns:
            The template on the recipe's grid, and the mask of the cells that have features.
        """
        # Only training needs these, and they take 0.3 s to import.
        from scipy import ndimage

        from attune.imaging.template import load_brain_mask, load_template

        recipe = self._recipe
        images = [*(load_template(recipe, name) for name in ("t1", "gm", "wm")), load_brain_mask(recipe)]
        stacked = torch.tensor(np.stack(images), dtype=torch.float32)
        template, gray, white, brain = F.avg_pool3d(stacked[(..., *self.window)], self.stride)
        depth_mm = (
            ndimage.distance_transform_edt(F.pad(brain > 0.5, (1,) * 6))[1:-1, 1:-1, 1:-1] * self.cell_mm
        )
        mask = torch.from_numpy(depth_mm >= max(_MIN_DEPTH_MM, 1.4 * self.cell_mm))
        # A coarse grid has few pure cells, so each mask has at least a tenth of the cells.
        gray_mask = mask & (gray >= gray[mask].quantile(0.9).clamp_max(0.75))
        white_mask = mask & (white >= white[mask].quantile(0.9).clamp_max(0.9))
        self.registration.set_template(template, gray_mask, white_mask)
        return stacked[0], mask
