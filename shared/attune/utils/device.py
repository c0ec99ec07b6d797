"""Selection of the compute device. torch is imported on first use."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from attune.errors import ArgumentError, DeviceError, DeviceOutOfMemoryError

if TYPE_CHECKING:
    import torch

_DEVICE_NAME_PATTERN = re.compile(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?")
# Allocation failures that torch raises as a plain RuntimeError.
_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED|std::bad_alloc")
_logger = logging.getLogger(__name__)


def validate_device_name(name: str) -> str:
    """Return `name`, or raise `ValueError` if it is not a device name."""
    if not _DEVICE_NAME_PATTERN.fullmatch(name):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    return name


def probe_cuda(index: int = 0) -> str | None:
    """Run a convolution on GPU `index`. Return why the GPU is unusable, or None if it works.

    `torch.cuda.is_available()` is also true for a GPU that the torch build has no kernels for.
    """
    import torch

    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    try:
        torch.cuda.init()
        if index >= (gpu_count := torch.cuda.device_count()):
            return f"the GPU index must be less than the GPU count, {gpu_count}, got {index}"
        ones = torch.ones(1, 1, 2, 2, 2, device=f"cuda:{index}")
        torch.nn.functional.conv3d(ones, ones).item()  # item() waits, so that asynchronous errors surface
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None


def resolve_device(name: str = "auto") -> "torch.device":
    """Convert a device name to a device on which kernels run.

    Args:
        name: `cpu`, `cuda:N`, `cuda` (GPU 0, or GPU `LOCAL_RANK` under torchrun), or `auto`, which is
            `cuda` if that works and otherwise `cpu`. A fallback to the CPU is logged with its reason.

    Raises:
        ArgumentError: `name` is not a device name.
        DeviceError: `name` selects a GPU that is missing or cannot run kernels.
    """
    try:
        validate_device_name(name)
    except ValueError as error:
        raise ArgumentError(f"{error}.") from None

    import torch

    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    reason = probe_cuda(index)
    if reason is None:
        return torch.device("cuda", index)
    if name != "auto":
        raise DeviceError(
            f"Device {name} is not usable: {reason}. Check `nvidia-smi`, or set the device to cpu."
        )
    _log_cpu_fallback(reason)
    return torch.device("cpu")


@cache
def _log_cpu_fallback(reason: str) -> None:
    """Log each reason once. It is a warning only on a host with an NVIDIA driver."""
    has_driver = os.access("/proc/driver/nvidia", os.F_OK)
    _logger.log(logging.WARNING if has_driver else logging.INFO, "Computing on the CPU: %s.", reason)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation on the CPU or a GPU."""
    import torch

    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))
    )


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Raise `DeviceOutOfMemoryError` for a failed allocation in the block or decorated function."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceOutOfMemoryError(
            "The device ran out of memory. Stop other programs that use it, or select another device."
        ) from error
