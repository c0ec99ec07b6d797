"""The JSON document in a bundle's header, and the integrity checks that it enables."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from attune.bundle.checksum import compute_checksum
from attune.bundle.migrations import MIGRATIONS
from attune.errors import ModelError, StorageError
from attune.schema.json_store import parse_record
from attune.schema.manifest import Manifest
from attune.schema.record import Record

# Tensors that are never entirely zero in a version 1 model. An auxiliary head without tasks can be.
_NONZERO_TENSOR_PATTERN = re.compile(
    r"(?!auxiliary\.).*\.(weight|running_var|scanner\.unit|tissue\.precision|evidence\.gain)"
    r"|reference\.(mean|variance|participants)"
)


class BundleHeader(Record):
    version: Literal[2] = 2
    # Covers the tensors and the other fields as they are stored. None if migrated from version 1.
    checksum: str | None
    manifest: Manifest


def serialize_header(manifest: Manifest, tensors: Mapping[str, NDArray[Any]]) -> str:
    document = BundleHeader(checksum=None, manifest=manifest).model_dump(mode="json", exclude={"checksum"})
    return json.dumps(document | {"checksum": compute_checksum(tensors, document)}, separators=(",", ":"))


def parse_header(text: str, tensors: Mapping[str, NDArray[Any]], name: str) -> Manifest:
    """Verify `tensors` against the header `text` of any supported format version, and return its manifest.

    Raises:
        ModelError: The header or a tensor is corrupt, or the format version is not supported.
    """
    try:
        header = parse_record(BundleHeader, text, name, MIGRATIONS)
    except StorageError as error:
        raise ModelError(str(error)) from None
    if problem := _find_corruption(json.loads(text), tensors):
        raise ModelError(f"{name} is damaged: {problem}. Copy it again, or restore it from a backup.")
    return header.manifest


def _find_corruption(stored_header: dict[str, Any], tensors: Mapping[str, NDArray[Any]]) -> str | None:
    has_checksum = "checksum" in stored_header
    if has_checksum and stored_header.pop("checksum") != compute_checksum(tensors, stored_header):
        return "its content does not match its checksum"
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            return f"tensor {name!r:.100} is not finite"
        if not has_checksum and _NONZERO_TENSOR_PATTERN.fullmatch(name) and not tensor.any():
            return f"tensor {name!r:.100} is all zeros"
    return None
