"""Descriptions of the compute device, for a daemon's log and `doctor`. torch is imported on first use."""

import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from attune.utils.device import resolve_device

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None or Path("/proc/driver/nvidia").exists()


def describe_device(device: "torch.device") -> str:
    """Return "the CPU", or the index, name and memory of a GPU."""
    import torch

    if device.type != "cuda":
        return "the CPU"
    properties = torch.cuda.get_device_properties(device)
    return f"{device} ({properties.name}, {properties.total_memory / 2**30:.0f} GiB)"


def log_device(device: str) -> None:
    """Log the device that the config value `device` selects. Raises `DeviceError` if it is unusable."""
    log.info("Using %s (device = %s)", describe_device(resolve_device(device)), device)
