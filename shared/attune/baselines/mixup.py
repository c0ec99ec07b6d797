"""Zhang et al., *mixup: Beyond Empirical Risk Minimization*, as a replacement for step 1."""

import torch
from torch import Tensor

from attune.methods.input_pipeline import build_initial_input_pipeline
from attune.methods.losses import compute_joint_auxiliary_loss, make_diagnosis_loss
from attune.models.network import Network
from attune.training.dataset import Batch, Samples
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.training.trainer import fit_module

# As in Lteif et al.'s comparison.
_ALPHA = 0.2


def train_with_mixup(network: Network, source: Samples, schedule: Schedule, runtime: Runtime) -> list[float]:
    """Train on convex combinations of two scans and of their losses. `compact` mixes their tissue maps."""
    source, encode = build_initial_input_pipeline(network, source, runtime)
    cross_entropy = make_diagnosis_loss(network, source)
    distribution = torch.distributions.Beta(_ALPHA, _ALPHA)

    def compute_loss(batch: Batch) -> Tensor:
        # Batches are shuffled, so rolling pairs each scan with a random other scan.
        partners = Batch(batch.inputs.roll(1, 0), {k: v.roll(1, 0) for k, v in batch.targets.items()})
        weight = float(distribution.sample())
        features = encode(partners.inputs.lerp(batch.inputs, weight))
        logits, auxiliary_outputs = network.diagnosis(features), network.auxiliary(features)
        own_loss, partner_loss = (
            cross_entropy(logits, side)
            + compute_joint_auxiliary_loss(network, auxiliary_outputs, side.targets)
            for side in (batch, partners)
        )
        return weight * own_loss + (1 - weight) * partner_loss

    return fit_module(
        network,
        network.parameters(),
        compute_loss,
        source,
        schedule,
        runtime,
        stage="mixup",
        train_mode_modules=[network],
    )
