"""Runs a daemon's computations in a child process that is not forked, so its memory contains no private key.

`multiprocessing.Process` is not used: a daemonic one cannot start the preprocessing pool, and
`ProcessPoolExecutor` cannot stop a running call. The pipe and the pickling are the standard library's.
"""

import importlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, ParamSpec, Protocol, TypeVar

from attune.errors import AttuneError, DeviceOutOfMemoryError, StateError
from attune.progress import ProgressCallback, ProgressEvent, ignore_progress
from attune.utils.gc_tuning import reduce_gc_frequency
from attune.utils.staging import remove_active_staging

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

_ENTRY_POINT = f"import {__name__} as worker; worker.serve_calls()"
_CANCELLATION_POLL_SECONDS = 0.5
_RESERVATION_TIMEOUT_SECONDS = 0.1
# Time between SIGTERM, which lets the worker remove its temporary files, and SIGKILL.
_TERMINATION_TIMEOUT_SECONDS = 2

# In the daemon: bytes that torch has reserved on the GPU, by worker process id.
_gpu_memory_bytes: dict[int, int] = {}
# In the worker: the pipe to the daemon.
_parent_connection: Connection | None = None
_send_lock = threading.RLock()


class WorkerCrashedError(RuntimeError):
    """The worker process exited, or raised an exception that is not an `AttuneError` or `OSError`."""


class WorkerTask(Protocol[Result_co]):
    """A module-level function, or a `functools.partial` of one, with picklable arguments and result."""

    def __call__(self, *, progress: ProgressCallback) -> Result_co: ...


class Worker(Protocol):
    """Runs one task at a time. See `WorkerProcess`."""

    @property
    def uses_gpu(self) -> bool: ...

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def run(
        self,
        task: WorkerTask[Result],
        progress: ProgressCallback = ...,
        check_cancelled: Callable[[], None] = ...,
    ) -> Result: ...


class InlineWorker:
    """A `Worker` that runs each task in the calling thread, for a process that is not a daemon."""

    uses_gpu = False

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def run(
        self,
        task: WorkerTask[Result],
        progress: ProgressCallback = ignore_progress,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> Result:
        def report_progress(event: ProgressEvent) -> None:
            check_cancelled()
            progress(event)

        return task(progress=report_progress)


@dataclass(frozen=True)
class _SerializedError:
    """An exception and its cause. Pickling would call `__init__` with arguments that it may not accept."""

    error_type: type[Exception]
    arguments: tuple[object, ...]
    attributes: dict[str, object]
    cause: "_SerializedError | None"

    @classmethod
    def from_error(cls, error: BaseException) -> "_SerializedError":
        cause = error.__cause__ or error.__context__
        serialized_cause = cls.from_error(cause) if cause else None
        if isinstance(error, AttuneError):
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                pickle.dumps(type(error)), pickle.dumps(vars(error))
                return cls(type(error), (str(error),), vars(error), serialized_cause)
        if isinstance(error, OSError) and error.errno:
            return cls(OSError, (error.errno, error.strerror, error.filename), {}, serialized_cause)
        if _is_out_of_memory(error):
            return cls(DeviceOutOfMemoryError, (str(error) or "Out of memory.",), {}, serialized_cause)
        note = "".join(["In the worker process:\n", *traceback.format_tb(error.__traceback__)])
        message = f"{type(error).__name__}: {error}"
        return cls(WorkerCrashedError, (message,), {"__notes__": [note]}, serialized_cause)

    def to_error(self) -> Exception:
        error = self.error_type.__new__(self.error_type, *self.arguments)
        vars(error).update(self.attributes)
        error.__cause__ = self.cause.to_error() if self.cause else None
        return error


def _is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    if isinstance(error, MemoryError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return True
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)


def preload_modules() -> None:
    """Import torch and the workflows. The worker calls this first, while it waits for a task."""
    for module in (
        "attune.workflows.adapt",
        "attune.imaging.dataset.builder",
        "attune.imaging.dataset.scan_preparation",
    ):
        importlib.import_module(module)


def get_gpu_memory_bytes() -> int | None:
    """Return the GPU memory that this process's workers last reported, or None if none uses a GPU."""
    return sum(_gpu_memory_bytes.values()) if _gpu_memory_bytes else None


class WorkerProcess:
    """A child process that runs one task at a time, and exits when its parent does.

    Consecutive tasks share the process and its module-level caches. A call waits for one in another thread.

    Args:
        initializer: A picklable function that each new process calls first. Default: `preload_modules`.
    """

    def __init__(self, initializer: Callable[[], object] | None = None) -> None:
        self._initializer = initializer or preload_modules
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._lock = threading.RLock()

    @property
    def uses_gpu(self) -> bool:
        """Whether the process had initialized CUDA when it last sent a message."""
        return (child := self._child) is not None and child[0].pid in _gpu_memory_bytes

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Keep other threads from using the process. Raises `StateError` if one is using it."""
        if not self._lock.acquire(timeout=_RESERVATION_TIMEOUT_SECONDS):
            raise StateError("The worker process is busy.")
        try:
            yield
        finally:
            self._lock.release()

    def start(self) -> None:
        """Start the process unless it is running. Returns without waiting for its imports."""
        with self._lock:
            if not self._child or self._child[0].poll() is not None:
                self.stop()
                self._spawn_process()

    def _spawn_process(self) -> None:
        connection, child_connection = Pipe()
        with child_connection:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _ENTRY_POINT, str(child_connection.fileno())],
                stdin=subprocess.PIPE,  # closes when this process exits, however it does
                pass_fds=[child_connection.fileno()],
                start_new_session=True,
            )
        self._child = process, connection
        connection.send(sys.path)
        connection.send(self._initializer)

    def stop(self) -> None:
        """Terminate the process and its descendants, which releases their RAM and GPU memory."""
        with self._lock:
            if self._child is None:
                return
            (process, connection), self._child = self._child, None
        process.terminate()
        connection.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_TERMINATION_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        _gpu_memory_bytes.pop(process.pid, None)

    def run(
        self,
        task: WorkerTask[Result],
        progress: ProgressCallback = ignore_progress,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> Result:
        """Call `task(progress=...)` in the process, starting it if necessary.

        Args:
            task: The function to call.
            progress: Receives the task's progress events. If it raises, the process is stopped.
            check_cancelled: Called at least twice a second. If it raises, the process is stopped.

        Returns:
            The task's result.

        Raises:
            AttuneError: The task raised it. The subclass, attributes and cause are preserved.
            OSError: The task raised it. `errno` is preserved.
            DeviceOutOfMemoryError: An allocation failed, or the process received SIGKILL.
            WorkerCrashedError: The task raised any other exception, or the process exited.
        """
        with self._lock:
            self.start()
            try:
                outcome = self._relay_messages(task, progress, check_cancelled)
            except BaseException:
                self.stop()
                raise
            if not isinstance(outcome, _SerializedError):
                return outcome
            if outcome.error_type in (WorkerCrashedError, DeviceOutOfMemoryError):
                self.stop()  # its CUDA context may be unusable
        raise outcome.to_error()

    def _relay_messages(
        self, task: WorkerTask[Result], progress: ProgressCallback, check_cancelled: Callable[[], None]
    ) -> Result | _SerializedError:
        assert self._child
        process, connection = self._child
        with suppress(ConnectionError):  # reported by `recv` below
            connection.send(task)
        while True:
            check_cancelled()
            if not connection.poll(_CANCELLATION_POLL_SECONDS):
                continue
            try:
                kind, payload, gpu_bytes = connection.recv()
            except (EOFError, OSError):
                raise _describe_exit(process.wait()) from None
            if gpu_bytes is not None:
                _gpu_memory_bytes[process.pid] = gpu_bytes
            if kind == "progress":
                progress(payload)
            elif kind == "call":
                payload()
            else:
                outcome: Result | _SerializedError = payload
                return outcome


def _describe_exit(exit_code: int) -> Exception:
    if exit_code == -signal.SIGKILL:
        return DeviceOutOfMemoryError(
            "The worker process received SIGKILL, usually from the kernel's out-of-memory killer."
        )
    return WorkerCrashedError(f"The worker process exited with code {exit_code}.")


def call_in_parent(
    function: Callable[Arguments, object], *arguments: Arguments.args, **keywords: Arguments.kwargs
) -> None:
    """Call a module-level `function` in the daemon, for example to set a metric. Does not wait for it."""
    if _parent_connection is None:
        function(*arguments, **keywords)
    else:
        _send_to_parent("call", partial(function, *arguments, **keywords))


def _send_to_parent(kind: str, payload: object) -> None:
    assert _parent_connection
    cuda: Any = sys.modules.get("torch.cuda")
    uses_gpu = hasattr(cuda, "memory_reserved") and cuda.is_initialized()
    gpu_bytes = sum(map(cuda.memory_reserved, range(cuda.device_count()))) if uses_gpu else None
    with _send_lock:
        _parent_connection.send((kind, payload, gpu_bytes))


def _send_progress(event: ProgressEvent) -> None:
    _send_to_parent("progress", event)


def _handle_log_record(record: logging.LogRecord) -> None:
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


class _LogRelay(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        call_in_parent(_handle_log_record, record)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def serve_calls() -> NoReturn:
    """The worker's entry point: tune the process, then run each task that arrives on the pipe."""
    global _parent_connection
    connection = _parent_connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.basicConfig(handlers=[_LogRelay(None)], level=logging.INFO, format="%(message)s")  # type: ignore[arg-type]
    logging.captureWarnings(True)
    reduce_gc_frequency()
    try:
        sys.path[:] = connection.recv()
        connection.recv()()
        # The tuning is for torch, so a worker that has not loaded torch does not import it for this.
        if uses_torch := "torch" in sys.modules:
            from attune.training import tuning

            tuning.tune_process()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        while True:
            serialized_task = connection.recv_bytes()
            try:
                _send_to_parent("outcome", pickle.loads(serialized_task)(progress=_send_progress))
            except Exception as error:
                _send_to_parent("outcome", _SerializedError.from_error(error))
            if uses_torch:
                tuning.release_freed_memory()
    except (EOFError, ConnectionError):
        os._exit(0)
    except SystemExit:
        remove_active_staging()
        os._exit(128 + signal.SIGTERM)
