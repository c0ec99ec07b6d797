"""Process-wide performance settings. Entry points apply them; library functions never do."""

import ctypes
import platform
from functools import cache

import torch

# mallopt parameters, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_process() -> None:
    """Configure the current process for training and inference. The settings last until it exits.

    glibc keeps freed memory for reuse. By default it maps each large block anew, and the page faults can
    cost a CPU training step more than its arithmetic. cuDNN benchmarks its kernels for each input shape.
    """
    if glibc := _load_glibc():
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    torch.backends.cudnn.benchmark = True


def release_freed_memory() -> None:
    """Call `malloc_trim(0)` to return free heap pages to the operating system. No setting changes."""
    if glibc := _load_glibc():
        glibc.malloc_trim(0)
