"""Daemon lifecycle: the single-instance lock, stop signals, retry loops and exit."""

import errno
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout

from attune.errors import AttuneError, StateError
from attune.utils.staging import remove_active_staging

_MAX_RETRY_DELAY_SECONDS = 10

log = logging.getLogger(__name__)


def install_stop_handlers() -> threading.Event:
    """Return an event that is set on SIGINT or SIGTERM."""
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    return stop


@contextmanager
def acquire_daemon_lock(home: Path) -> Iterator[threading.Event]:
    """Lock the state directory `home`, set the umask to 077, and yield the event of `install_stop_handlers`.

    Raises:
        StateError: Another daemon holds the lock.
    """
    os.umask(0o077)
    (home / "run").mkdir(exist_ok=True)
    (home / "run").chmod(0o700)
    lock = FileLock(home / "run" / "daemon.lock", mode=0o600)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise StateError(f"A daemon is already running in {home}. Stop it first, or use it.") from None
    stop = install_stop_handlers()
    try:
        yield stop
    finally:
        stop.set()
        lock.release()


def exit_process() -> NoReturn:
    """Exit without joining threads. Their work resumes at the next start."""
    remove_active_staging()
    log.info("Stopped")
    sys.stderr.flush()
    os._exit(0)


def start_retry_thread(
    name: str, action: Callable[[], object], stop: threading.Event, interval_seconds: float
) -> threading.Thread:
    """Call `action` repeatedly in a daemon thread, with exponential backoff while it raises.

    Args:
        name: The name of the thread, and the prefix of its log messages.
        action: The function to call. Consecutive identical exceptions are logged once.
        stop: Ends the loop when set.
        interval_seconds: The delay after a successful call.
    """

    def run_loop() -> None:
        delay, last_error = interval_seconds, ""
        while not stop.is_set():
            try:
                action()
                delay, last_error = interval_seconds, ""
            except Exception as error:
                if repr(error) != last_error and not stop.is_set():
                    is_expected = isinstance(error, AttuneError | OSError)
                    log.warning("%s: %s (trying again)", name, error, exc_info=not is_expected)
                delay, last_error = min(2 * delay + 0.2, _MAX_RETRY_DELAY_SECONDS), repr(error)
            stop.wait(delay)

    thread = threading.Thread(target=run_loop, name=name, daemon=True)
    thread.start()
    return thread


def is_disk_full(error: BaseException, directory: Path) -> bool:
    """Return whether a full disk caused `error`. torch and SQLite report it only in the message text."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    if any(text in str(error) for text in (os.strerror(errno.ENOSPC), "disk is full")):
        return True
    cause = error.__cause__ or error.__context__
    return is_disk_full(cause, directory) if cause else shutil.disk_usage(directory).free < 2**20
