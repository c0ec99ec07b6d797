"""Step 3: refit the diagnosis head φ on the source, with a site's encoder frozen."""

import torch
from torch import Tensor

from attune.methods.losses import make_diagnosis_loss, make_proximal_penalty
from attune.methods.method import HeldOutOutputs
from attune.models.network import Network
from attune.training.dataset import Batch, Samples
from attune.training.inference import cache_features, run_inference
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.training.trainer import fit_module


def embed_source(network: Network, source: Samples, runtime: Runtime) -> Samples:
    """Encode the source once. The scanner correction is bypassed, because it models the site's scanner."""
    with network.encoder.scanner.bypass_correction():
        return cache_features(network.encoder.eval(), source, runtime, "embed source")


def score_validation_split(network: Network, validation: Samples, runtime: Runtime) -> HeldOutOutputs:
    def compute_outputs(volumes: Tensor) -> Tensor:
        features = network.encoder(volumes)
        return torch.cat([network.diagnosis(features).float(), network.auxiliary(features).float()], 1)

    with network.eval().encoder.scanner.bypass_correction():
        outputs = run_inference(compute_outputs, validation, runtime, "validate")
    return HeldOutOutputs(validation, outputs[:, : network.class_count], outputs[:, network.class_count :])


def refit_head(
    network: Network, features: Samples, schedule: Schedule, runtime: Runtime, *, alpha: float
) -> list[float]:
    """Minimize CE(diagnosis) + α/2·‖φ − φ₀‖² over φ alone, on the output of `embed_source`."""
    head = network.diagnosis
    proximal_penalty = make_proximal_penalty(head.parameters(), alpha)
    cross_entropy = make_diagnosis_loss(network, features)

    def compute_loss(batch: Batch) -> Tensor:
        return cross_entropy(head(batch.inputs), batch) + proximal_penalty()

    return fit_module(
        head,
        head.parameters(),
        compute_loss,
        features,
        schedule,
        runtime,
        stage="regularize",
        objective={"alpha": alpha},
    )
