"""Runs real daemon processes on loopback and controls them through the CLI."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from attune.service.control_rpc import DaemonNotRunningError, EmptyRequest
from attune.utils.sockets import find_free_port
from attune_server.control import api as coordinator_api
from attune_server.state_directory import CoordinatorDirectory
from attune_site.control import api as site_api
from attune_site.model_registry import ModelRegistry
from attune_site.state_directory import SiteDirectory

REPOSITORY_ROOT = Path(__file__).parents[2]


def wait_until(condition, timeout_seconds=120):
    """Return the first truthy result of `condition()`. The timeout only keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        with suppress(DaemonNotRunningError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, (
            f"Timed out after {timeout_seconds} s; see NAME.log beside each home."
        )
        time.sleep(0.1)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def make_environment():
    """Return this process's environment without proxy variables. It defaults to one thread."""
    variables = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    return {"OMP_NUM_THREADS": "1"} | variables


def run_command(package, *arguments, expected_exit_code=0):
    """Run `attune` or `attune-site` as a user would."""
    command = [sys.executable, "-m", package, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=make_environment(), timeout=600)
    assert (result.returncode, "Traceback" in result.stderr) == (expected_exit_code, False), (
        result.stdout + result.stderr
    )
    return result


def require_programs(*programs):
    """Skip the test if a program is missing. CI installs all of them, so there the test fails instead."""
    if missing := [name for name in programs if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Needs {', '.join(missing)}: see .ci/tools.")


def is_in_own_namespace(request, flags):
    """Rerun the calling test under `unshare FLAGS`. Returns True in the rerun, and False once it has passed."""
    if os.environ.get("ATTUNE_TEST_NAMESPACE"):
        return True
    if not shutil.which("unshare") or subprocess.run(["unshare", flags, "true"]).returncode:
        pytest.skip("Needs user namespaces.")
    command = [
        "unshare",
        flags,
        sys.executable,
        "-m",
        "pytest",
        "-qm",
        "slow or not slow",
        request.node.nodeid,
    ]
    command += ["--tb=short", "--basetemp", request.getfixturevalue("tmp_path") / "inside"]
    variables = {
        "ATTUNE_TEST_NAMESPACE": "1",
        "ATTUNE_TEST_STUDY": str(request.getfixturevalue("study").model.parent),
    }
    result = subprocess.run(
        command, cwd=REPOSITORY_ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    return False


class DaemonProcess:
    """One daemon. If `gated`, it runs under `instrumented_daemon`, so that a test can pause its steps."""

    def __init__(self, package, home, *, gated):
        self.package, self.home, self.name = package, home, home.root.name
        self.log_file = home.root.with_suffix(".log")
        self.gate_directory = home.root.with_suffix(".gates") if gated else None
        # A command to run the daemon under, such as strace.
        self.command_prefix = []
        self.process = None
        self.metrics_port = find_free_port()

    def run(self, *arguments, expected_exit_code=0):
        return run_command(
            self.package, *arguments, "--home", self.home.root, expected_exit_code=expected_exit_code
        )

    def run_json(self, *arguments, expected_exit_code=0):
        return json.loads(self.run(*arguments, "--json", expected_exit_code=expected_exit_code).stdout)

    def get_status(self):
        api = coordinator_api if self.package == "attune_server" else site_api
        return self.home.get_control_client().call(api.GET_STATUS, EmptyRequest())

    def scrape_metrics(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.metrics_port}/metrics") as response:
            return response.read()

    def start(self):
        module = [self.package]
        if self.gate_directory:
            self.gate_directory.mkdir(exist_ok=True)
            module = ["tests.support.instrumented_daemon", self.package, self.gate_directory]
        subcommand = self.home.start_command.split()[-1]
        command = [
            *self.command_prefix,
            sys.executable,
            "-m",
            *module,
            subcommand,
            "--home",
            self.home.root,
            "--log-format",
            "json",
        ]
        with self.log_file.open("a") as log:
            metrics = dict.fromkeys(
                ["ATTUNE_METRICS", "ATTUNE_SITE_METRICS"], f"127.0.0.1:{self.metrics_port}"
            )
            self.process = psutil.Popen(
                command, stderr=log, cwd=REPOSITORY_ROOT, env=make_environment() | metrics
            )
        return self

    def stop(self, signal_number=signal.SIGTERM):
        """Signal only the daemon, and assert that all of its descendants exit too."""
        if self.process and self.process.poll() is None:
            descendants = self.process.children(recursive=True)
            (descendants[0] if self.command_prefix else self.process).send_signal(signal_number)
            exit_code = self.process.wait(60)
            wait_until(lambda: all(map(has_exited, descendants)))
            assert exit_code == 0 or signal_number == signal.SIGKILL

    def get_flower_process(self):
        """Wait for the SuperLink or SuperNode process, and return it."""
        return wait_until(lambda: self._find_child("transport.flower"))

    def get_worker_process(self):
        return wait_until(lambda: self._find_child("worker_process"))

    def _find_child(self, module_name):
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                if module_name in " ".join(child.cmdline()):
                    return child
        return None

    def close_gate(self, step):
        (self.gate_directory / f"{step}.reached").unlink(missing_ok=True)
        (self.gate_directory / step).touch()

    def wait_at_gate(self, step):
        wait_until((self.gate_directory / f"{step}.reached").exists)

    def open_gates(self):
        for step in self.gate_directory.iterdir():
            if step.name != "wire":
                step.unlink(missing_ok=True)

    def load_active_model(self):
        """Load the site's active model, which verifies its hash."""
        return ModelRegistry(self.home).load_active_model()


class ProcessCluster:
    """A coordinator and its sites in `directory`. As a context manager, it stops every daemon on exit."""

    def __init__(self, directory, study, *init_options, gated=True):
        self.directory, self.study, self.port, self._gated = directory, study, find_free_port(), gated
        self.coordinator = DaemonProcess(
            "attune_server", CoordinatorDirectory(directory / "coordinator"), gated=gated
        )
        self.coordinator.run("init", "--address", f"127.0.0.1:{self.port}", *init_options)
        self.sites = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            for daemon in [*self.sites, self.coordinator]:
                daemon.stop()
        finally:
            for daemon in [*self.sites, self.coordinator]:
                if daemon.process and daemon.process.poll() is None:
                    daemon.process.kill()

    def start_coordinator(self):
        self.coordinator.start()
        wait_until(lambda: self.coordinator.get_status().ready)

    def add_site(self, name, data, *options):
        invite = self.directory / f"{name}.invite"
        self.coordinator.run("site", "add", name, "--out", invite)
        site = DaemonProcess("attune_site", SiteDirectory(self.directory / name), gated=self._gated)
        site.run("join", invite, "--data", data, *options)
        self.sites.append(site)
        return site

    def start_round(self, *options, wait=False, expected_exit_code=0):
        model = [self.study.model, "--source", self.study.source, "--epochs", 1]
        return self.coordinator.run_json(
            "round",
            "start",
            *model,
            *options,
            *([] if wait else ["--detach"]),
            expected_exit_code=expected_exit_code,
        )

    def get_job(self, site):
        """Return the site's job in the latest round, with the keys of `round status --json`."""
        client = self.coordinator.home.get_control_client()
        response = client.call(coordinator_api.GET_ROUND, coordinator_api.RoundRequest(round_id=None))
        jobs = response.model_dump(mode="json", by_alias=True)["sites"]
        return next(job for job in jobs if job["site"] == site.name)

    def wait_for_state(self, site, state, timeout_seconds=120):
        terminal_states = {"delivered", "rejected", "failed", "cancelled", "expired"}
        wait_until(lambda: self.get_job(site)["state"] in {state, *terminal_states}, timeout_seconds)
        job = self.get_job(site)
        assert job["state"] == state, job["reason"]
        return job
