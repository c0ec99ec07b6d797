"""Huang et al., *Self-Challenging Improves Cross-Domain Generalization*, as a replacement for step 1."""

import math

import torch
from torch import Tensor, nn

from attune.methods.source_training import train_jointly
from attune.models.network import Network
from attune.training.dataset import LABEL_KEY, Batch, Samples
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule

# The fraction of features that is masked, and the fraction of each batch that the mask applies to.
_MASKED_FRACTION = 1 / 3


def compute_feature_mask(head: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
    """Mask the features with the largest gradient, in the scans whose confidence that lowers most."""
    was_training = head.training
    head.eval()
    features = features.detach().requires_grad_()
    logits = head(features)
    gradient = torch.autograd.grad(logits.gather(1, labels).sum(), features)[0].flatten(1).float()
    with torch.no_grad():
        threshold = gradient.kthvalue(
            math.ceil((1 - _MASKED_FRACTION) * gradient.shape[1]), keepdim=True
        ).values
        mask = (gradient <= threshold).view(features.shape)
        confidence_drop = (logits.softmax(1) - head(features * mask).softmax(1)).gather(1, labels)[:, 0]
        mask[
            confidence_drop.argsort(descending=True)[math.ceil(_MASKED_FRACTION * len(confidence_drop)) :]
        ] = True
    head.train(was_training)
    return mask


def train_with_rsc(network: Network, source: Samples, schedule: Schedule, runtime: Runtime) -> list[float]:
    """Train the diagnosis head without its most influential features, so that it learns the others too."""

    def compute_logits(features: Tensor, batch: Batch) -> Tensor:
        mask = compute_feature_mask(network.diagnosis, features, batch.targets[LABEL_KEY].long()[:, None])
        logits: Tensor = network.diagnosis(features * mask)
        return logits

    return train_jointly(network, source, schedule, runtime, compute_logits, stage="rsc")
