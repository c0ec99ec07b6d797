import errno
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from attune.errors import DataUnavailableError, DeviceOutOfMemoryError
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.service.lifecycle import is_disk_full
from attune.service.worker_process import WorkerCrashedError, WorkerProcess, get_gpu_memory_bytes
from tests.support import worker_tasks as tasks


@pytest.fixture(scope="module")
def worker():
    worker = WorkerProcess(initializer=os.getpid)
    yield worker
    worker.stop()


def assert_process_exits(pid):
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_run_relays_result_progress_and_log_records(worker, caplog):
    events = []
    with caplog.at_level(logging.INFO):
        pid = worker.run(tasks.log_and_get_pid, events.append)
    assert pid != os.getpid()
    assert [(event.stage, event.done, event.total) for event in events] == [("count", 1, 2)]
    assert [(record.name, record.message) for record in caplog.records] == [("attune.task", "3 scans")]
    assert worker.run(tasks.log_and_get_pid) == pid


def test_worker_does_not_inherit_parent_memory(worker, monkeypatch):
    monkeypatch.setattr(tasks, "secret", "private key")
    worker.stop()
    assert worker.run(tasks.get_secret) is None


@pytest.mark.parametrize(
    ("error_type", "arguments", "expected_type", "message"),
    [
        (DataUnavailableError, ("not mounted",), DataUnavailableError, "not mounted"),
        (OSError, (errno.ENOENT, "No such file", "scan.nii"), FileNotFoundError, "scan.nii"),
        (MemoryError, (), DeviceOutOfMemoryError, "Out of memory"),
        (KeyError, ("age",), WorkerCrashedError, "KeyError: 'age'"),
    ],
)
def test_run_reraises_task_error(worker, error_type, arguments, expected_type, message):
    with pytest.raises(expected_type, match=message):
        worker.run(partial(tasks.raise_error, error_type, *arguments))


def test_run_preserves_job_error_code(worker):
    with pytest.raises(JobError, match="7 participants") as raised:
        worker.run(partial(tasks.raise_error, JobError, ErrorCode.COHORT_TOO_SMALL, "7 participants"))
    assert raised.value.code is ErrorCode.COHORT_TOO_SMALL


def test_run_preserves_disk_full_cause(worker, tmp_path):
    with pytest.raises(WorkerCrashedError) as raised:
        worker.run(tasks.raise_from_full_disk)
    assert is_disk_full(raised.value, tmp_path)


@pytest.mark.parametrize(
    ("signal_number", "expected_type"),
    [(signal.SIGKILL, DeviceOutOfMemoryError), (signal.SIGUSR1, WorkerCrashedError)],
)
def test_run_reports_killed_worker_and_recovers(worker, signal_number, expected_type):
    with pytest.raises(expected_type):
        worker.run(partial(tasks.raise_signal, signal_number))
    assert worker.run(tasks.get_secret) is None


def test_raising_callback_stops_worker_and_its_children(worker):
    def cancel(event):
        raise InterruptedError(event.done, event.total)

    with pytest.raises(InterruptedError) as raised:
        worker.run(tasks.block_with_child, cancel)
    for pid in raised.value.args:
        assert_process_exits(pid)


def test_worker_and_its_children_exit_when_parent_is_killed():
    script = (
        "import os; from attune.service.worker_process import WorkerProcess; from tests.support import worker_tasks;"
        "WorkerProcess(os.getpid).run(worker_tasks.block_with_child, lambda e: print(e.done, e.total, flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker_pid, child_pid = map(int, parent.stdout.readline().split())
        parent.kill()
    assert_process_exits(worker_pid)
    assert_process_exits(child_pid)


def test_gpu_memory_is_reported_until_worker_stops(worker):
    worker.run(partial(tasks.simulate_gpu, 4096))
    assert get_gpu_memory_bytes() == 4096
    assert (worker.uses_gpu, WorkerProcess().uses_gpu) == (True, False)
    worker.stop()
    assert get_gpu_memory_bytes() is None
