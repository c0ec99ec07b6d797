"""The encoder interface: preprocessed volumes (N, 1, X, Y, Z) to feature maps (N, C, x, y, z)."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from attune.models.scanner_correction import FULL_WINDOW, ScannerCorrection, Window
from attune.schema.recipe import Recipe

_MAX_KERNEL_SIZE = 5


class Encoder(nn.Module):
    """The interface between a backbone and the code that trains, adapts and explains it.

    An encoder has a fixed stage, `preprocess_inputs`, and a trainable stage, `forward_blocks`. The defaults
    suit any module from volumes to feature maps: `Encoder(recipe, [module], stride=8)`. A backbone with its
    own fixed stage overrides `preprocess_inputs`, `fit_input_statistics` and `compute_background`. This is a
    base class and not a `typing.Protocol`, because an encoder must also be an `nn.Module`.

    Args:
        recipe: The preprocessing recipe, which defines the input grid.
        blocks: The trainable modules, in order. Where a block has a `forward_optimized` method, it is
            called instead of `forward`, and must give the same result.
        stride: Input voxels per feature map cell, along each axis.
        window: The part of the input grid that the feature map covers.

    Attributes:
        cache_inputs: Whether the output of `preprocess_inputs` is small enough to cache for a whole cohort.
        needs_mean_brain: Whether `compute_background` reads its argument.
        is_thread_safe: Whether several threads may evaluate the network at once.
        input_stride: Input voxels per cell of the output of `preprocess_inputs`, along each axis.
    """

    cache_inputs = False
    needs_mean_brain = True
    is_thread_safe = False
    input_stride = 1

    def __init__(
        self,
        recipe: Recipe,
        blocks: Sequence[nn.Module],
        *,
        stride: int,
        window: Window = FULL_WINDOW,
    ) -> None:
        super().__init__()
        self.scanner = ScannerCorrection(recipe)
        self.blocks = nn.ModuleList(blocks)
        self.input_shape = recipe.shape
        self.stride = stride
        self.window = window
        # The trainer sets this when a batch does not fit in memory.
        self.recompute_activations = False

    def fit_input_statistics(self, batches: Iterable[Tensor]) -> None:
        """Fit the fixed stage to batches of source volumes, before training. The default reads no batch."""

    def preprocess_inputs(self, volumes: Tensor) -> Tensor:
        """Apply the fixed stage. The default corrects for the scanner and crops to `window`."""
        corrected: Tensor = self.scanner(volumes, self.window)
        return corrected

    def compute_background(self, mean_brain: Tensor) -> Tensor:
        """Return the fixed stage's output for the source's mean brain (X, Y, Z), which may be downsampled."""
        return F.interpolate(mean_brain[None, None], self.input_shape, mode="trilinear")[(..., *self.window)]

    def forward_blocks(self, features: Tensor) -> Tensor:
        """Apply the trainable stage to the output of `preprocess_inputs`."""
        for block in self.blocks:
            forward: Callable[[Tensor], Tensor] = getattr(block, "forward_optimized", block)
            if features.is_cpu and min(features.shape[2:]) < _MAX_KERNEL_SIZE:
                # In bfloat16, oneDNN reads uninitialized memory for the gradient of a kernel larger than its input.
                with torch.autocast("cpu", enabled=False):
                    features = forward(features.to(self.scanner.unit.dtype))
            elif self.recompute_activations and torch.is_grad_enabled():
                features = checkpoint(forward, features, use_reentrant=False)
            else:
                features = forward(features)
        return features

    def forward(self, volumes: Tensor) -> Tensor:
        return self.forward_blocks(self.preprocess_inputs(volumes))
