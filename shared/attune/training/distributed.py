"""Data-parallel training across the processes that `torchrun` starts."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process() -> bool:
    """Return True outside torchrun and on rank 0, which writes the results."""
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group within the block. Outside torchrun, do nothing."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` in every process with their values on rank 0."""
    if get_world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def sum_across_processes(tensor: Tensor) -> Tensor:
    """Replace `tensor` with its sum over the process group, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def defer_gradient_sync(module: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which the gradients of a `wrap_in_ddp` module accumulate without communication."""
    return module.no_sync() if isinstance(module, nn.parallel.DistributedDataParallel) else nullcontext()


def wrap_in_ddp(module: nn.Module) -> nn.Module:
    """Wrap `module` so that gradients are averaged over the process group, if there is one."""
    if get_world_size() == 1:
        return module
    return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
