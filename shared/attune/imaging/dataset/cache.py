"""On-disk cache of preprocessed volumes, keyed by content and recipe.

Files are written atomically and equal keys have equal content, so concurrent processes need no lock.
"""

import hashlib
import io
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray
from pydantic import ValidationError

from attune.cohort.records import Scan
from attune.imaging.result import PreprocessingResult
from attune.schema.recipe import Recipe
from attune.utils.atomic_io import create_file_atomically, get_cache_directory
from attune.utils.permissions import create_directory

# Change this name when a change to preprocessing or quality control invalidates cached results.
_VERSION_DIRECTORY = "prepared-3"
_SECONDS_PER_DAY = 86_400


def compute_digest(*parts: bytes | memoryview) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:32]


def list_scan_files(scan: Scan) -> Iterable[Path]:
    if scan.dicom_files or scan.path is None:
        return scan.dicom_files
    name = scan.path.name
    for suffix, paired_suffix in ((".hdr", ".img"), (".img", ".hdr"), (".HDR", ".IMG"), (".IMG", ".HDR")):
        if (
            suffix in name
            and (paired_path := scan.path.with_name(name.replace(suffix, paired_suffix))).exists()
        ):
            return scan.path, paired_path
    return [scan.path]


def _get_change_fields(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def compute_file_stamp(scan: Scan) -> str | None:
    """Return a hash of the paths and `stat` results of the scan's files, or None if one is inaccessible."""
    try:
        states = [(str(path.absolute()), *_get_change_fields(path.stat())) for path in list_scan_files(scan)]
    except OSError:
        return None
    return compute_digest(ascii(states).encode())


def _delete_if_older(path: Path, cutoff_time: float) -> bool:
    with suppress(FileNotFoundError):
        if path.stat().st_mtime < cutoff_time:
            path.unlink()
            return True
    return False


def prune_cache(root: Path | None, max_age_days: float) -> int:
    """Delete the entries of any cache version that were last used over `max_age_days` ago.

    Returns:
        The number of files deleted. A volume stays while any remaining entry refers to it.
    """
    cutoff_time, deleted_count = time.time() - max_age_days * _SECONDS_PER_DAY, 0
    for directory in get_cache_directory(root).glob("prepared*/*/"):
        used_volumes = set()
        for path in directory.glob("*.json"):
            deleted_count += _delete_if_older(path, cutoff_time)
            with suppress(FileNotFoundError, ValueError, AttributeError):
                used_volumes.add(json.loads(path.read_bytes()).get("volume"))
        for path in directory.iterdir():
            if path.is_file() and path.stem not in used_volumes:
                deleted_count += _delete_if_older(path, cutoff_time)
    # The stored fits of step 3 are derived from cached scans.
    fits = get_cache_directory(root).glob("head-fits*/*.fit")
    return deleted_count + sum(_delete_if_older(path, cutoff_time) for path in fits)


class VolumeCache:
    """Results by key, and volumes by checksum, for one recipe."""

    def __init__(self, root: Path | None, recipe: Recipe, *, preprocessed: bool) -> None:
        recipe_key = compute_digest(f"{recipe.model_dump_json()}{preprocessed}".encode())
        self._directory = get_cache_directory(root).absolute() / _VERSION_DIRECTORY / recipe_key
        create_directory(self._directory, private=True)
        self._boot_time = psutil.boot_time()

    def get_volume_path(self, checksum: str) -> Path:
        return self._directory / f"{checksum}.npy"

    def _verify_volume(self, checksum: str) -> bool:
        """Return whether the volume has `checksum`. The file is read only once per modification and boot.

        A write changes the `stat` result. A system crash can lose a file's content without changing it.
        """
        path = self.get_volume_path(checksum)
        state, state_path = (
            f"{_get_change_fields(path.stat())} {self._boot_time}".encode(),
            path.with_suffix(".verified"),
        )
        with suppress(OSError):
            if state_path.read_bytes() == state:
                return True
        if compute_digest(path.read_bytes()) != checksum:
            return False
        with suppress(OSError):  # a read-only or full cache is verified on each use
            state_path.touch(0o600)
            state_path.write_bytes(state)  # not atomic: a partial write only causes another verification
        return True

    def get(self, key: str) -> PreprocessingResult | None:
        """Return the entry, or None if it is absent or corrupt."""
        path = self._directory / f"{key}.json"
        with suppress(OSError):
            os.utime(path)  # records the use for `prune_cache`
        try:
            result = PreprocessingResult.model_validate_json(path.read_bytes())
            return result if result.volume is None or self._verify_volume(result.volume) else None
        except (FileNotFoundError, ValidationError):
            return None

    def put(self, key: str, result: PreprocessingResult) -> None:
        self._write_file(self._directory / f"{key}.json", result.model_dump_json().encode())

    def put_volume(self, volume: NDArray[np.float16]) -> str:
        """Store `volume` as a `.npy` file, and return its checksum."""
        buffer = io.BytesIO()
        np.save(buffer, volume)
        checksum = compute_digest(buffer.getbuffer())
        self._write_file(self.get_volume_path(checksum), buffer.getvalue())
        return checksum

    def _write_file(self, path: Path, content: bytes) -> None:
        with create_file_atomically(path, private=True, durable=False) as temporary_path:
            temporary_path.write_bytes(content)
