"""Integrated gradients (Sundararajan et al.), which need no rule for any layer of a network."""

import numpy as np
import torch
from torch import Tensor, nn

# Gauss-Legendre quadrature on [-1, 1].
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)
# Points of the path in one batch, which bounds the memory of the backward pass.
_BATCH_SIZE = 4


@torch.enable_grad()
def compute_integrated_gradients(model: nn.Module, inputs: Tensor, background: Tensor) -> Tensor:
    """Attribute the outputs of `model` for one sample (1, C, x, y, z), relative to `background`.

    Returns:
        (outputs, x, y, z) maps. Each sums to the difference of its output, because the error of the
        quadrature is distributed in proportion to the absolute values.
    """
    fractions, weights = inputs.new_tensor((_NODES + 1) / 2), inputs.new_tensor(_WEIGHTS / 2)
    with torch.no_grad():
        output_differences = (model(inputs) - model(background))[0]
    maps = inputs.new_zeros(len(output_differences), *inputs.shape[2:])
    for batch_fractions, batch_weights in zip(
        fractions.split(_BATCH_SIZE), weights.split(_BATCH_SIZE), strict=True
    ):
        points = background.lerp(inputs, batch_fractions.view(-1, 1, 1, 1, 1)).requires_grad_()
        for output_map, output in zip(maps, batch_weights @ model(points), strict=True):
            (gradients,) = torch.autograd.grad(output, points, retain_graph=True)
            output_map += (gradients * (inputs - background)).sum((0, 1))
    errors: Tensor = output_differences - maps.sum((1, 2, 3))
    return maps + maps.abs() * (errors / maps.abs().sum((1, 2, 3)).clamp_min(1e-12)).view(-1, 1, 1, 1)
