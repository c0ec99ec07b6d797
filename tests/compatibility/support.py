"""Extract the version 1 fixtures, and run commands and daemons on them.

Only the two command lines and /metrics are used, so this module runs against every release.
"""

import gc
import io
import json
import os
import socket
import sqlite3
import subprocess
import sys
import tarfile
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "v1"
# The directory and the addresses that the stored homes name.
STORED_ROOT = "/tmp/attune-v1"
STORED_ADDRESS = "127.0.0.1:18443"
STORED_METRICS_ADDRESSES = ("127.0.0.1:9470", "127.0.0.1:9471")
PACKAGES = {"attune": "attune_server", "attune-site": "attune_site"}
TERMINAL_STATES = {"delivered", "rejected", "failed", "cancelled", "expired"}
# Only stops a test from hanging.
TIMEOUT_SECONDS = 300


def read_fixture(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text())


def extract_archive(name, directory):
    """Extract NAME.tar.xz. The `tar` filter keeps the 0700 mode of directories; `data` would drop it."""
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="tar")


def allocate_addresses(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} is still false after {TIMEOUT_SECONDS} s.")
        time.sleep(0.5)
    return result


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


def invoke_command(program, *arguments):
    """Run `attune` or `attune-site` in this process, so that torch is imported once."""
    stdout, stderr, exit_code, gc_thresholds = io.StringIO(), io.StringIO(), 0, gc.get_threshold()
    with (
        patch.object(sys, "argv", [program, *map(str, arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            import_module(f"{PACKAGES[program]}.cli").main()
        except SystemExit as error:
            exit_code = error.code or 0
        finally:
            gc.set_threshold(*gc_thresholds)
    return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())


def run_command(program, *arguments):
    result = invoke_command(program, *arguments)
    assert result.exit_code == 0, f"{program} {arguments}: {result.stdout}{result.stderr}"
    return result.stdout


def run_json_command(program, *arguments):
    return json.loads(run_command(program, *arguments, "--json"))


@dataclass
class Home:
    """A coordinator's or a site's home directory, and the program that operates on it."""

    program: str
    directory: Path
    metrics_address: str = "off"
    process: subprocess.Popen | None = None

    @property
    def log_file(self):
        return self.directory.with_suffix(".log")

    def run_command(self, *arguments):
        return run_command(self.program, *arguments, "--home", self.directory)

    def run_json_command(self, *arguments):
        return run_json_command(self.program, *arguments, "--home", self.directory)

    @contextmanager
    def start_process(self, *arguments, launcher=None):
        """Run a daemon for the duration of the context. `launcher` replaces `-m PACKAGE`."""
        launcher = launcher or ["-m", PACKAGES[self.program]]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with self.log_file.open("a") as log:
            command = [sys.executable, *launcher, *arguments, "--home", self.directory]
            self.process = process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            yield
        except BaseException as error:
            error.add_note(f"End of {self.log_file}:\n{self.log_file.read_text()[-3000:]}")
            raise
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()

    def check_process(self):
        assert self.process.poll() is None, f"The process exited with code {self.process.returncode}."

    def is_ready(self):
        """Whether the coordinator accepts sites, or the site is connected."""
        self.check_process()
        result = invoke_command(self.program, "status", "--json", "--home", self.directory)
        key = "ready" if self.program == "attune" else "connected"
        return result.exit_code == 0 and json.loads(result.stdout)[key]

    def scrape_metrics(self):
        """Return the type and the label names of each `attune_` metric, by sample name."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=TIMEOUT_SECONDS) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            sample.name: {"type": family.type, "labels": sorted(sample.labels)}
            for family in families
            for sample in family.samples
            if sample.name.startswith("attune_")
        }


def wait_for_state(coordinator, site_name, state):
    """Wait until the site's job in the latest round is in `state`. Another terminal state is a failure."""

    def has_reached_state():
        jobs = coordinator.run_json_command("round", "status")["sites"]
        job = next(job for job in jobs if job["site"] == site_name)
        assert job["state"] == state or job["state"] not in TERMINAL_STATES, job
        return job["state"] == state

    wait_until(has_reached_state)


def replace_in_file(path, replacements):
    text = path.read_text()
    for old, new in replacements.items():
        text = text.replace(old, new)
    path.write_text(text)


def relocate_homes(root, snapshot_name):
    """Point the homes in root/snapshot_name at `root` and at free ports, and return them by name.

    Like `relocate_open_round`, it edits version 1 files before any Attune code has opened them, so it
    does not depend on the installed release.
    """
    snapshot = root / snapshot_name
    config_files = sorted(snapshot.glob("*/config.toml"))
    address, *metrics_addresses = allocate_addresses(1 + len(config_files))
    homes = {}
    for config_file, metrics_address in zip(config_files, metrics_addresses, strict=True):
        replacements = dict.fromkeys(STORED_METRICS_ADDRESSES, metrics_address)
        replace_in_file(config_file, replacements | {STORED_ADDRESS: address, STORED_ROOT: str(root)})
        name = config_file.parent.name
        program = "attune" if name == "coordinator" else "attune-site"
        homes[name] = Home(program, config_file.parent, metrics_address)
    for path in (*snapshot.glob("*/membership.json"), *snapshot.glob("*.invite")):
        replace_in_file(path, {STORED_ADDRESS: address})
    return homes


def relocate_open_round(root, coordinator):
    """An open round reads its source cohort from an absolute path, which no command can change."""
    with closing(sqlite3.connect(coordinator.directory / "attune.db")) as database, database:
        database.execute(
            "UPDATE rounds SET record = replace(record, ?, ?) WHERE id IN (SELECT round FROM parts WHERE open)",
            (STORED_ROOT, str(root)),
        )


@contextmanager
def isolate_environment(root):
    """Keep the cache under `root`, and loopback connections away from any configured proxy."""
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    with patch.dict(os.environ, environment | {"ATTUNE_CACHE": str(root / "test-cache")}, clear=True):
        yield


def classify_value(value):
    """Return the JSON type of `value`, with integers apart from other numbers."""
    return "null" if value is None else type(value).__name__


def find_differences(expected, actual, *, compare_values, path="$"):
    """List what `expected` has and `actual` lacks. Additional keys in `actual` are allowed.

    With `compare_values`, scalars must be equal and lists must match by index. Without it only types
    count: an expected null accepts any value, and each expected item must match some actual item.
    """
    if expected is None and not compare_values:
        return []
    types = classify_value(expected), classify_value(actual)
    if types[0] != types[1] and types != ("float", "int"):
        return [f"{path}: expected {types[0]}, got {types[1]}"]

    def compare_child(expected_child, actual_child, suffix):
        return find_differences(
            expected_child, actual_child, compare_values=compare_values, path=path + suffix
        )

    differences = []
    if isinstance(expected, dict):
        for key, value in expected.items():
            missing = [f"{path}.{key}: missing"]
            differences += compare_child(value, actual[key], f".{key}") if key in actual else missing
    elif isinstance(expected, list) and compare_values:
        if len(expected) != len(actual):
            return [f"{path}: expected {len(expected)} items, got {len(actual)}"]
        for index, item in enumerate(expected):
            differences += compare_child(item, actual[index], f"[{index}]")
    elif isinstance(expected, list):
        for index, item in enumerate(expected):
            candidates = (compare_child(item, other, f"[{index}]") for other in actual)
            differences += min(candidates, key=len, default=[f"{path}[{index}]: missing"])
    elif compare_values and expected != actual:
        differences.append(f"{path}: expected {expected!r}, got {actual!r}")
    return differences
