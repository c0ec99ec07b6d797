"""A Flower child process that exits with its daemon."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from attune.utils.sockets import get_socket_address

# Marks a line of the child's output as an event for the parent. Other lines are Flower's log.
_EVENT_PREFIX = "@attune "
# Starts the event of a failed Fleet API call. The event of a successful call is its method name.
FAILURE_PREFIX = "failed "

log = logging.getLogger("attune.flower")


class ChildProcess:
    """Runs `python -m module`. `settings` go to its stdin, so they do not appear in the process list."""

    def __init__(self, module: str, run_directory: Path, settings: Mapping[str, object]) -> None:
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(("FLWR_", "OTEL_"))
        }
        environment |= {"FLWR_HOME": str(run_directory), "OPENBLAS_NUM_THREADS": "1", "NO_COLOR": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        assert self._process.stdin
        print(json.dumps(settings), file=self._process.stdin, flush=True)

    def read_events(self) -> Iterator[str]:
        """Yield the child's events until it exits, and log the rest of its output."""
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(_EVENT_PREFIX):
                yield line.removeprefix(_EVENT_PREFIX).strip()
            elif line.strip():
                log.warning("%s", line.rstrip()[:1000])

    def stop(self) -> None:
        """Send SIGKILL. The child has no persistent state."""
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()


def read_parent_settings() -> Any:
    """In the child: return the settings, and start a thread that exits when the parent closes stdin."""
    settings = json.loads(sys.stdin.readline() or sys.exit(0))

    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    return settings


def emit_event(event: str) -> None:
    """In the child: send `event` to the parent, in one write so that threads do not interleave."""
    os.write(1, f"{_EVENT_PREFIX}{' '.join(event.split())[:400]}\n".encode())


def bind_unix_socket(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(get_socket_address(path))
    listener.listen(512)
    return listener
