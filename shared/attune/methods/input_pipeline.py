"""Preparation of samples for multi-epoch training, with caching of the encoder's fixed preprocessing."""

from collections.abc import Callable

from torch import Tensor

from attune.models.network import Network
from attune.presets.registry import get_preset
from attune.training.dataset import Samples
from attune.training.inference import cache_features, iterate_batches
from attune.training.runtime import Runtime


def build_input_pipeline(
    network: Network, samples: Samples, runtime: Runtime, *, augment: bool = False
) -> tuple[Samples, Callable[[Tensor], Tensor]]:
    """Return the samples to train on, and the function that maps a batch of them to feature maps.

    The encoder's fixed preprocessing is computed once and cached, unless the scans are augmented.
    """
    encoder, augmentation = network.encoder, get_preset(network.preset_name).augmentation
    if augment and augmentation:
        return samples, lambda volumes: encoder(augmentation(volumes))
    if encoder.cache_inputs:
        return cache_features(encoder.preprocess_inputs, samples, runtime), encoder.forward_blocks
    return samples, encoder


def build_initial_input_pipeline(
    network: Network, source: Samples, runtime: Runtime
) -> tuple[Samples, Callable[[Tensor], Tensor]]:
    """Fit the input statistics of an untrained network, then call `build_input_pipeline`."""
    network.encoder.fit_input_statistics(batch.inputs for batch in iterate_batches(source, runtime))
    return build_input_pipeline(network, source, runtime, augment=True)
