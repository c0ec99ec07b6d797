"""The components that DANN and ADDA share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attune.baselines.context import BaselineContext
from attune.models.network import Network
from attune.training.dataset import Batch, Samples, load_batches
from attune.training.rng import seed_rng

STEP_COUNT = 100
# Lets a feature move by one standard deviation within `STEP_COUNT` steps.
_PARAMETER_GAIN = 10.0


class FeatureAffine(nn.Module):
    """A scale and shift for each feature. The `compact` shortcut has no other parameters that could adapt."""

    def __init__(self, feature_shape: torch.Size) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(feature_shape))
        self.shift = nn.Parameter(torch.zeros(feature_shape))

    def forward(self, features: Tensor) -> Tensor:
        return features * (_PARAMETER_GAIN * self.log_scale).exp() + _PARAMETER_GAIN * self.shift


def build_discriminator(context: BaselineContext, network: Network) -> nn.Module:
    """Return a head that maps features to one logit, which is positive for the source."""
    with seed_rng(context.settings.seed):
        return context.preset.build_head(network.feature_shape, 1)


def sample_inputs(samples: Samples, like: Batch) -> Tensor:
    """Return random inputs from `samples`, with the batch size and device of `like`."""
    indices = torch.randint(len(samples), (len(like.inputs),)).numpy()
    return next(load_batches(samples, [indices], like.inputs.device)).inputs


def compute_domain_loss(logits: Tensor, *, is_source: bool) -> Tensor:
    return F.softplus(-logits.float() if is_source else logits.float()).mean()
