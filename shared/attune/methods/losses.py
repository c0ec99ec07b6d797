"""Loss terms shared by the training steps."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from attune.models.network import Network
from attune.presets.registry import get_preset
from attune.training.dataset import LABEL_KEY, VALUE_KEY, Batch, Samples

# Wang et al. weight the Huber loss on age, in years, by 0.1. Other numeric tasks are standardized instead.
_AGE_WEIGHT = 0.1


def make_diagnosis_loss(network: Network, samples: Samples) -> Callable[[Tensor, Batch], Tensor]:
    """Return a cross-entropy loss over (logits, batch), weighted by inverse class frequency in `samples`.

    The mean weight over `samples` is 1, so the losses of micro-batches average to that of the batch. For a
    regression target it is the Huber loss.
    """
    if VALUE_KEY in samples.targets:
        return lambda outputs, batch: F.huber_loss(outputs[:, 0].float(), batch.targets[VALUE_KEY])
    counts = np.bincount(samples.labels, minlength=network.class_count)
    inverse_frequencies = len(samples) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    weights = torch.tensor(
        inverse_frequencies, dtype=torch.float32, device=network.encoder.scanner.unit.device
    )
    label_smoothing = get_preset(network.preset_name).label_smoothing

    def compute_loss(logits: Tensor, batch: Batch) -> Tensor:
        labels = batch.targets[LABEL_KEY].long()
        losses = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=label_smoothing)
        return (weights[labels] * losses).mean()

    return compute_loss


def compute_auxiliary_loss(network: Network, outputs: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
    """Return the mean of β·loss over the tasks in `targets`. Rows whose target is NaN are masked."""
    predictions = network.split_auxiliary_outputs(outputs)
    terms = []
    for task in network.tasks:
        if task.name not in targets:
            continue
        is_known = ~targets[task.name].isnan()
        target = targets[task.name].nan_to_num()
        if task.levels:
            losses = F.cross_entropy(predictions[task.name], target.long(), reduction="none")
        elif task.name == "age":
            losses = _AGE_WEIGHT * F.huber_loss(predictions[task.name], target, reduction="none")
        else:
            losses = F.huber_loss(predictions[task.name] / task.scale, target / task.scale, reduction="none")
        terms.append((losses * is_known).sum() / is_known.sum().clamp_min(1))
    return torch.stack(terms).mean() if terms else outputs.new_zeros(())


def compute_joint_auxiliary_loss(network: Network, outputs: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
    """Return the auxiliary loss times the preset's `auxiliary_weight`, for joint training in step 1."""
    return get_preset(network.preset_name).auxiliary_weight * compute_auxiliary_loss(
        network, outputs, targets
    )


def make_proximal_penalty(parameters: Iterable[Tensor], alpha: float) -> Callable[[], Tensor]:
    """Return a function that computes α/2·‖w − w₀‖², where w₀ is a copy of the current `parameters`."""
    pairs = [(parameter, parameter.detach().clone()) for parameter in parameters]
    return lambda: (
        alpha / 2 * torch.stack([(value - initial).square().sum() for value, initial in pairs]).sum()
    )
