import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from attune.errors import ArgumentError, DeviceOutOfMemoryError, DivergenceError
from attune.methods.source_training import train_on_source
from attune.models.network import export_weights
from attune.training import checkpoint, distributed
from attune.training.dataset import LABEL_KEY
from attune.training.trainer import fit_module
from tests.support.factories import CPU, SCHEDULE, list_changed_tensors, make_network, make_random_samples


class InterruptError(Exception):
    pass


def train_paper_network(runtime=CPU, **schedule_changes):
    """`paper` has dropout, augmentation and BatchNorm, so resuming it needs every part of the state."""
    network = runtime.move_to_device(make_network("paper"))
    train_on_source(network, make_random_samples(), replace(SCHEDULE, **schedule_changes), runtime)
    return network


def fit_bias(layer, runtime=CPU, *, loss=None, schedule=SCHEDULE, samples=None, **options):
    """Fit a trivial model, for tests of the control flow."""
    loss = loss or (lambda _: layer.bias.sum())
    samples = samples or make_random_samples()
    return fit_module(layer, layer.parameters(), loss, samples, schedule, runtime, stage="train", **options)


def interrupt_in_last_epoch(event):
    if event.done == event.total - 1:
        raise InterruptError


@pytest.fixture
def checkpoint_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SAVE_INTERVAL_FACTOR", 0)
    return replace(CPU, checkpoint=tmp_path / "checkpoint")


@pytest.fixture
def interrupted_runtime(checkpoint_runtime):
    with pytest.raises(InterruptError):
        train_paper_network(replace(checkpoint_runtime, progress=interrupt_in_last_epoch))
    return checkpoint_runtime


@pytest.fixture(scope="module")
def uninterrupted_weights():
    return export_weights(train_paper_network())


def test_resumed_run_equals_uninterrupted_run(interrupted_runtime, uninterrupted_weights):
    events = []
    network = train_paper_network(replace(interrupted_runtime, progress=events.append))
    assert events[0].done == 4
    assert not list_changed_tensors(network, uninterrupted_weights)


def test_run_with_other_seed_ignores_checkpoint(interrupted_runtime, uninterrupted_weights):
    network = train_paper_network(interrupted_runtime, seed=1)
    assert not list_changed_tensors(network, export_weights(train_paper_network(seed=1)))
    assert list_changed_tensors(network, uninterrupted_weights)


def test_training_neither_reads_nor_changes_global_rng(uninterrupted_weights):
    state = torch.manual_seed(123).get_state()
    assert not list_changed_tensors(train_paper_network(), uninterrupted_weights)
    assert torch.equal(torch.get_rng_state(), state)


def test_truncated_checkpoint_restarts_training(interrupted_runtime, uninterrupted_weights):
    interrupted_runtime.checkpoint.write_bytes(interrupted_runtime.checkpoint.read_bytes()[:1000])
    assert not list_changed_tensors(train_paper_network(interrupted_runtime), uninterrupted_weights)


@pytest.mark.parametrize("region", ["tensors", "losses"])
def test_corrupt_checkpoint_of_same_size_restarts_training(
    region, interrupted_runtime, uninterrupted_weights
):
    content, events = interrupted_runtime.checkpoint.read_bytes(), []
    if region == "tensors":
        corrupt_content = content[:-4096] + bytes(4096)
    else:
        corrupt_content = re.sub(rb'(?<="losses":"\[)\d', b"9", content, count=1)
    assert corrupt_content != content
    interrupted_runtime.checkpoint.write_bytes(corrupt_content)
    network = train_paper_network(replace(interrupted_runtime, progress=events.append))
    assert events[0].done == 1
    assert not list_changed_tensors(network, uninterrupted_weights)


@pytest.mark.parametrize(
    ("change", "first_step"),
    [
        ("nothing", 4),
        ("alpha", 1),
        ("prior", 1),
        ("last_weight", 1),
        ("train_mode", 1),
        ("labels", 1),
    ],
)
def test_checkpoint_is_resumed_only_with_same_objective(change, first_step, checkpoint_runtime):
    def run_training(change, progress):
        layer, samples = nn.Linear(2000, 1), make_random_samples()
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        layer.weight.data[0, -1] = change == "last_weight"
        samples.targets[LABEL_KEY][0] = change == "labels"
        prior = torch.tensor([0.0, 1.0] if change == "prior" else [1.0, 0.0])
        fit_bias(
            layer,
            replace(checkpoint_runtime, progress=progress),
            samples=samples,
            objective={"alpha": 0.1 if change == "alpha" else 0.5, "prior": prior},
            train_mode_modules=[layer] if change == "train_mode" else [],
        )

    events = []
    with pytest.raises(InterruptError):
        run_training("nothing", interrupt_in_last_epoch)
    run_training(change, events.append)
    assert events[0].done == first_step


def test_checkpoint_requires_objective(checkpoint_runtime):
    with pytest.raises(ValueError, match="objective is required"):
        fit_bias(nn.Linear(1, 1), checkpoint_runtime)


def test_nonfinite_loss_raises_divergence_error():
    layer = nn.Linear(1, 1)
    with pytest.raises(DivergenceError, match="diverged in epoch 1"):
        fit_bias(layer, loss=lambda _: layer.bias.sum() / 0)


def test_nonfinite_gradient_in_last_step_raises_divergence_error():
    layer, schedule = nn.Linear(1, 1), replace(SCHEDULE, epochs=1, batch_size=12)
    with pytest.raises(DivergenceError, match="diverged in epoch 1"):
        fit_bias(layer, loss=lambda _: (0 * layer.bias).sqrt().sum(), schedule=schedule)


def test_failed_cpu_allocation_raises_out_of_memory_error():
    with pytest.raises(DeviceOutOfMemoryError):
        fit_bias(nn.Linear(1, 1), loss=lambda _: torch.empty(2**60))


def test_one_value_per_batch_norm_channel_raises_argument_error():
    layer = nn.BatchNorm3d(1)
    with pytest.raises(ArgumentError, match="smaller --voxel-size"):
        fit_bias(layer, loss=lambda _: layer(torch.ones(1, 1, 1, 1, 1)).sum(), train_mode_modules=[layer])


def test_bfloat16_gradients_are_accurate_on_grids_smaller_than_kernel():
    network = CPU.move_to_device(make_network("paper"))
    volumes, gradients = torch.rand(4, 1, 24, 16, 16, generator=torch.Generator().manual_seed(0)), []
    for use_bfloat16 in (False, True):
        with torch.autocast("cpu", enabled=use_bfloat16):
            loss = network.encoder.forward_blocks(volumes).float().sum()
        gradients.append(
            torch.autograd.grad(loss, [block[0].weight for block in network.encoder.blocks[-3:]])
        )
    for expected, actual in zip(*gradients, strict=True):
        assert (actual - expected).norm() < 0.2 * expected.norm()


def compute_last_gradient(*, batch_size=4, micro_batch_size=None, capacity=99):
    """Run two steps on a simulated device with memory for `capacity` scans, and return the last gradient.

    BatchNorm is frozen and the learning rate is 0, so the result does not depend on how a batch is split.
    """
    network = CPU.move_to_device(make_network())

    def check_capacity(_, inputs):
        if len(inputs[0]) > capacity:
            raise torch.OutOfMemoryError

    def compute_loss(batch):
        return F.cross_entropy(network(batch.inputs), batch.targets[LABEL_KEY].long())

    network.encoder.blocks[0].register_forward_pre_hook(check_capacity)
    parameters = [*network.encoder.parameters(), *network.diagnosis.parameters()]
    schedule = replace(SCHEDULE, batch_size=batch_size, micro_batch_size=micro_batch_size, learning_rate=0)
    fit_module(
        network, parameters, compute_loss, make_random_samples(batch_size), schedule, CPU, stage="train"
    )
    return np.concatenate([parameter.grad.flatten() for parameter in parameters])


def assert_gradients_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def test_out_of_memory_reduces_micro_batch_and_preserves_gradient():
    assert_gradients_close(compute_last_gradient(capacity=1), compute_last_gradient())


def test_out_of_memory_on_one_scan_raises_out_of_memory_error():
    with pytest.raises(DeviceOutOfMemoryError, match="One scan does not fit"):
        compute_last_gradient(capacity=0)


def save_rank_gradients(output_directory):
    """Entry point of each torchrun process. The capacity fits only this rank's shard of a batch."""
    with distributed.join_process_group(CPU.device):
        np.savez(
            Path(output_directory, str(distributed.get_rank())),
            even=compute_last_gradient(capacity=2),
            uneven=compute_last_gradient(batch_size=17, micro_batch_size=2, capacity=2),
        )


@pytest.fixture(scope="module")
def rank_gradients(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("torchrun")
    script = "import sys, tests.training.test_trainer as module; module.save_rank_gradients(sys.argv[1])"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "--no-python", sys.executable, "-c", script, output_directory]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            assert process.wait(timeout=180) == 0
        finally:
            process.terminate()  # torchrun forwards SIGTERM to deadlocked ranks; SIGKILL would orphan them
    return [dict(np.load(output_directory / f"{rank}.npz")) for rank in (0, 1)]


def test_torchrun_gradient_equals_single_process_gradient(rank_gradients):
    for gradients in rank_gradients:
        assert_gradients_close(gradients["even"], compute_last_gradient())


def test_torchrun_gradient_is_exact_with_unequal_micro_batch_counts(rank_gradients):
    """A batch of 17 gives the two ranks 9 and 8 scans, in 5 and 4 micro-batches."""
    for gradients in rank_gradients:
        assert_gradients_close(gradients["uneven"], compute_last_gradient(batch_size=17))
