"""Time one training step, including loading and augmentation, in plain PyTorch, tuned PyTorch or Attune.

python -m benchmarks.speed_steps plain|tuned|attune PRESET VOXEL_SIZE BATCH STEPS
"""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from attune.methods.losses import compute_auxiliary_loss
from attune.methods.source_training import train_on_source
from attune.models.network import Network
from attune.presets.network_factory import build_network
from attune.presets.registry import get_preset, get_preset_recipe
from attune.schema.manifest import Architecture, Task
from attune.training.dataset import LABEL_KEY, Samples
from attune.training.runtime import Runtime, create_runtime
from attune.training.tuning import tune_process

_WARMUP_STEP_COUNT = 3
_SCAN_COUNT, _DISTINCT_SCAN_COUNT = 300, 24
_TASKS = (Task(name="age", mean=50, scale=15), Task(name="sex", levels=("f", "m")))


class _MeasurementComplete(Exception):
    """Stops a full-length run after the timed steps. Any compilation happens during the warmup steps."""


def _build_published_encoder(network: Network) -> nn.Module:
    """Return the encoder's layers in the published order, with ReLU before pooling."""
    layers = []
    for block in network.encoder.blocks:
        layers += sorted(block.children(), key=lambda layer: isinstance(layer, nn.MaxPool3d))
    return nn.Sequential(*layers)


def train_with_pytorch(
    network: Network,
    samples: Samples,
    runtime: Runtime,
    batch_size: int,
    on_step: Callable[[], None],
    *,
    tuned: bool,
) -> None:
    """Train with a standard PyTorch loop.

    `tuned` adds bfloat16 where the hardware has it, channels-last, cuDNN autotuning, fused Adam and torch.compile.
    """
    device, augment = runtime.device, get_preset(network.preset_name).augmentation
    assert augment
    encoder, layout = _build_published_encoder(network.to(device).train()), torch.contiguous_format
    if tuned:
        torch.backends.cudnn.benchmark, layout = True, torch.channels_last_3d
        encoder = torch.compile(encoder.to(memory_format=layout))
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, weight_decay=1e-5, fused=tuned or None)

    def load_batch(rows: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        volumes = torch.from_numpy(np.stack([samples.inputs[row] for row in samples.rows[rows]]))[:, None]
        return volumes, {name: torch.from_numpy(values[rows]) for name, values in samples.targets.items()}

    on_gpu = device.type == "cuda"
    loader = DataLoader(
        range(len(samples)), batch_size, collate_fn=load_batch, num_workers=8 * on_gpu, pin_memory=on_gpu
    )
    for volumes, targets in loader:
        targets = {name: values.to(device, non_blocking=True) for name, values in targets.items()}
        optimizer.zero_grad()
        with runtime.autocast() if tuned else nullcontext():
            features = encoder(
                augment(volumes.to(device, non_blocking=True).float()).contiguous(memory_format=layout)
            )
            loss = nn.functional.cross_entropy(network.diagnosis(features), targets[LABEL_KEY].long())
            loss = loss + compute_auxiliary_loss(network, network.auxiliary(features), targets)
        loss.backward()
        optimizer.step()
        on_step()


def main() -> None:
    implementation, preset, voxel_size, batch, step_count = sys.argv[1:]
    recipe, batch_size = get_preset_recipe(preset, float(voxel_size)), int(batch)
    sample_count = batch_size * max(int(step_count) + _WARMUP_STEP_COUNT, _SCAN_COUNT // batch_size)
    network = build_network(Architecture(preset=preset), recipe, 2, _TASKS, seed=0)
    runtime = replace(create_runtime(), allow_cpu_bfloat16=True)
    on_gpu, timestamps, step_counter = runtime.device.type == "cuda", {}, itertools.count(1)

    def on_step(*_: object) -> None:
        if (step := next(step_counter)) in (_WARMUP_STEP_COUNT, _WARMUP_STEP_COUNT + int(step_count)):
            if on_gpu:
                torch.cuda.synchronize()
            timestamps[step] = time.perf_counter()
        if len(timestamps) == 2:
            raise _MeasurementComplete

    with tempfile.TemporaryDirectory() as directory, suppress(_MeasurementComplete):
        volumes = np.memmap(
            Path(directory, "volumes"), np.float16, "w+", shape=(_DISTINCT_SCAN_COUNT, *recipe.shape)
        )
        for volume in volumes:
            volume[:] = torch.rand(recipe.shape)
        labels = (np.arange(sample_count) % 2).astype(np.float32)
        samples = Samples(
            volumes,
            np.arange(sample_count) % len(volumes),
            {LABEL_KEY: labels, "sex": labels, "age": 40 + labels},
            np.arange(sample_count),
        )
        if implementation == "attune":
            tune_process()
            schedule = replace(get_preset(preset).schedule, batch_size=batch_size)
            train_on_source(
                runtime.move_to_device(network),
                samples,
                schedule,
                replace(runtime, progress=on_step),
            )
        else:
            train_with_pytorch(
                network, samples, runtime, batch_size, on_step, tuned=implementation == "tuned"
            )
    seconds = (max(timestamps.values()) - min(timestamps.values())) / int(step_count)
    print(
        json.dumps({"seconds": seconds, "gpu_megabytes": on_gpu and torch.cuda.max_memory_allocated() / 1e6})
    )


if __name__ == "__main__":
    main()
