"""The memory and temporary storage that this process can use, on a host or in a container."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from attune.utils.atomic_io import get_cache_directory

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
# By the controller field of the membership file, which is empty for cgroup v2: the limit files, the usage
# file, and the key in memory.stat of the page cache that the kernel reclaims first.
_CGROUP_MEMORY_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
_LARGE_TEMPORARY_DIRECTORY = Path("/var/tmp")


def _iterate_cgroup_headroom() -> Iterator[int]:
    """Yield the unused bytes of each memory limit on this process's cgroup and its ancestors."""
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controller, cgroup = line.split(":", 2)
        if controller not in _CGROUP_MEMORY_FILES:
            continue
        limit_files, usage_file, cache_key = _CGROUP_MEMORY_FILES[controller]
        relative_path = Path(cgroup.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            directory = _CGROUP_ROOT / controller / ancestor
            for limit_file in limit_files:
                # A container mounts only its own cgroup, and an unlimited cgroup has the limit "max".
                with suppress(OSError, ValueError):
                    limit = int((directory / limit_file).read_text())
                    statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                    yield (
                        limit - int((directory / usage_file).read_text()) + int(statistics.get(cache_key, 0))
                    )


def get_available_memory() -> int:
    """Return the bytes that this process can allocate. psutil reports the host's, ignoring cgroup limits."""
    available = int(psutil.virtual_memory().available)
    with suppress(OSError):
        available = min([available, *_iterate_cgroup_headroom()])
    return max(available, 0)


def _is_on_disk(directory: Path) -> bool:
    file_systems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    directory = directory.resolve()
    file_system = next((file_systems[p] for p in (directory, *directory.parents) if p in file_systems), None)
    return file_system not in _MEMORY_FILE_SYSTEMS


def get_scratch_directory() -> Path:
    """Return a directory for large temporary files. Files on a tmpfs would count against the memory limit.

    It is the first of `TMPDIR` (by default `/tmp`), `/var/tmp` and the cache directory that is writable and on
    a disk, or `TMPDIR` if none is.
    """
    default = Path(tempfile.gettempdir())
    for directory in (default, _LARGE_TEMPORARY_DIRECTORY):
        if os.access(directory, os.W_OK) and _is_on_disk(directory):
            return directory
    with suppress(OSError):
        if os.access(directory := get_cache_directory(), os.W_OK) and _is_on_disk(directory):
            return directory
    return default
