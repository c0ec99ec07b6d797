"""Wang et al.'s subgroup adaptation: fine-tune the encoder and head on one labeled subgroup."""

from torch import Tensor

from attune.methods.input_pipeline import build_input_pipeline
from attune.methods.losses import make_diagnosis_loss, make_proximal_penalty
from attune.models.network import Network
from attune.training.dataset import Batch, Samples
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.training.trainer import fit_module


def finetune_subgroup(
    network: Network, samples: Samples, schedule: Schedule, runtime: Runtime, *, alpha: float
) -> list[float]:
    """Minimize CE(diagnosis) + α/2·‖w − w₀‖² over θ and φ. BatchNorm keeps the base model's statistics."""
    parameters = [*network.encoder.parameters(), *network.diagnosis.parameters()]
    samples, encode = build_input_pipeline(network, samples, runtime, augment=True)
    proximal_penalty = make_proximal_penalty(parameters, alpha)
    cross_entropy = make_diagnosis_loss(network, samples)

    def compute_loss(batch: Batch) -> Tensor:
        return cross_entropy(network.diagnosis(encode(batch.inputs)), batch) + proximal_penalty()

    return fit_module(
        network,
        parameters,
        compute_loss,
        samples,
        schedule,
        runtime,
        stage="finetune",
        objective={"alpha": alpha},
    )
