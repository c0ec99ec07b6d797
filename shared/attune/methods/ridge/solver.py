"""Ridge regression with a penalty on nuisance directions, and its exact cross-validation."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A constant kernel this large leaves the intercept practically unpenalized.
_INTERCEPT_VARIANCE = 100.0


@dataclass(frozen=True)
class Penalties:
    """The weights λ and γ of `solve_ridge`.

    Attributes:
        ridge: The weight of ‖W‖², relative to the total variance of the samples.
        nuisance: The weight of each nuisance direction, relative to one sample.
    """

    ridge: float
    nuisance: float


@dataclass(frozen=True)
class RidgeFit:
    """Linear outputs `features @ weight.T + bias`, and each sample's outputs when its group is left out."""

    weight: Tensor
    bias: Tensor
    held_out_outputs: Tensor


def solve_ridge(
    features: Tensor,
    targets: Tensor,
    sample_weights: Tensor,
    groups: NDArray[np.intp],
    nuisance: Tensor,
    penalties: Penalties,
) -> RidgeFit:
    """Minimize Σᵢ sᵢ‖yᵢ − W·xᵢ − b‖² + λ‖W‖² + γ·Σⱼ‖W·dⱼ‖² in the dual form.

    Args:
        features: (samples, features) xᵢ.
        targets: (samples, outputs) yᵢ.
        sample_weights: (samples,) sᵢ, with mean 1.
        groups: (samples,) The participant of each sample.
        nuisance: (directions, features) dⱼ, the changes that should not affect the outputs.
        penalties: λ and γ.
    """
    gram, cross = (features @ features.T).double(), (nuisance @ features.T).double()
    scale = (gram.diagonal().mean() - gram.mean()).clamp_min(1e-12)
    penalty = penalties.ridge * scale
    nuisance_gram = (nuisance @ nuisance.T).double()
    nuisance_gram.diagonal().add_(penalty / penalties.nuisance)
    projection = torch.linalg.solve(nuisance_gram, cross)
    kernel = gram - cross.T @ projection + _INTERCEPT_VARIANCE * scale
    inverse = torch.linalg.inv(kernel + torch.diag(penalty / sample_weights.double()))
    dual = inverse @ targets.double()

    held_out_outputs = targets.double().clone()
    for group in np.unique(groups):
        rows = torch.from_numpy(np.flatnonzero(groups == group)).to(dual.device)
        held_out_outputs[rows] -= torch.linalg.solve(inverse[rows][:, rows], dual[rows])
    return RidgeFit(
        weight=dual.T.float() @ features - (projection @ dual).T.float() @ nuisance,
        bias=(_INTERCEPT_VARIANCE * scale * dual.sum(0)).float(),
        held_out_outputs=held_out_outputs.float(),
    )
