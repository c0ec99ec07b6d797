import json
import logging
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import typer

from attune.cli.daemon_output import print_audit_log, print_audit_verification, print_check_results
from attune.federation.security.keys import PrivateKeys
from attune.service import diagnostics
from attune.service.device_report import log_device
from attune.service.diagnostics import CheckResult, check_device, run_checks
from attune.service.state_directory import StateDirectory

KERNEL_ERROR = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def mock_gpu(monkeypatch):
    """Make torch report one GPU. Returns a function that makes its kernels fail."""
    properties, create_ones = SimpleNamespace(name="Tesla V100", total_memory=2**35), torch.ones
    monkeypatch.setattr(diagnostics, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch, "ones", lambda *shape, **_: create_ones(*shape))

    def raise_kernel_error(*_, **__):
        raise RuntimeError(KERNEL_ERROR)

    return partial(monkeypatch.setattr, torch, "ones", raise_kernel_error)


def run_gpu_check(device):
    return run_checks({"gpu": partial(check_device, device)})[0]


@pytest.mark.parametrize(("device", "expected_result"), [("auto", "warning"), ("cuda", "failed")])
def test_doctor_reports_gpu_that_cannot_run_kernels(mock_gpu, device, expected_result):
    mock_gpu()
    check = run_gpu_check(device)
    assert check.result == expected_result
    assert KERNEL_ERROR in check.message


@pytest.mark.usefixtures("mock_gpu")
@pytest.mark.parametrize(
    ("device", "expected"), [("auto", "cuda:0 (Tesla V100, 32 GiB)"), ("cpu", "the CPU")]
)
def test_doctor_and_daemon_log_name_selected_device(caplog, device, expected):
    assert run_gpu_check(device) == CheckResult("gpu", "ok", f"Jobs run on {expected}.")
    with caplog.at_level(logging.INFO, "attune"):
        log_device(device)
    assert caplog.messages == [f"Using {expected} (device = {device})"]


def test_doctor_passes_on_host_without_gpu(monkeypatch):
    monkeypatch.setattr(diagnostics, "has_nvidia_driver", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert run_gpu_check("auto") == CheckResult("gpu", "ok", "No GPU. Jobs run on the CPU.")


def test_doctor_json_has_documented_keys_and_exit_code(capsys):
    print_check_results([CheckResult("disk", "warning", "Low.")], as_json=True)
    expected_finding = {"check": "disk", "result": "warning", "message": "Low."}
    assert json.loads(capsys.readouterr().out) == {"ok": True, "findings": [expected_finding]}
    with pytest.raises(typer.Exit):
        print_check_results([CheckResult("disk", "failed", "Full.")], as_json=True)
    assert json.loads(capsys.readouterr().out)["ok"] is False


def test_audit_json_has_documented_keys(tmp_path, capsys):
    home = StateDirectory(tmp_path)
    PrivateKeys().save(home.keys_file)
    home.open_audit_log().initialize()
    home.open_audit_log().append("sent", bytes=12)
    print_audit_verification(home, as_json=True)
    assert json.loads(capsys.readouterr().out) == {"ok": True, "entries": 2}
    print_audit_log(home, only="sent", as_json=True)
    (entry,) = json.loads(capsys.readouterr().out)
    assert list(entry) == ["version", "number", "time", "event", "details", "previous"]
    assert entry["details"] == {"bytes": 12}
