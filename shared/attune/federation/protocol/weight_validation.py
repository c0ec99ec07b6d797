"""Validation of weights, applied before they leave a site and again by each receiver."""

import numpy as np

from attune.bundle.serialization import Weights, deserialize_weights
from attune.errors import AttuneError
from attune.federation.protocol.error_codes import ErrorCode, JobError


def validate_weights(content: bytes, like: Weights) -> Weights:
    """Deserialize weights that must be finite and have exactly the names, shapes and dtypes of `like`.

    Raises:
        JobError: With code `malformed`, `wrong_tensors` or `not_finite`.
    """
    try:
        weights = deserialize_weights(content)
    except AttuneError:
        raise JobError(ErrorCode.MALFORMED) from None
    if _get_tensor_specs(weights) != _get_tensor_specs(like):
        raise JobError(ErrorCode.WRONG_TENSORS)
    if not all(np.isfinite(tensor).all() for tensor in weights.values()):
        raise JobError(ErrorCode.NOT_FINITE)
    return weights


def _get_tensor_specs(weights: Weights) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}
