"""Step 1: train the encoder θ, the diagnosis head φ and the auxiliary head ψ jointly on the source."""

from collections.abc import Callable

from torch import Tensor

from attune.methods.input_pipeline import build_initial_input_pipeline
from attune.methods.losses import compute_joint_auxiliary_loss, make_diagnosis_loss
from attune.models.network import Network
from attune.training.checkpoint import Objective
from attune.training.dataset import Batch, Samples
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.training.trainer import fit_module


def train_on_source(network: Network, source: Samples, schedule: Schedule, runtime: Runtime) -> list[float]:
    """Minimize CE(diagnosis) + mean over tasks of β·loss."""
    return train_jointly(
        network,
        source,
        schedule,
        runtime,
        lambda features, _: network.diagnosis(features),
        stage="train",
        objective={},
    )


def train_jointly(
    network: Network,
    source: Samples,
    schedule: Schedule,
    runtime: Runtime,
    compute_logits: Callable[[Tensor, Batch], Tensor],
    *,
    stage: str,
    objective: Objective | None = None,
) -> list[float]:
    """Train all of `network`. `compute_logits` maps the encoder's features to the diagnosis logits."""
    source, encode = build_initial_input_pipeline(network, source, runtime)
    cross_entropy = make_diagnosis_loss(network, source)

    def compute_loss(batch: Batch) -> Tensor:
        features = encode(batch.inputs)
        diagnosis_loss = cross_entropy(compute_logits(features, batch), batch)
        return diagnosis_loss + compute_joint_auxiliary_loss(
            network, network.auxiliary(features), batch.targets
        )

    return fit_module(
        network,
        network.parameters(),
        compute_loss,
        source,
        schedule,
        runtime,
        stage=stage,
        objective=objective,
        train_mode_modules=[network],
    )
