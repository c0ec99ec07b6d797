"""`attune doctor`. It reads the database directly, so it works while the daemon is stopped."""

import socket
import sqlite3
from functools import partial

from attune.errors import ConfigError, DataUnavailableError
from attune.federation.protocol.enrollment import get_software_version, split_address
from attune.federation.transport.flower import get_transport_version
from attune.service.control_rpc import DaemonNotRunningError, EmptyRequest
from attune.service.diagnostics import (
    CheckResult,
    DiagnosticWarning,
    check_certificate_expiry,
    make_host_checks,
    run_checks,
)
from attune.utils.clock import get_utc_now
from attune.utils.tls import create_tls_client_context
from attune_server.certificates import read_credentials
from attune_server.context import CoordinatorContext
from attune_server.control.api import GET_STATUS
from attune_server.gateway.https_server import bind_listener
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage import model_files

_MAX_CLOCK_SKEW_SECONDS = 3


def run_diagnostics(directory: CoordinatorDirectory) -> list[CheckResult]:
    context = CoordinatorContext(directory)
    results = run_checks(
        {
            "config": lambda: f"Sites connect to {context.load_config().address}.",
            "certificate": partial(_check_certificate, context),
            "reachability": partial(_check_reachability, context),
            "clock": partial(_check_clocks, context),
            "versions": partial(_check_versions, context),
            "data": partial(_check_round_inputs, context),
            "database": partial(_check_database, context),
        }
    )
    device = context.load_config().device if results[0].result == "ok" else "auto"
    return results + run_checks(make_host_checks(directory, device))


def _check_certificate(context: CoordinatorContext) -> str:
    config = context.load_config()
    fix = f"Replace {config.certificate} and its key." if config.certificate else "`attune serve` renews it."
    return check_certificate_expiry(read_credentials(context.directory, config).certificate, fix)


def _check_reachability(context: CoordinatorContext) -> str:
    config = context.load_config()
    try:
        context.directory.get_control_client().call(GET_STATUS, EmptyRequest())
    except DaemonNotRunningError:
        bind_listener(config).close()
        return "The port is free for `attune serve`."
    tls_context = create_tls_client_context(read_credentials(context.directory, config).authority)
    try:
        with socket.create_connection(split_address(config.address), timeout=5) as connection:
            tls_context.wrap_socket(connection, server_hostname=config.host).close()
    except OSError as error:
        raise ConfigError(
            f"The gateway does not respond at {config.address} ({error}). Check DNS, the firewall and `listen`."
        ) from None
    return f"The gateway responds at {config.address} from this machine."


def _check_clocks(context: CoordinatorContext) -> str:
    skewed_sites = [
        f"{site.name} ({site.clock_skew_seconds:+.0f} s)"
        for site in context.repository.list_enrolled_sites()
        if abs(site.clock_skew_seconds) > _MAX_CLOCK_SKEW_SECONDS
    ]
    if skewed_sites:
        raise DiagnosticWarning(
            f"Clocks differ from this one: {', '.join(skewed_sites)}. Enable NTP there, or here if all differ."
        )
    return f"{get_utc_now():%Y-%m-%d %H:%M:%S} UTC. No site's clock differed at its last call."


def _check_versions(context: CoordinatorContext) -> str:
    version, sites = get_software_version(), context.repository.list_enrolled_sites()
    if outdated_names := [site.name for site in sites if site.needs_upgrade]:
        raise DiagnosticWarning(
            f"{', '.join(outdated_names)} last used an earlier protocol version. A site's jobs wait until it "
            f"runs Attune {version}."
        )
    if other_sites := [
        f"{site.name} ({site.software})" for site in sites if site.software not in (None, version)
    ]:
        raise DiagnosticWarning(
            f"This is Attune {version}, unlike {', '.join(other_sites)}. Install one version everywhere."
        )
    return f"Attune {version}, {get_transport_version()}."


def _check_round_inputs(context: CoordinatorContext) -> str:
    rounds = context.repository.list_open_rounds()
    for round_ in rounds:
        model_files.get_base_model(context.directory, round_.base).read_verified()
        if not round_.source.exists():
            raise DataUnavailableError(
                f"Round {round_.id} needs {round_.source}, which does not exist. Restore it, or cancel the round."
            )
    return (
        "Each open round has its source cohort and an intact base model." if rounds else "No round is open."
    )


def _check_database(context: CoordinatorContext) -> str:
    with context.repository.transaction():  # Fails unless the file can be locked for writing.
        context.repository.database.check_integrity()
    return f"Intact and writable, with SQLite {sqlite3.sqlite_version}."
