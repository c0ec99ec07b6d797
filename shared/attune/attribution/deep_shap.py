"""SHAP values of a network's diagnosis logits, computed with the shap library's DeepExplainer."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from attune.attribution.cell_grid import CellGrid
from attune.attribution.integrated_gradients import compute_integrated_gradients
from attune.models.attention import AttentionHead
from attune.models.network import Network
from attune.schema.preset_name import BUILTIN_PRESET_NAMES

# Attribution is computed at the last layer whose cells are at most this large. That resolves anatomical
# regions, and avoids the backward pass through the largest layers of a 1 mm model.
MAX_CELL_MM = 8.0
# Gauss-Legendre quadrature on [-1, 1].
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(32)


class _PathIntegratedAttention(nn.Module):
    """An attention head with an additive attribution rule for softmax and M ⊙ F′, which shap lacks.

    DeepExplainer passes the scan and then the background as one batch, and uses the gradient as the
    multiplier. This module's gradient is the mean along the line between the two: the Aumann-Shapley value.
    """

    def __init__(self, head: AttentionHead) -> None:
        super().__init__()
        self.branch = head.branch
        self.compute_attention, self.compute_logits = head.compute_attention, head.compute_logits
        # Not registered as a submodule, because shap warns about every unknown layer type, even a linear one.
        self.compute_evidence = head.evidence.forward

    def forward(self, features: Tensor) -> Tensor:
        scores, evidence = self.branch(features), self.compute_evidence(features)
        logits = self.compute_logits(self.compute_attention(scores), evidence).detach()
        if not torch.is_grad_enabled():
            return logits
        fractions = scores.new_tensor((_QUADRATURE_NODES + 1) / 2).view(-1, 1, 1, 1, 1, 1)

        def interpolate_path(pair: Tensor) -> Tensor:
            scan, background = pair.detach().chunk(2)
            points = background.lerp(scan, fractions).repeat(1, 2, 1, 1, 1, 1)
            return (points + (pair - pair.detach())).flatten(0, 1)

        path_attention = self.compute_attention(interpolate_path(scores))
        path_logits = self.compute_logits(path_attention, interpolate_path(evidence))
        weights = path_logits.new_tensor(_QUADRATURE_WEIGHTS / 2)
        mean_logits: Tensor = torch.tensordot(weights, path_logits.unflatten(0, (len(fractions), -1)), 1)
        return logits + (mean_logits - mean_logits.detach())


def center_logits(logits: Tensor) -> Tensor:
    """Subtract the mean over classes, which leaves the probabilities unchanged. A single output is kept."""
    return logits - logits.mean(1, keepdim=True) if logits.shape[1] > 1 else logits


class _CenteredLogits(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, features: Tensor) -> Tensor:
        # The first layer may work in place.
        return center_logits(self.layers(features.clone()))


@torch.no_grad()
def _find_explained_layer(network: Network, mean_brain: Tensor) -> tuple[Tensor, int, int]:
    """Return the background's activations in the explained layer, its stride, and the blocks before it."""
    encoder = network.encoder
    background, stride, depth = encoder.compute_background(mean_brain), encoder.input_stride, 0
    for block in encoder.blocks:
        output = block(background.clone())
        next_stride = stride * 2 ** round(np.log2(background.shape[2] / output.shape[2]))
        if next_stride > stride and next_stride * network.recipe.voxel_size > MAX_CELL_MM:
            break
        background, stride, depth = output, next_stride, depth + 1
    return background, stride, depth


class DeepShap:
    """Attributes each class's centered logit, or a regression output, to cells, relative to a background.

    DeepExplainer has a rule for each layer of the built-in presets. It fails or gives wrong sums for in-place,
    reused or functional layers, so any other network gets integrated gradients.

    Args:
        network: The network to explain. It is put in evaluation mode.
        mean_brain: The source's mean volume (X, Y, Z), which may be downsampled. It is ignored unless
            `network.encoder.needs_mean_brain`.
        background_logits: For a linear network, the logits that the background must have. The background
            moves there along the network's weights.

    Attributes:
        cell_grid: The geometry of the explained layer.
        background: The background's activations in that layer.
        remaining_blocks: The encoder blocks from that layer to the feature map.
        expected_logits: The background's centered logits.
    """

    def __init__(self, network: Network, mean_brain: Tensor, background_logits: Tensor | None = None) -> None:
        self._encoder = encoder = network.eval().encoder
        self.background, stride, depth = _find_explained_layer(network, mean_brain)
        self.cell_grid = CellGrid(network.recipe.shape, encoder.window, stride)
        self._initial_blocks = nn.Sequential(*encoder.blocks[:depth])
        self.remaining_blocks = nn.Sequential(*encoder.blocks[depth:])
        is_builtin = network.preset_name in BUILTIN_PRESET_NAMES
        # shap stores tensors on the layers that it hooks, so it gets a copy.
        blocks, head = copy.deepcopy((self.remaining_blocks, network.diagnosis))
        if is_builtin and isinstance(head, AttentionHead):
            head = _PathIntegratedAttention(head)
        self._model = _CenteredLogits(nn.Sequential(*blocks, head)).requires_grad_(False)
        if background_logits is not None:
            self._shift_background(center_logits(background_logits[None])[0])
        self.expected_logits = self.compute_logits(self.background)[0]
        self._explainer = None
        if is_builtin:
            import shap  # the import takes seconds

            self._explainer = shap.DeepExplainer(self._model, self.background)

    def _shift_background(self, logits: Tensor) -> None:
        weights = torch.autograd.functional.jacobian(self._model, self.background)[0].flatten(1)
        errors = logits - self.compute_logits(self.background)[0]
        # The centered logits of K classes have rank K − 1.
        shift = torch.linalg.pinv(weights @ weights.T, rtol=1e-4) @ errors @ weights
        self.background = self.background + shift.view_as(self.background)

    @torch.no_grad()
    def compute_activations(self, volumes: Tensor) -> Tensor:
        """Return the activations of the explained layer, which the other methods take."""
        activations: Tensor = self._initial_blocks(self._encoder.preprocess_inputs(volumes))
        return activations

    @torch.no_grad()
    def compute_logits(self, activations: Tensor) -> Tensor:
        """Return the centered logits (N, classes)."""
        logits: Tensor = self._model(activations)
        return logits

    def compute_values(self, activations: Tensor) -> Tensor:
        """Return SHAP maps (N, classes, x, y, z). Each sums to its logit minus its `expected_logits` entry."""
        if self._explainer is None:
            samples = activations.split(1)
            return torch.stack(
                [compute_integrated_gradients(self._model, x, self.background) for x in samples]
            )
        # shap's additivity check has an absolute tolerance, which rounding exceeds for large logits.
        return self._sum_channels(self._explainer.shap_values(activations, check_additivity=False))

    def compute_predicted_values(self, activations: Tensor) -> Tensor:
        """Return the SHAP map (N, x, y, z) of each scan's most probable class."""
        if self._explainer is None:
            classes = self.compute_logits(activations).argmax(1)
            return self.compute_values(activations)[torch.arange(len(classes)), classes]
        values, _ = self._explainer.shap_values(activations, ranked_outputs=1, check_additivity=False)
        return self._sum_channels(values)[:, 0]

    def _sum_channels(self, values: np.ndarray) -> Tensor:
        maps = values.sum(1).reshape(len(values), *self.background.shape[2:], -1)
        return self.background.new_tensor(maps).movedim(-1, 1).contiguous()
