"""Training of the encoder θ and the auxiliary head ψ on a site's auxiliary targets, without labels."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attune.methods.input_pipeline import build_input_pipeline
from attune.methods.losses import compute_auxiliary_loss, make_proximal_penalty
from attune.models.network import Network
from attune.training.dataset import Batch, Samples
from attune.training.inference import run_inference
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.training.trainer import fit_module

# Bounds the bias of a categorical task of which the site has only one level.
_BIAS_L2_WEIGHT = 1e-3


def compute_auxiliary_outputs(
    network: Network, samples: Samples, runtime: Runtime, stage: str | None = None
) -> NDArray[np.float32]:
    network.eval()
    return run_inference(
        lambda volumes: network.auxiliary(network.encoder(volumes)),
        samples,
        runtime,
        stage,
        parallel=network.encoder.is_thread_safe,
    )


@torch.no_grad()
def shift_auxiliary_bias(network: Network, shift: NDArray[np.floating]) -> None:
    bias = list(network.auxiliary.parameters())[-1]
    bias.add_(torch.tensor(shift).to(bias))


def fit_auxiliary_bias(network: Network, samples: Samples, runtime: Runtime) -> None:
    """Refit only the output bias of ψ, so that the remaining auxiliary error is not a constant offset."""
    outputs = torch.from_numpy(compute_auxiliary_outputs(network, samples, runtime))
    targets = {name: torch.from_numpy(values) for name, values in samples.targets.items()}
    shift = torch.zeros(outputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([shift], line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = compute_auxiliary_loss(network, outputs + shift, targets)
        loss = loss + _BIAS_L2_WEIGHT * shift.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    shift_auxiliary_bias(network, shift.detach().numpy())


def adapt_encoder(
    network: Network, samples: Samples, schedule: Schedule, runtime: Runtime, *, alpha: float
) -> list[float]:
    """Minimize the mean auxiliary loss + α/2·‖θ − θ₀‖². BatchNorm takes the site's statistics."""
    samples, encode = build_input_pipeline(network.eval(), samples, runtime)
    proximal_penalty = make_proximal_penalty(network.encoder.parameters(), alpha)

    def compute_loss(batch: Batch) -> Tensor:
        outputs = network.auxiliary(encode(batch.inputs))
        return compute_auxiliary_loss(network, outputs, batch.targets) + proximal_penalty()

    return fit_module(
        network,
        [*network.encoder.parameters(), *network.auxiliary.parameters()],
        compute_loss,
        samples,
        schedule,
        runtime,
        stage="adapt",
        objective={"alpha": alpha, "tasks": list(samples.targets)},
        train_mode_modules=[network.auxiliary, network.encoder],
    )
