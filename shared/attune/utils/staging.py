"""Staging directories (`.partial-*`) for atomic writes, and their removal after an interruption.

A writer holds `flock` on a file in its staging directory. The kernel releases the lock when the process
exits for any reason, so a directory whose lock can be acquired is stale.
"""

import fcntl
import os
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

_PREFIX = ".partial-"
_NAME_PATTERN = re.compile(r"\.partial-[a-z0-9_]{8}")  # The names that `tempfile.mkdtemp` generates.
_LOCK_NAME = ".writer.lock"
# A directory without a lock file is either being created or was left by version 0.1.0.
_MAX_UNLOCKED_AGE_SECONDS = 3600
_CLEANUP_INTERVAL_SECONDS = 600

_active_directories: set[Path] = set()
os.register_at_fork(after_in_child=_active_directories.clear)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new directory of mode 0700 in `parent`, and remove it with its contents on exit."""
    parent = parent.resolve()
    _remove_stale_staging_once(parent, int(time.monotonic() // _CLEANUP_INTERVAL_SECONDS))
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    _active_directories.add(directory)
    try:
        # The file gets its final name only once it is locked, so no other process can lock it first.
        pending_lock = directory / f"{_LOCK_NAME}.new"
        with pending_lock.open("wb") as lock_file:
            with suppress(OSError):  # Some network file systems do not support locks.
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            pending_lock.rename(directory / _LOCK_NAME)
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        _active_directories.discard(directory)


def remove_active_staging() -> None:
    """Remove this process's staging directories. Call it before exiting without unwinding every thread."""
    for directory in list(_active_directories):
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def remove_staging_on_termination() -> Iterator[None]:
    """On SIGTERM or SIGHUP, remove staging directories, unwind the stack, then exit by that signal.

    Signal handlers are process-wide, so this is for entry points only.
    """
    received_signals = []

    def handle_signal(signal_number: int, _: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        received_signals.append(signal_number)
        remove_active_staging()
        raise SystemExit(128 + signal_number)

    # An ignored signal stays ignored, as SIGHUP is under nohup.
    signal_numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for signal_number in signal_numbers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)
        if received_signals:
            remove_active_staging()
            signal.raise_signal(received_signals[0])


def remove_stale_staging(parent: Path) -> None:
    """Remove the staging directories in `parent` whose writer has exited."""
    with suppress(OSError):
        for directory in parent.resolve().glob(f"{_PREFIX}*"):
            if _NAME_PATTERN.fullmatch(directory.name) and _is_stale(directory):
                shutil.rmtree(directory, ignore_errors=True)


@lru_cache(maxsize=4096)
def _remove_stale_staging_once(parent: Path, interval_index: int) -> None:
    """Limit the cleanup to once per interval: listing `parent` on each of n writes costs O(n²)."""
    remove_stale_staging(parent)


def _is_stale(directory: Path) -> bool:
    # NFS emulates flock with POSIX locks, which do not exclude the process that holds them.
    if directory in _active_directories:
        return False
    try:
        if not (directory / _LOCK_NAME).exists():
            return time.time() - directory.stat().st_mtime > _MAX_UNLOCKED_AGE_SECONDS
        with (directory / _LOCK_NAME).open("r+b") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
