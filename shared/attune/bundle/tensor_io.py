"""Parsing of safetensors content without copying it. The safetensors library copies every tensor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from attune.schema.record import Record

_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
_DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
} | {"BOOL": np.dtype(bool)}


class _TensorEntry(Record):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _Header(Record, extra="allow"):
    __pydantic_extra__: dict[str, _TensorEntry]
    metadata: dict[str, str] | None = Field(None, alias="__metadata__")


def view_tensors(content: bytes) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """Return read-only arrays that share memory with `content`, and the metadata.

    The format is an 8-byte header length, a JSON header, and the tensors' data with no gaps.

    Raises:
        ValueError: `content` is not in safetensors format.
    """
    header_size = int.from_bytes(content[:8], "little")
    if header_size > min(_MAX_HEADER_BYTES, len(content) - 8):
        raise ValueError(f"Header size {header_size} is out of range.")
    header = _Header.model_validate_json(content[8 : 8 + header_size])
    data, offset, tensors = memoryview(content)[8 + header_size :], 0, {}
    for name, entry in sorted(header.__pydantic_extra__.items(), key=lambda item: item[1].data_offsets):
        start, stop = entry.data_offsets
        if not offset == start <= stop or entry.dtype not in _DTYPES:
            raise ValueError(f"Tensor {name!r} has an invalid offset or dtype.")
        tensors[name], offset = (
            np.frombuffer(data[start:stop], _DTYPES[entry.dtype]).reshape(entry.shape),
            stop,
        )
    if offset != len(data):
        raise ValueError(f"The header describes {offset} bytes of data, got {len(data)}.")
    return tensors, header.metadata or {}
