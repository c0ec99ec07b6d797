"""Checksums of tensor files. They detect corruption, not tampering."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_checksum(tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, object]) -> str:
    """Return the SHA-256 hash of JSON-serializable `metadata` and each tensor's name, dtype, shape and values.

    The result does not depend on key order or memory layout.
    """
    layout = {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([dict(metadata), layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()
