import logging
import subprocess
import sys

import pytest
import torch
from pydantic import TypeAdapter, ValidationError

from attune.errors import ArgumentError, DeviceError
from attune.schema.device import DeviceName
from attune.utils import device
from attune.utils.device import resolve_device

_KERNEL_ERROR = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def two_gpus(monkeypatch):
    """Simulate a CUDA build with two GPUs, whose tensors are on the CPU."""
    make_ones = torch.ones
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", lambda *shape, device: make_ones(*shape))
    device._log_cpu_fallback.cache_clear()


@pytest.fixture
def unsupported_gpus(two_gpus, monkeypatch):
    """Simulate GPUs that torch reports as available but has no kernels for."""

    def raise_kernel_error(*_):
        raise RuntimeError(f"{_KERNEL_ERROR}\nCUDA kernel errors might be asynchronously reported")

    monkeypatch.setattr(torch.nn.functional, "conv3d", raise_kernel_error)


@pytest.mark.parametrize(
    ("name", "expected"), [("auto", "cuda:0"), ("cuda", "cuda:0"), ("cuda:1", "cuda:1"), ("cpu", "cpu")]
)
def test_resolve_device_selects_working_device(name, expected, two_gpus):
    assert resolve_device(TypeAdapter(DeviceName).validate_python(name)) == torch.device(expected)


def test_resolve_device_uses_local_rank_under_torchrun(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert resolve_device("auto") == torch.device("cuda:1")


def test_resolve_device_rejects_missing_gpu_index(two_gpus):
    with pytest.raises(DeviceError, match="GPU count, 2, got 2"):
        resolve_device("cuda:2")


def test_auto_device_falls_back_to_cpu_and_logs_kernel_error(unsupported_gpus, caplog):
    with caplog.at_level(logging.INFO, device.__name__):
        assert resolve_device("auto") == resolve_device("auto") == torch.device("cpu")
    assert caplog.messages == [f"Computing on the CPU: {_KERNEL_ERROR}."]


def test_explicit_device_raises_kernel_error(unsupported_gpus):
    with pytest.raises(DeviceError, match=_KERNEL_ERROR):
        resolve_device("cuda")


@pytest.mark.parametrize("name", ["", "gpu", "CUDA", "cuda:", "cuda:-1", "cuda:256", "cpu:0", "cpu\n"])
def test_malformed_device_name_is_rejected(name):
    with pytest.raises(ValidationError, match="auto, cpu, cuda or cuda:N"):
        TypeAdapter(DeviceName).validate_python(name)
    with pytest.raises(ArgumentError, match="auto, cpu, cuda or cuda:N"):
        resolve_device(name)


def test_device_schema_does_not_import_torch():
    script = "import sys, attune.schema.device; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
