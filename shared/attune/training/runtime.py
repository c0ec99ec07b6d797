"""The execution settings of a computation: device, precision, checkpoint path and progress callback."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from attune.errors import ConfigError
from attune.progress import ProgressCallback, ignore_progress
from attune.utils.device import resolve_device, translate_out_of_memory

ModuleT = TypeVar("ModuleT", bound=nn.Module)
# The lowest CUDA compute capability with native bfloat16.
_MIN_BFLOAT16_CAPABILITY = (8, 0)
_CPU_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Runtime:
    """Where and how a computation runs.

    Attributes:
        device: The device that holds the network and the batches.
        progress: Receives progress events.
        checkpoint: The file that training saves its state to and resumes from.
        allow_cpu_bfloat16: False keeps the CPU in float32, whose results agree between machines to rounding.
        cache_directory: Where features are cached. None means `$ATTUNE_CACHE` or the user's cache directory.
    """

    device: torch.device
    progress: ProgressCallback = ignore_progress
    checkpoint: Path | None = None
    allow_cpu_bfloat16: bool = False
    cache_directory: Path | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The fastest floating-point type that the device supports natively."""
        if self.device.type == "cuda":
            has_bfloat16 = torch.cuda.get_device_capability(self.device) >= _MIN_BFLOAT16_CAPABILITY
            return torch.bfloat16 if has_bfloat16 else torch.float16
        return _select_cpu_dtype() if self.allow_cpu_bfloat16 else torch.float32

    def autocast(self) -> torch.autocast:
        """Return a context in which operations run in `dtype`."""
        dtype = self.dtype
        enabled = dtype != torch.float32
        return torch.autocast(self.device.type, dtype if enabled else None, enabled=enabled)

    def move_to_device(self, module: ModuleT) -> ModuleT:
        """Move `module` to `device` in place, with channels-last convolution weights, and return it."""
        with translate_out_of_memory():
            module.to(self.device)
            nn.utils.convert_conv3d_weight_memory_format(module, torch.channels_last_3d)
        return module


def create_runtime(device: str = "auto", progress: ProgressCallback = ignore_progress) -> Runtime:
    """Create a runtime for a device name: `auto`, `cpu`, `cuda` or `cuda:N`.

    Raises:
        ArgumentError: `device` is not a device name.
        DeviceError: `device` selects a GPU that is missing or cannot run kernels.
    """
    return Runtime(resolve_device(device), progress)


def _select_cpu_dtype() -> torch.dtype:
    """Return bfloat16 if the CPU has instructions for it, unless `ATTUNE_CPU_PRECISION` names a type."""
    name = os.environ.get("ATTUNE_CPU_PRECISION")
    if not name:
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    if name not in _CPU_DTYPES:
        raise ConfigError(f"ATTUNE_CPU_PRECISION must be float32 or bfloat16, got {name!r}.")
    return _CPU_DTYPES[name]
