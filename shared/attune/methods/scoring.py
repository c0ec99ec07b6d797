"""Logits, auxiliary predictions and image descriptors from a single pass over the samples."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attune.errors import DivergenceError
from attune.methods.drift import compute_image_descriptors
from attune.models.network import Network
from attune.ops.spatial import compute_foreground_mean
from attune.presets.registry import get_preset
from attune.training.dataset import RowIndices, Samples
from attune.training.inference import run_inference
from attune.training.runtime import Runtime


@dataclass(frozen=True)
class NetworkOutputs:
    logits: NDArray[np.float32]
    auxiliary_outputs: NDArray[np.float32]
    auxiliary_predictions: dict[str, NDArray[np.float32]]
    descriptors: NDArray[np.float32]

    def __getitem__(self, rows: RowIndices) -> "NetworkOutputs":
        predictions = {name: values[rows] for name, values in self.auxiliary_predictions.items()}
        return NetworkOutputs(
            self.logits[rows], self.auxiliary_outputs[rows], predictions, self.descriptors[rows]
        )


def describe_inputs(preset_name: str, volumes: Tensor) -> Tensor:
    """Return the image descriptors of a preset's input volumes, without any head size that modulates them."""
    is_modulated = get_preset(preset_name).modulate_inputs
    return compute_image_descriptors(volumes / compute_foreground_mean(volumes) if is_modulated else volumes)


def score_samples(
    network: Network, samples: Samples, runtime: Runtime, stage: str | None = None
) -> NetworkOutputs:
    widths: list[int] = []

    def compute_outputs(volumes: Tensor) -> Tensor:
        features = network.encoder(volumes)
        parts = [
            network.diagnosis(features).float(),
            network.auxiliary(features).float(),
            describe_inputs(network.preset_name, volumes),
        ]
        widths[:] = [part.shape[1] for part in parts]
        return torch.cat(parts, 1)

    network.eval()
    logits, auxiliary, descriptors = torch.from_numpy(
        run_inference(compute_outputs, samples, runtime, stage, parallel=network.encoder.is_thread_safe)
    ).split(widths, 1)
    if not (logits.isfinite().all() and auxiliary.isfinite().all()):
        raise DivergenceError("The model gives outputs that are not finite. Train or adapt it again.")
    auxiliary_predictions = {
        name: output.numpy() for name, output in network.split_auxiliary_outputs(auxiliary).items()
    }
    return NetworkOutputs(logits.numpy(), auxiliary.numpy(), auxiliary_predictions, descriptors.numpy())
