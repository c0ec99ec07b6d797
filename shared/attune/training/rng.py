"""Seeding of torch's global random number generators within a scope."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seed_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their previous states on exit.

    Dropout and weight initialization take no generator argument. `torch.manual_seed` is not used, because
    it also seeds every other GPU.
    """
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
