import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from attune.errors import ConfigError
from attune.training.rng import seed_rng
from tests.support.factories import CPU

# Runs in a new process, because the settings that it checks are process-wide.
_SIDE_EFFECT_SCRIPT = """
import os, torch, torch._dynamo  # importing Dynamo sets an environment variable
from unittest.mock import Mock
from attune.methods.source_training import train_on_source
from attune.training import tuning
from tests.support.factories import CPU, SCHEDULE, make_network, make_random_samples

glibc, environment = Mock(), dict(os.environ)
tuning._load_glibc = lambda: glibc
train_on_source(CPU.move_to_device(make_network()), make_random_samples(), SCHEDULE, CPU)
print(glibc.mallopt.called, torch.backends.cudnn.benchmark, os.environ != environment)
tuning.tune_process()
print(glibc.mallopt.called, torch.backends.cudnn.benchmark)
"""


def test_only_tune_process_changes_process_settings():
    command = [sys.executable, "-c", _SIDE_EFFECT_SCRIPT]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert output.splitlines() == ["False False False", "True True"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_cpu_precision_variable_selects_training_dtype(precision, monkeypatch):
    monkeypatch.setenv("ATTUNE_CPU_PRECISION", precision)
    matrix = torch.ones(2, 2)
    with replace(CPU, allow_cpu_bfloat16=True).autocast():
        assert (matrix @ matrix).dtype == getattr(torch, precision)
    assert CPU.dtype == torch.float32


def test_cpu_precision_variable_rejects_unknown_value(monkeypatch):
    monkeypatch.setenv("ATTUNE_CPU_PRECISION", "half")
    with pytest.raises(ConfigError, match="float32 or bfloat16, got 'half'"):
        replace(CPU, allow_cpu_bfloat16=True).autocast()


def test_seed_rng_seeds_block_and_restores_state_after_exception():
    state, values = torch.get_rng_state(), []

    def draw_and_raise():
        with seed_rng(5):
            values.append(torch.rand(3))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        draw_and_raise()
    assert torch.equal(values[0], torch.rand(3, generator=torch.Generator().manual_seed(5)))
    assert torch.equal(torch.get_rng_state(), state)
