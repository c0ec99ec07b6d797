"""Staging directories of interrupted and running writers, with real processes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from attune.utils.atomic_io import create_file_atomically, write_atomically
from attune.utils.output_paths import check_directory_empty
from attune.utils.staging import remove_stale_staging

WRITER_SCRIPT = """
import sys
from pathlib import Path
from attune.cli.output import run_cli
from attune.utils.atomic_io import create_directory_atomically

def write_output():
    with create_directory_atomically(Path(sys.argv[1])) as directory:
        (directory / "sub-01.nii").write_bytes(b"voxels")
        print("staged", flush=True)
        sys.stdin.readline()

run_cli(write_output)
"""


@contextmanager
def start_writer(output_directory, *command_prefix):
    """Yield a process that has staged one file, and that finishes when its stdin is closed."""
    command = [*command_prefix, sys.executable, "-c", WRITER_SCRIPT, output_directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"staged\n"
        yield process


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_termination_signal_removes_staging_directory(tmp_path, signal_number):
    # The test runner may itself run with SIGHUP ignored.
    with start_writer(tmp_path / "why", "env", "--default-signal") as writer:
        assert len(list(tmp_path.glob(".partial-*/why/sub-01.nii"))) == 1
        writer.send_signal(signal_number)
        assert writer.wait(60) == -signal_number
    assert list_names(tmp_path) == []


def test_writer_under_nohup_ignores_sighup(tmp_path):
    with start_writer(tmp_path / "why", "nohup") as writer:
        writer.send_signal(signal.SIGHUP)
    assert (writer.returncode, list_names(tmp_path)) == (0, ["why"])


def test_next_write_removes_staging_of_killed_writer_only(tmp_path):
    with start_writer(tmp_path / "running"), start_writer(tmp_path / "killed") as killed_writer:
        killed_writer.kill()
        killed_writer.wait()
        assert len(list(tmp_path.glob(".partial-*"))) == 2
        write_atomically(tmp_path / "next.csv", "")
        assert [path.parent.name for path in tmp_path.glob(".partial-*/*/sub-01.nii")] == ["running"]
    assert list_names(tmp_path) == ["next.csv", "running"]
    assert (tmp_path / "running" / "sub-01.nii").read_bytes() == b"voxels"


def test_directory_with_only_stale_staging_counts_as_empty(tmp_path):
    with start_writer(tmp_path / "output" / "why") as writer:
        writer.kill()
    check_directory_empty(tmp_path / "output")
    assert list_names(tmp_path / "output") == []


def test_remove_stale_staging_keeps_own_write_in_progress(tmp_path):
    with create_file_atomically(tmp_path / "model.attune") as staged_path:
        staged_path.write_bytes(b"weights")
        remove_stale_staging(tmp_path)
    assert (tmp_path / "model.attune").read_bytes() == b"weights"


def test_remove_stale_staging_removes_unlocked_directory_only_when_old(tmp_path):
    for name in (".partial-old_v010", ".partial-new_v010", ".partial-notes"):
        (tmp_path / name).mkdir()
    for name in (".partial-old_v010", ".partial-notes"):
        os.utime(tmp_path / name, (0, 0))
    remove_stale_staging(tmp_path)
    assert list_names(tmp_path) == [".partial-new_v010", ".partial-notes"]


def test_failed_write_leaves_destination_unchanged(tmp_path):
    write_atomically(tmp_path / "table.csv", "original")
    with pytest.raises(FileNotFoundError), create_file_atomically(tmp_path / "table.csv"):
        pass
    assert (list_names(tmp_path), (tmp_path / "table.csv").read_text()) == (["table.csv"], "original")
