"""The training loop. Each method supplies its parameters and loss function."""

import math
import time
from collections.abc import Iterable
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor, nn

from attune.errors import ArgumentError, DivergenceError
from attune.progress import ProgressEvent
from attune.training import distributed
from attune.training.checkpoint import (
    Checkpoint,
    Objective,
    RunState,
    compute_run_fingerprint,
)
from attune.training.dataset import RowIndices, Samples, load_batches
from attune.training.optimizer_step import LossFunction, StepRunner
from attune.training.rng import seed_rng
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.training.tuning import release_freed_memory
from attune.utils.device import translate_out_of_memory


@translate_out_of_memory()
def fit_module(
    module: nn.Module,
    parameters: Iterable[Tensor],
    loss: LossFunction,
    samples: Samples,
    schedule: Schedule,
    runtime: Runtime,
    *,
    stage: str,
    objective: Objective | None = None,
    train_mode_modules: Iterable[nn.Module] = (),
) -> list[float]:
    """Minimize `loss` with Adam, and leave `module` in evaluation mode.

    Args:
        module: Contains all the state that training changes.
        parameters: The parameters of `module` to optimize.
        loss: Returns the mean loss of a batch.
        samples: The training data.
        schedule: The hyperparameters and the seed. The caller's random state is neither used nor changed.
        runtime: The device, the progress callback and the checkpoint path.
        stage: The stage name in progress events.
        objective: Every value that `loss` depends on besides `module` and `samples`. A
            checkpoint is resumed only if these are unchanged. Required with `runtime.checkpoint`.
        train_mode_modules: The submodules that apply dropout and update their BatchNorm statistics.

    Returns:
        The mean loss of each epoch.

    Raises:
        ArgumentError: A batch has fewer samples than there are torchrun processes, or is too small for
            BatchNorm.
        DeviceOutOfMemoryError: A step does not fit in the device's memory.
        DivergenceError: The loss or a weight is NaN or infinite.
    """
    train_mode_modules = list(train_mode_modules)
    step_runner = StepRunner(module.eval(), list(parameters), loss, schedule, runtime)
    state = RunState(module, step_runner.optimizer)
    checkpoint = None
    if runtime.checkpoint:
        if objective is None:
            raise ValueError("objective is required when runtime.checkpoint is set.")
        settings = {
            "stage": stage,
            "schedule": asdict(schedule),
            "train_mode": [name for name, child in module.named_modules() if child in train_mode_modules],
        }
        fingerprint = compute_run_fingerprint(state, samples, settings, objective)
        checkpoint = Checkpoint(runtime.checkpoint, fingerprint)
        checkpoint.restore_state(state)

    epoch_count = schedule.count_epochs(len(samples))
    step_count = epoch_count * schedule.count_steps_per_epoch(len(samples))
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    metrics: dict[str, float] = {}
    for epoch in range(len(state.losses), epoch_count):
        for submodule in train_mode_modules:
            submodule.train()
        start_time = time.monotonic()
        batches, epoch_seed = _plan_epoch(len(samples), schedule, epoch)
        loader = load_batches(samples, [indices[rank::world_size] for indices in batches], runtime.device)
        total_loss = torch.zeros((), device=runtime.device)
        with seed_rng(epoch_seed + rank, runtime.device):
            for step, (indices, shard) in enumerate(zip(batches, loader, strict=True), epoch * len(batches)):
                learning_rate = schedule.get_learning_rate(step, step_count)
                total_loss += step_runner.run_step(shard, len(indices), learning_rate)
                runtime.progress(ProgressEvent(stage, step + 1, step_count, metrics))
            module.eval()
            mean_loss = float(distributed.sum_across_processes(total_loss)) / len(batches)
            # The loss is computed before each update, so it does not show a divergence in the last step.
            if not (
                math.isfinite(mean_loss) and all(weight.isfinite().all() for weight in module.parameters())
            ):
                raise DivergenceError(
                    f"Training diverged in epoch {epoch + 1}: the loss or a weight is not finite. "
                    f"Use a learning rate below {schedule.learning_rate:g}."
                )
            state.losses.append(mean_loss)
            metrics = {"loss": mean_loss, "scans_per_second": len(samples) / (time.monotonic() - start_time)}
        if checkpoint and distributed.is_main_process():
            checkpoint.save_state(state)
    runtime.progress(ProgressEvent(stage, step_count, step_count, metrics))
    release_freed_memory()
    return state.losses


def _plan_epoch(sample_count: int, schedule: Schedule, epoch: int) -> tuple[list[RowIndices], int]:
    """Return the epoch's shuffled batches and its torch seed.

    Both depend only on `schedule.seed` and `epoch`, so a resumed run equals an uninterrupted one.
    """
    rng = np.random.default_rng([schedule.seed, epoch])
    batches = np.array_split(rng.permutation(sample_count), schedule.count_steps_per_epoch(sample_count))
    if len(batches[-1]) < (world_size := distributed.get_world_size()):
        raise ArgumentError(
            f"A batch needs a scan for each of the {world_size} processes, got {len(batches[-1])} scans. "
            "Raise --batch-size."
        )
    return batches, int(rng.integers(2**62))
