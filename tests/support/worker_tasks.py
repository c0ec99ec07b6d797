"""Tasks for the worker process tests. The worker cannot import a test module."""

import errno
import logging
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

from attune.progress import ProgressEvent

secret = None


def get_secret(*, progress):
    return secret


def log_and_get_pid(*, progress):
    logging.getLogger("attune.task").info("%d scans", 3)
    progress(ProgressEvent("count", 1, 2))
    return os.getpid()


def raise_error(error_type, *arguments, progress):
    raise error_type(*arguments)


def raise_from_full_disk(*, progress):
    raise RuntimeError("write failed") from OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))


def raise_signal(signal_number, *, progress):
    signal.raise_signal(signal_number)


def block_with_child(*, progress):
    """Report this process's id as `done` and its child's as `total`, then wait for the child."""
    child = subprocess.Popen(["sleep", "300"])
    progress(ProgressEvent("block", os.getpid(), child.pid))
    child.wait()


def simulate_gpu(reserved_bytes, *, progress):
    sys.modules["torch.cuda"] = SimpleNamespace(
        is_initialized=lambda: True, device_count=lambda: 1, memory_reserved=lambda device: reserved_bytes
    )
