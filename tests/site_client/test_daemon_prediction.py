"""`attune-site predict` gives the same result whether the daemon or the command computes it."""

import os
import shutil
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from attune.bundle.serialization import Bundle
from attune.errors import DataError, StateError
from attune.service.control_rpc import serve_control
from attune.service.worker_process import InlineWorker, WorkerProcess
from attune_site.cli import inference_commands
from attune_site.inference import daemon_prediction
from attune_site.inference.drift_monitor import DriftMonitor
from tests.support.in_process_site import activate_model, run_site_command
from tests.support.process_cluster import DaemonProcess, wait_until


@pytest.fixture
def site(federation, tmp_path, monkeypatch):
    """A site with a model, and a working directory whose `new` has three scans."""
    site = federation.add_site()
    activate_model(site.home, Bundle.load(federation.study.model))
    (tmp_path / "new").mkdir()
    for index, scan in enumerate(sorted(federation.study.south.rglob("*.nii*"))[:3]):
        shutil.copy(scan, tmp_path / "new" / f"P{index}{''.join(scan.suffixes)}")
    monkeypatch.chdir(tmp_path)
    return site


@pytest.fixture
def run_predict(site, monkeypatch):
    """Returns a function that returns the command's output, and whether the command computed it."""
    calls, original = [], inference_commands.report_predictions
    monkeypatch.setattr(
        inference_commands, "report_predictions", lambda *a, **k: calls.append(1) or original(*a, **k)
    )

    def run_command():
        calls.clear()
        result = run_site_command(site.home, "predict", "new", "--out", "out.csv", "--json")
        if result.exception:
            raise result.exception
        return SimpleNamespace(stdout=result.stdout, table=pd.read_csv("out.csv"), is_local=bool(calls))

    return run_command


@contextmanager
def serve_predictions(site, change_request=lambda request: request, reserve=nullcontext):
    """Answer on the control socket, in this process."""
    worker = SimpleNamespace(run=InlineWorker().run, reserve=reserve)
    serve = partial(daemon_prediction.serve_prediction, site.home, worker)
    site.home.run.mkdir(exist_ok=True)
    with serve_control(site.home.root, [daemon_prediction.PREDICT.bind(lambda r: serve(change_request(r)))]):
        yield


def test_real_daemon_gives_same_result_as_command_and_monitors_drift(site, run_predict):
    daemon = DaemonProcess("attune_site", site.home, gated=False).start()
    try:
        model_id = wait_until(daemon.get_status).active_model
        actual = run_predict()
    finally:
        daemon.stop()
    assert DriftMonitor(site.home).get_drift_result(model_id) is not None
    shutil.rmtree(site.home.cache_directory)
    expected = run_predict()
    assert (actual.is_local, expected.is_local, len(actual.table)) == (False, True, 3)
    pd.testing.assert_frame_equal(actual.table, expected.table, atol=1e-5)


def test_daemon_prints_same_summary_and_leaves_out_erased_participant(site, run_predict):
    assert run_site_command(site.home, "erase", "P1", "--yes").exit_code == 0
    with serve_predictions(site):
        actual = run_predict()
    assert (actual.is_local, actual.stdout) == (False, run_predict().stdout)
    assert list(actual.table.participant_id) == ["sub-P0", "sub-P2"]


def raise_busy_error():
    raise StateError("The worker process is busy.")


@pytest.mark.parametrize(
    "settings",
    [
        {"change_request": lambda request: request.replace(software="0.0.1")},
        {"change_request": lambda request: request.replace(file_stamps=request.file_stamps[::-1])},
        {"change_request": lambda request: 1 / 0},
        {"reserve": raise_busy_error},
    ],
    ids=["other version", "other files", "crash", "busy"],
)
def test_command_computes_if_daemon_does_not(site, run_predict, settings):
    with serve_predictions(site, **settings):
        result = run_predict()
    assert (result.is_local, len(result.table)) == (True, 3)


@pytest.mark.parametrize("cause", ["unreadable scan", "name is not UTF-8", "too many scans"])
def test_command_computes_for_input_that_daemon_cannot_take(site, run_predict, monkeypatch, cause):
    scan = min(Path("new").iterdir())
    if cause == "unreadable scan":
        scan.write_bytes(scan.read_bytes()[:1000])
    elif cause == "name is not UTF-8":
        scan.rename(scan.with_name(os.fsdecode(b"P0_\xff") + "".join(scan.suffixes)))
    else:
        monkeypatch.setattr(daemon_prediction, "MAX_SCANS", 2)
    with serve_predictions(site):
        result = run_predict()
    assert (result.is_local, len(result.table)) == (True, 3)


def test_error_for_unusable_scans_is_same_with_daemon(site, run_predict):
    for scan in Path("new").iterdir():
        scan.write_bytes(scan.read_bytes()[:1000])
    with serve_predictions(site), pytest.raises(DataError, match="No scan in new can be used"):
        run_predict()


def test_reserved_worker_refuses_another_thread():
    worker, errors = WorkerProcess(), []

    def reserve_worker():
        try:
            with worker.reserve():
                pass
        except StateError as error:
            errors.append(str(error))

    for context in (worker.reserve(), nullcontext()):
        with context:
            (thread := threading.Thread(target=reserve_worker)).start()
            thread.join()
    assert errors == ["The worker process is busy."]
