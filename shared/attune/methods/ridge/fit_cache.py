"""Head fits on disk. Step 3 fits the same heads for every site and round of a model, and that is most of its cost."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from attune.bundle.serialization import deserialize_weights, serialize_weights
from attune.errors import StorageError
from attune.methods.ridge.head_fit import HeadFit
from attune.utils.atomic_io import create_file_atomically, get_cache_directory
from attune.utils.hashing import compute_sha256

# Change this name when a change to the features or to the fit invalidates stored results.
_VERSION_DIRECTORY = "head-fits-1"
# At 4 mm, each takes about 10 MB.
_MAX_STORED_FITS = 8


def _load_fit(path: Path) -> HeadFit | None:
    """Return None if the file's content does not have the checksum in its first line."""
    checksum, _, content = path.read_bytes().partition(b"\n")
    if checksum != compute_sha256(content).encode():
        return None
    with suppress(OSError):
        os.utime(path)  # records the use for `prune_cache`
    arrays = deserialize_weights(content)
    return HeadFit(torch.from_numpy(arrays["weight"]), torch.from_numpy(arrays["bias"]), arrays["outputs"])


def _save_fit(path: Path, fit: HeadFit) -> None:
    content = serialize_weights(
        {"weight": fit.weight.numpy(), "bias": fit.bias.numpy(), "outputs": fit.held_out_outputs}
    )
    with create_file_atomically(path, private=True, durable=False) as temporary_path:
        temporary_path.write_bytes(f"{compute_sha256(content)}\n".encode() + content)
    paths = sorted(path.parent.glob("*.fit"), key=lambda stored: stored.stat().st_mtime_ns)
    for old_path in paths[:-_MAX_STORED_FITS]:
        old_path.unlink()


def load_or_compute_fit(cache: Path | None, key: bytes, compute: Callable[[], HeadFit]) -> HeadFit:
    """Return the stored fit of `key`, else call `compute` and store its result if the cache is writable.

    Args:
        cache: The cache directory. None means `$ATTUNE_CACHE` or the user's cache directory.
        key: Identifies everything that the fit depends on.
        compute: Fits the heads.
    """
    path = Path(_VERSION_DIRECTORY, f"{compute_sha256(version('attune-mri').encode() + key)}.fit")
    with suppress(OSError, StorageError):
        if fit := _load_fit(get_cache_directory(cache) / path):
            return fit
    fit = compute()
    with suppress(OSError, StorageError):
        _save_fit(get_cache_directory(cache) / path, fit)
    return fit
