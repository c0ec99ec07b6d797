"""The checks that both `doctor` commands run. Each warning or failure names its fix."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from cryptography import x509
from pydantic import BaseModel

from attune.errors import AttuneError, ConfigError, StorageError
from attune.service.control_rpc import DaemonNotRunningError, EmptyRequest, RpcMethod
from attune.service.device_report import describe_device, has_nvidia_driver
from attune.service.state_directory import StateDirectory
from attune.utils.clock import get_utc_now
from attune.utils.device import probe_cuda, resolve_device
from attune.utils.text import format_count

LOW_DISK_BYTES = 2 * 2**30
CRITICAL_DISK_BYTES = LOW_DISK_BYTES // 20
CERTIFICATE_RENEWAL_WINDOW = timedelta(days=30)


class DiagnosticWarning(AttuneError):
    """Raised by a check for a condition that does not prevent a round."""


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. The field names are keys of `doctor --json`."""

    check: str
    result: Literal["ok", "warning", "failed"]
    message: str


class _ProcessStatus(BaseModel):
    """The field that the status responses of both daemons have."""

    pid: int


_GET_PROCESS_STATUS = RpcMethod("GetStatus", EmptyRequest, _ProcessStatus)


def run_checks(checks: dict[str, Callable[[], str]]) -> list[CheckResult]:
    """Run each check.

    Args:
        checks: Functions by name. Each returns a message if it passes, raises `DiagnosticWarning` to warn,
            and raises another `AttuneError` or an `OSError` to fail.
    """
    results = []
    for name, check in checks.items():
        try:
            results.append(CheckResult(name, "ok", check()))
        except DiagnosticWarning as warning:
            results.append(CheckResult(name, "warning", str(warning)))
        except (AttuneError, OSError) as error:
            results.append(CheckResult(name, "failed", str(error)))
    return results


def make_host_checks(home: StateDirectory, device: str = "auto") -> dict[str, Callable[[], str]]:
    """Return the checks of this machine, for `run_checks`. `device` is the value of the config key."""
    return {
        "daemon": lambda: _check_daemon(home),
        "permissions": lambda: _check_permissions(home),
        "audit log": lambda: (
            f"Intact, with {format_count(home.open_audit_log().verify(), 'entry', 'entries')}."
        ),
        "disk": lambda: _check_disk_space(home),
        "gpu": lambda: check_device(device),
    }


def check_certificate_expiry(certificate: x509.Certificate, fix: str) -> str:
    """Fail if `certificate` has expired, and warn within the renewal window. `fix` ends both messages."""
    expiry = certificate.not_valid_after_utc
    if expiry < get_utc_now():
        raise ConfigError(f"The certificate expired on {expiry:%Y-%m-%d}. {fix}")
    if expiry < get_utc_now() + CERTIFICATE_RENEWAL_WINDOW:
        raise DiagnosticWarning(f"The certificate expires on {expiry:%Y-%m-%d}. {fix}")
    return f"Valid until {expiry:%Y-%m-%d}."


def check_device(device: str) -> str:
    """Run a kernel on the device. Fail if a requested GPU is unusable, and warn if `auto` skips a GPU."""
    if device == "auto" and (reason := probe_cuda()):
        if has_nvidia_driver():
            raise DiagnosticWarning(
                f"Jobs run on the CPU, although an NVIDIA driver is installed: {reason}. Check `nvidia-smi`, and "
                'install a torch build that supports this GPU and driver, or set `device = "cpu"`.'
            )
        return "No GPU. Jobs run on the CPU."
    return f"Jobs run on {describe_device(resolve_device(device))}."


def _check_daemon(home: StateDirectory) -> str:
    try:
        status = home.get_control_client().call(_GET_PROCESS_STATUS, EmptyRequest())
    except DaemonNotRunningError as error:
        raise DiagnosticWarning(str(error)) from None
    return f"Running as process {status.pid}."


def _check_permissions(home: StateDirectory) -> str:
    for path, mode in ((home.root, "700"), (home.keys_file, "600")):
        if path.stat().st_mode & 0o077:
            raise StorageError(f"Other users can open {path}. Run `chmod {mode}` on it.")
    return "Keys and state are private."


def _check_disk_space(home: StateDirectory) -> str:
    free_bytes = shutil.disk_usage(home.root).free
    if free_bytes < LOW_DISK_BYTES:
        error_type = StorageError if free_bytes < CRITICAL_DISK_BYTES else DiagnosticWarning
        raise error_type(
            f"Only {free_bytes / 1e6:.0f} MB is free at {home.root}. Free some space: a full disk pauses rounds."
        )
    return f"{free_bytes / 1e9:.1f} GB free."
