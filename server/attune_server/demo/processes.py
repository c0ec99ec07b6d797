"""Execution of `attune` and `attune-site` as child processes."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Self

from attune.errors import StateError

COORDINATOR_PACKAGE, SITE_PACKAGE = "attune_server", "attune_site"
_STOP_TIMEOUT_SECONDS = 15


class ProcessManager:
    """A context manager that terminates every process that it started on exit."""

    def __init__(self, log_directory: Path, *, cache: Path, thread_count: int, device: str) -> None:
        self._log_directory = log_directory
        self._processes: list[subprocess.Popen[str]] = []
        self._daemons: dict[Path, subprocess.Popen[str]] = {}
        # Isolate the demo from the user's federation and proxy settings.
        self._environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("ATTUNE_") and not key.lower().endswith("_proxy")
        }
        self._environment |= {
            "ATTUNE_CACHE": str(cache.absolute()),
            "ATTUNE_DEVICE": device,
            "ATTUNE_SITE_DEVICE": device,
            "ATTUNE_METRICS": "off",
            "ATTUNE_SITE_METRICS": "off",
            "OMP_NUM_THREADS": str(thread_count),
        }

    def __enter__(self) -> Self:
        self._log_directory.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.terminate()
        try:
            for process in self._processes:
                process.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            for process in self._processes:
                process.kill()
                process.wait()

    def _get_log_path(self, home: Path) -> Path:
        return self._log_directory / f"{home.name}.log"

    def _start_process(
        self, package: str, home: Path, arguments: tuple[object, ...], *, show_stderr: bool
    ) -> subprocess.Popen[str]:
        with self._get_log_path(home).open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", package, *map(str, arguments), "--home", str(home)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=None if show_stderr else log,
                env=self._environment,
                text=True,
            )
        self._processes.append(process)
        return process

    def start_daemon(self, package: str, home: Path, command: str) -> None:
        self._daemons[home] = self._start_process(package, home, (command,), show_stderr=False)

    def check_daemons(self) -> None:
        """Raise `StateError` if a daemon has exited."""
        for home, process in self._daemons.items():
            if process.poll() is not None:
                raise StateError(f"The daemon of {home.name} stopped. See {self._get_log_path(home)}.")

    def run_command(self, package: str, home: Path, *arguments: object, show_stderr: bool = False) -> str:
        """Return the command's stdout. Its stderr goes to the log, unless `show_stderr` is set."""
        process = self._start_process(package, home, arguments, show_stderr=show_stderr)
        while True:
            try:
                output, _ = process.communicate(timeout=1)
                break
            except subprocess.TimeoutExpired:
                self.check_daemons()
        if process.returncode:
            raise StateError(
                f"`{arguments[0]}` failed at {home.name}. See the logs in {self._log_directory}."
            )
        return output
