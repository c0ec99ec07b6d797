import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from attune.utils import host_resources, parallel

GIB = 2**30


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Return a function that writes a cgroup hierarchy, on a host with 64 GiB available."""
    monkeypatch.setattr(host_resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def make_v2_files(directory, limit):
    files = {"memory.max": limit, "memory.current": 2 * GIB, "memory.stat": f"anon 1\ninactive_file {GIB}"}
    return {directory + name: content for name, content in files.items()}


V1_FILES = {
    "membership": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
    "memory/memory.limit_in_bytes": 4 * GIB,
    "memory/memory.usage_in_bytes": 2 * GIB,
    "memory/memory.stat": f"total_inactive_file {GIB}",
}


@pytest.mark.parametrize(
    ("files", "expected_gib"),
    [
        ({"membership": "0::/"} | make_v2_files("", 4 * GIB), 3),
        ({"membership": "0::/a/b"} | make_v2_files("a/", 4 * GIB) | make_v2_files("a/b/", "max"), 3),
        (V1_FILES, 3),
        ({"membership": "0::/"} | make_v2_files("", "max"), 64),
        ({}, 64),
    ],
    ids=["v2 container", "v2 parent slice", "v1 container", "unlimited", "no cgroups"],
)
def test_available_memory_respects_cgroup_limits(write_cgroups, files, expected_gib):
    write_cgroups(files)
    assert host_resources.get_available_memory() == expected_gib * GIB


def test_worker_count_respects_cgroup_limit(write_cgroups, monkeypatch):
    write_cgroups(V1_FILES)
    worker_counts, executor = [], parallel.ThreadPoolExecutor
    monkeypatch.setattr(parallel, "get_core_count", lambda: 16)
    monkeypatch.setattr(
        parallel,
        "ThreadPoolExecutor",
        lambda count, **options: worker_counts.append(count) or executor(count),
    )
    with parallel.map_in_parallel(abs, range(-20, 0)) as results:
        assert list(results) == list(range(20, 0, -1))
    assert worker_counts == [3]


@pytest.mark.parametrize(
    ("tmpfs_names", "expected_name"),
    [((), "tmp"), (("tmp",), "var"), (("tmp", "var"), "cache"), (("tmp", "var", "cache"), "tmp")],
)
def test_scratch_directory_avoids_tmpfs(tmp_path, monkeypatch, tmpfs_names, expected_name):
    directories = {name: tmp_path.resolve() / name for name in ("tmp", "var", "cache")}
    for directory in directories.values():
        directory.mkdir()
    mounts = [SimpleNamespace(mountpoint=Path("/"), fstype="ext4")]
    mounts += [SimpleNamespace(mountpoint=directories[name], fstype="tmpfs") for name in tmpfs_names]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "tempdir", str(directories["tmp"]))
    monkeypatch.setattr(host_resources, "_LARGE_TEMPORARY_DIRECTORY", directories["var"])
    monkeypatch.setenv("ATTUNE_CACHE", str(directories["cache"]))
    assert host_resources.get_scratch_directory() == directories[expected_name]
