"""The model file: tensors in safetensors format, with the manifest and a checksum as JSON in the header."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from attune.bundle.header import parse_header, serialize_header
from attune.bundle.tensor_io import view_tensors
from attune.errors import ModelError
from attune.schema.manifest import Manifest
from attune.utils.atomic_io import write_atomically

Weights = dict[str, NDArray[Any]]
MAX_BYTES = 8 * 2**30
# The only metadata key. safetensors writes several keys in random order, which would make ids unstable.
_METADATA_KEY = "attune"


def serialize_weights(weights: Weights, metadata: dict[str, str] | None = None) -> bytes:
    # safetensors writes an array's buffer and ignores its strides, so each array must be C-contiguous.
    arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
    return safetensors.numpy.save(arrays, metadata)


def deserialize_weights(content: bytes) -> Weights:
    """Return writable copies of the tensors in `content`, or raise `ModelError`."""
    try:
        return safetensors.numpy.load(content)
    except (SafetensorError, KeyError, ValueError) as error:
        raise ModelError("The weights are damaged, or not in safetensors format.") from error


def add_key_prefix(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


@dataclass(frozen=True, eq=False)
class Bundle:
    """A trained model. It contains no code.

    A loaded bundle keeps the bytes that it was read from: saving it writes the same file, and its tensors
    are read-only views of those bytes.

    Attributes:
        manifest: The model's classes, recipe, lineage, metrics and calibration.
        tensors: The weights by name. A name starts with its component, such as `encoder.` or `diagnosis.`.
    """

    manifest: Manifest
    tensors: Weights
    _content: bytes | None = field(default=None, init=False, repr=False)

    @cached_property
    def id(self) -> str:
        """The first 16 hexadecimal digits of the SHA-256 hash of the model's file."""
        return hashlib.sha256(self.to_bytes()).hexdigest()[:16]

    def get_weights(self, component: str) -> Weights:
        """Return the tensors whose names start with `component` and a dot, without that prefix."""
        prefix = f"{component}."
        return {
            name.removeprefix(prefix): array
            for name, array in self.tensors.items()
            if name.startswith(prefix)
        }

    def with_manifest(self, **changes: object) -> "Bundle":
        """Return a new model with the same tensors and the manifest `manifest.replace(**changes)`."""
        return Bundle(self.manifest.replace(**changes), self.tensors)

    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""
        if self._content is not None:
            return self._content
        return serialize_weights(self.tensors, {_METADATA_KEY: serialize_header(self.manifest, self.tensors)})

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "The model") -> Self:
        """Parse the content of a model file.

        Args:
            content: The file's bytes.
            name: What error messages call the file.

        Returns:
            The model.

        Raises:
            ModelError: `content` is corrupt, is not a model, or has an unsupported format version.
        """
        content = bytes(content)
        try:
            tensors, metadata = view_tensors(content)
        except ValueError as error:
            raise ModelError(f"{name} cannot be used: it is damaged, or not a safetensors file.") from error
        if _METADATA_KEY not in metadata:
            raise ModelError(f"{name} cannot be used: it has no Attune manifest.")
        bundle = cls(parse_header(metadata[_METADATA_KEY], tensors, name), tensors)
        object.__setattr__(bundle, "_content", content)
        return bundle

    def __reduce__(self) -> tuple[Callable[[bytes], Self], tuple[bytes]]:
        """Pickle the file's content only. The default would copy the tensors a second time."""
        return self.from_bytes, (self.to_bytes(),)

    def save(self, path: Path | str) -> None:
        """Write the model's file atomically.

        Args:
            path: The file to create or replace.

        Raises:
            StorageError: `path` cannot be written.
        """
        write_atomically(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a model file.

        Args:
            path: A file that `save` or a command such as `attune train` wrote.

        Returns:
            The model.

        Raises:
            ModelError: The file is missing, corrupt, over 8 GiB, or has an unsupported format version.
        """
        path = Path(path)
        if not path.is_file():
            raise ModelError(f"There is no model file at {path}. `attune train` writes one.")
        if path.stat().st_size > MAX_BYTES:
            raise ModelError(f"{path} is larger than the limit for a model, {MAX_BYTES // 2**30} GiB.")
        return cls.from_bytes(path.read_bytes(), str(path))
