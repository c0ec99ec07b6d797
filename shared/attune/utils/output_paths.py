"""Validation of output paths, to run before the computation that fills them."""

import os
from collections.abc import Iterable
from pathlib import Path

from attune.errors import ArgumentError, StorageError
from attune.utils.output_detection import FileKind, detect_file_kind
from attune.utils.permissions import get_output_group_id
from attune.utils.staging import remove_stale_staging


def check_writable(path: Path) -> None:
    """Raise `StorageError` unless a regular file can be created or replaced at `path`."""
    if path.is_dir():
        raise StorageError(f"{path} is a directory. Give the path of a file.")
    if path.exists() and not path.is_file():
        raise StorageError(f"{path} is not a regular file. Give the path of a file.")
    _check_parent_writable(path)


def check_output_file(path: Path, kind: FileKind, inputs: Iterable[Path | str | None] = ()) -> None:
    """Check that writing `path` destroys nothing except an earlier output of the same kind.

    Also removes staging directories that a killed run left beside `path`.

    Args:
        path: The file to write.
        kind: What will be written.
        inputs: The paths that the command reads. None and missing paths are ignored.

    Raises:
        ArgumentError: `path` is one of `inputs`, directly or through a symbolic or hard link, or is a
            non-empty file of another kind.
        StorageError: `path` cannot be written.
        ConfigError: `ATTUNE_OUTPUT_GROUP` is invalid.
    """
    check_writable(path)
    get_output_group_id()
    remove_stale_staging(path.parent)
    if not path.exists():
        return
    for input_path in inputs:
        if input_path is not None and Path(input_path).exists() and path.samefile(input_path):
            raise ArgumentError(
                f"The output path {path} is the same file as the input {input_path}. Choose another output path."
            )
    existing_kind = detect_file_kind(path)
    if existing_kind is not kind and path.stat().st_size > 0:
        found = f"is {existing_kind.value}, not" if existing_kind else "is not recognized as"
        raise ArgumentError(
            f"The output path {path} already exists and {found} {kind.value}. Choose another output path."
        )


def check_directory_empty(path: Path) -> None:
    """Check that `path` is a new or empty directory, after removing stale staging directories.

    Raises:
        ArgumentError: `path` is a file or a non-empty directory.
        StorageError: `path` cannot be created.
        ConfigError: `ATTUNE_OUTPUT_GROUP` is invalid.
    """
    get_output_group_id()
    remove_stale_staging(path.resolve().parent)
    remove_stale_staging(path)
    if not path.exists():
        _check_parent_writable(path)
    elif not path.is_dir() or any(path.iterdir()):
        raise ArgumentError(f"{path} already exists and is not an empty directory. Choose another path.")


def _check_parent_writable(path: Path) -> None:
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise StorageError(f"Cannot write {path}: {ancestor} is not a writable directory.")
