"""The checks of `attune-site doctor`. They do not need the daemon."""

from collections.abc import Callable

from attune.cohort.records import count_participants
from attune.errors import AttuneError, ConfigError, DataError, StateError
from attune.federation.protocol.enrollment import ROTATE_PATH, HelloResponse, get_software_version
from attune.federation.transport.base import MAX_CLOCK_AHEAD_SECONDS, MAX_CLOCK_BEHIND_SECONDS
from attune.federation.transport.flower import get_transport_version
from attune.service.diagnostics import CheckResult, DiagnosticWarning, make_host_checks, run_checks
from attune.utils.clock import get_utc_now
from attune.utils.text import format_count
from attune_site.config import SiteConfig, load_site_config
from attune_site.connection import enrollment, gateway_client
from attune_site.formatting import format_budget
from attune_site.inference.drift_monitor import DRIFT_ADVICE, DriftMonitor
from attune_site.model_registry import ModelRegistry
from attune_site.pacs.diagnostics import make_pacs_checks
from attune_site.privacy.ledger import PrivacyLedger
from attune_site.privacy.tombstones import guard_scan_access
from attune_site.state_directory import SiteDirectory

_NEGLIGIBLE_CLOCK_SKEW_SECONDS = 3
# A skew this close to the transport's limit counts as a failure.
_CLOCK_MARGIN_SECONDS = 1


def run_diagnostics(home: SiteDirectory) -> list[CheckResult]:
    """Run every check that the state of the config file allows, and return the results in order."""
    try:
        config = load_site_config(home)
    except ConfigError as error:
        results, device = [CheckResult("config", "failed", str(error))], "auto"
    else:
        results, device = [CheckResult("config", "ok", f"The data is at {config.data}.")], config.device
        results += _check_coordinator(home, config) + run_checks(
            {"data": lambda: _check_data(home, config), "privacy": lambda: _check_budget(home, config)}
            | make_pacs_checks(config)
        )
    return results + run_checks({"model": lambda: _check_model(home)} | make_host_checks(home, device))


def _check_coordinator(home: SiteDirectory, config: SiteConfig) -> list[CheckResult]:
    address, request_time = enrollment.load_membership(home).address, get_utc_now()
    reachable = CheckResult("reachability", "ok", f"The coordinator responds at {address}.")
    try:
        hello, membership = enrollment.refresh_membership(home, config)
    except gateway_client.UntrustedCertificateError as error:
        return [reachable, CheckResult("certificate", "failed", str(error))]
    except gateway_client.CoordinatorVersionError as error:
        return [reachable, CheckResult("versions", "failed", str(error))]
    except (AttuneError, OSError) as error:
        return [CheckResult("reachability", "failed", str(error))]
    # The coordinator read its clock at some time during the call.
    skew_seconds = (min(max(hello.time, request_time), get_utc_now()) - hello.time).total_seconds()

    def check_enrollment() -> str:
        # Registering the current keys changes nothing, and fails if the site is not enrolled.
        gateway_client.register_keys(membership, config, ROTATE_PATH, home.load_keys(), proof="0" * 128)
        return f"Enrolled as {membership.site}."

    checks: dict[str, Callable[[], str]] = {
        "certificate": lambda: "It verifies, and its authority is signed by the federation's key.",
        "enrolment": check_enrollment,
        "clock": lambda: _check_clock(skew_seconds),
        "versions": lambda: _check_software_version(hello),
    }
    return [reachable, *run_checks(checks)]


def _check_clock(skew_seconds: float) -> str:
    """`skew_seconds` is positive if this clock is ahead of the coordinator's."""
    if abs(skew_seconds) <= _NEGLIGIBLE_CLOCK_SKEW_SECONDS:
        return "It matches the coordinator's."
    is_ahead = skew_seconds > 0
    limit = MAX_CLOCK_AHEAD_SECONDS if is_ahead else MAX_CLOCK_BEHIND_SECONDS
    error_type = StateError if abs(skew_seconds) > limit - _CLOCK_MARGIN_SECONDS else DiagnosticWarning
    raise error_type(
        f"This clock is {abs(skew_seconds):.0f} s {'ahead of' if is_ahead else 'behind'} the coordinator's; "
        f"the limit is {limit} s. Run `timedatectl set-ntp true` on both machines."
    )


def _check_software_version(hello: HelloResponse) -> str:
    if hello.software != get_software_version():
        raise DiagnosticWarning(
            f"This is Attune {get_software_version()}. Install {hello.software}, which the coordinator runs."
        )
    return f"Attune {hello.software} on both sides, {get_transport_version()}."


def _check_data(home: SiteDirectory, config: SiteConfig) -> str:
    from attune.cohort.loader import load_scans

    with guard_scan_access(home):
        cohort = load_scans(config.data, config.data_options, labels=False)
    count = count_participants(cohort.scans)
    if count < config.min_participants:
        raise DataError(
            f"{count} participants, but min_participants is {config.min_participants}. See `attune-site check`."
        )
    if cohort.problems:
        raise DiagnosticWarning(
            f"{count} participants and {format_count(len(cohort.problems), 'problem')}. See `attune-site check`."
        )
    return f"{len(cohort.scans)} scans of {count} participants."


def _check_budget(home: SiteDirectory, config: SiteConfig) -> str:
    ledger = PrivacyLedger(home)
    ledger.load_state()  # raises if the spent budget is unknown
    message = f"{format_budget(ledger.get_budget(config))}."
    if ledger.get_noise_multiplier("update", config) is None:
        raise DiagnosticWarning(f"{message} Rounds still deliver a model, but send an empty update.")
    return message


def _check_model(home: SiteDirectory) -> str:
    registry = ModelRegistry(home)
    model_ids = [registry.load_model(record.id).id for record in registry.load_index().active_records]
    if not model_ids:
        return "No model is active yet."
    if any(drift.detected for drift in map(DriftMonitor(home).get_drift_result, model_ids) if drift):
        raise DiagnosticWarning(DRIFT_ADVICE)
    return f"{', '.join(model_ids)} {'is' if len(model_ids) == 1 else 'are'} active and intact."
