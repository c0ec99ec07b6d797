"""Atomic writes: the destination is either complete or unchanged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from attune.utils.output_detection import mark_output_directory
from attune.utils.output_paths import check_directory_empty, check_writable
from attune.utils.permissions import create_directory, set_permissions, set_permissions_recursively
from attune.utils.staging import create_staging_directory


def get_cache_directory(override: Path | None = None) -> Path:
    """Create and return the cache directory: `override`, `$ATTUNE_CACHE` or the user's cache directory."""
    directory = override or Path(os.environ.get("ATTUNE_CACHE") or user_cache_path("attune"))
    create_directory(directory, private=True)
    return directory


@contextmanager
def create_file_atomically(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds.

    Args:
        path: The destination. Missing parent directories are created.
        private: Use mode 0600 even if `ATTUNE_OUTPUT_GROUP` is set, as for keys and daemon state.
        durable: Call fsync. Disable it for files that can be recomputed.

    Raises:
        StorageError: `path` cannot be written.
    """
    check_writable(path)
    create_directory(path.parent, private=private)
    with create_staging_directory(path.parent) as staging_directory:
        staged_path = staging_directory / path.name
        yield staged_path
        set_permissions(staged_path, private=private)
        if durable:
            sync_to_disk(staged_path)
        staged_path.replace(path)
    if durable:
        sync_to_disk(path.parent)


def write_atomically(path: Path, content: bytes | str, *, private: bool = False) -> None:
    """Write `content` (text as UTF-8) with `create_file_atomically`."""
    with create_file_atomically(path, private=private) as staged_path:
        staged_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def create_directory_atomically(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary directory, which becomes `path` if the block succeeds.

    The result is marked as an Attune output, and all of its contents get output permissions.

    Args:
        path: The destination, which must not exist or be an empty directory.
        private: Use modes 0700 and 0600 even if `ATTUNE_OUTPUT_GROUP` is set.

    Raises:
        ArgumentError: `path` is a file or a non-empty directory.
        StorageError: `path` cannot be created.
    """
    path = path.resolve()
    check_directory_empty(path)
    create_directory(path.parent, private=private)
    with create_staging_directory(path.parent) as staging_directory:
        staged_path = staging_directory / path.name
        staged_path.mkdir(mode=0o700)
        yield staged_path
        mark_output_directory(staged_path)
        set_permissions_recursively(staged_path, private=private)
        staged_path.replace(path)


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
