"""Brain segmentation with deepbet's whole-head network.

deepbet's second, 256³ network is not used: it costs eight times as much and adds detail below 2 mm.
"""

import threading
from functools import cache

import numpy as np
import torch

from attune.imaging.preprocessing.deepbet_network import DeepbetNetwork, read_weights
from attune.imaging.volume import Voxels
from attune.utils.device import resolve_device

_LOAD_LOCK = threading.Lock()


@cache
def load_network(device: str) -> DeepbetNetwork:
    return DeepbetNetwork(read_weights(), resolve_device(device))


def predict_brain_probability(head: Voxels, device: str) -> Voxels:
    """`head` is a cube of about 250 mm with RAS axes, whose side is a multiple of 32 voxels."""
    low, high = np.quantile(head[::2, ::2, ::2], [0.005, 0.995])
    if high <= low:
        return np.zeros_like(head)
    with _LOAD_LOCK:
        network = load_network(device)
    scaled = torch.from_numpy(head).to(network.device).clamp(float(low), float(high))
    scaled = 0.226 * (scaled - scaled.mean()) / scaled.std() + 0.449  # deepbet's training normalization
    with torch.inference_mode():
        return network(scaled[None, None]).cpu().numpy()
