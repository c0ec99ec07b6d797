"""The coordinator's gauges. Label values are site names, model names and ids, or from a fixed list."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from prometheus_client.core import Metric

from attune.federation.protocol.site_messages import ModelStatus, SiteReport
from attune.federation.protocol.version import PROTOCOL_VERSION
from attune.service.prometheus import make_gauge, make_labeled_gauge
from attune.utils.clock import get_utc_now
from attune_server.context import CoordinatorContext
from attune_server.gateway.app import Gateway
from attune_server.storage.entities import SiteJob, State

_PREFIX = "attune_coordinator_"


def collect_gauges(context: CoordinatorContext, gateway: Gateway) -> Iterator[Metric]:
    repository = context.repository
    expiry = gateway.credentials.certificate.not_valid_after_utc.timestamp()
    yield make_gauge(_PREFIX + "ready", "1 if the transport accepts sites.", gateway.is_ready)
    yield make_gauge(
        _PREFIX + "certificate_expiry_timestamp_seconds", "Expiry of the TLS certificate.", expiry
    )
    yield make_gauge(_PREFIX + "round", "Number of the latest round.", repository.get_latest_round_id())

    sites = repository.list_enrolled_sites()
    online = {(site.name,): gateway.is_online(site.name) for site in sites}
    last_seen = {
        (site.name,): time.timestamp()
        for site in sites
        if (time := get_utc_now() if online[site.name,] else site.last_seen)
    }
    yield make_labeled_gauge(_PREFIX + "site_online", "1 if the site is connected.", ["site"], online)
    yield make_labeled_gauge(
        _PREFIX + "site_last_seen_timestamp_seconds",
        "Time of the site's last call, within 60 s.",
        ["site"],
        last_seen,
    )
    mismatches = {(site.name,): site.protocol_version not in (None, PROTOCOL_VERSION) for site in sites}
    yield make_labeled_gauge(
        _PREFIX + "site_protocol_mismatch",
        "1 if the site last used another protocol version.",
        ["site"],
        mismatches,
    )

    def find_latest_jobs(*states: State) -> list[SiteJob]:
        return [job for site in sites if (job := repository.find_latest_job(site.name, states))]

    current_jobs = [repository.find_active_job(job.site) or job for job in find_latest_jobs(*State)]
    yield from _collect_job_gauges(current_jobs)
    checked_jobs = find_latest_jobs(State.DELIVERED, State.REJECTED)
    accepted = {(job.site,): job.state is State.DELIVERED for job in checked_jobs}
    yield make_labeled_gauge(
        _PREFIX + "site_accepted", "1 if the site's latest model passed acceptance.", ["site"], accepted
    )
    models = {(job.site, str(job.model)): 1 for job in find_latest_jobs(State.DELIVERED)}
    yield make_labeled_gauge(
        _PREFIX + "site_model_info", "The model last delivered to the site.", ["site", "model"], models
    )
    yield from _collect_report_gauges([site.report for site in sites if site.report])


def _collect_report_gauges(reports: list[SiteReport]) -> Iterator[Metric]:
    site_gauges: dict[str, tuple[str, Callable[[SiteReport], float]]] = {
        "site_epsilon_spent": ("Privacy budget that the site has spent.", lambda r: r.privacy.epsilon_spent),
        "site_epsilon_budget": ("The site's total privacy budget.", lambda r: r.privacy.epsilon_budget),
        "site_round_requested": ("1 if the site requests a round.", lambda r: r.round_request is not None),
    }
    for name, (description, get_site_value) in site_gauges.items():
        site_values = {(report.site,): get_site_value(report) for report in reports}
        yield make_labeled_gauge(_PREFIX + name, description, ["site"], site_values)
    models = {(report.site, model.name): model for report in reports for model in report.models}
    model_gauges: dict[str, tuple[str, Callable[[ModelStatus], float | None]]] = {
        "site_drift_detected": ("1 if new scans differ from the model's.", lambda m: m.drift),
        "site_estimated_accuracy_ratio": ("The site's label-free estimate.", lambda m: m.estimated_accuracy),
        "site_last_rollback_timestamp_seconds": (
            "Time of the site's last rollback.",
            lambda m: m.last_rollback.timestamp() if m.last_rollback else None,
        ),
    }
    for name, (description, get_model_value) in model_gauges.items():
        values = {
            key: value for key, model in models.items() if (value := get_model_value(model)) is not None
        }
        yield make_labeled_gauge(_PREFIX + name, description, ["site", "name"], values)
    active_models = {(*key, model.model): 1 for key, model in models.items() if model.model}
    yield make_labeled_gauge(
        _PREFIX + "site_active_model_info",
        "The site's active models.",
        ["site", "name", "model"],
        active_models,
    )


def _collect_job_gauges(jobs: list[SiteJob]) -> Iterator[Metric]:
    labels = ["site", "state"]
    states = {(job.site, job.state): 1 for job in jobs}
    yield make_labeled_gauge(
        _PREFIX + "part_state", "1 for the state of the site's current job.", labels, states
    )
    protections = {(job.site, job.protection.kind): 1 for job in jobs if job.protection}
    yield make_labeled_gauge(
        _PREFIX + "part_protection_info",
        "How the current job's update is protected.",
        ["site", "kind"],
        protections,
    )
    multipliers = {
        (job.site,): value for job in jobs if job.protection and (value := job.protection.noise_multiplier)
    }
    yield make_labeled_gauge(
        _PREFIX + "part_noise_multiplier",
        "The noise multiplier of the current job's update.",
        ["site"],
        multipliers,
    )
    entry_times = {
        (job.site, job.state): job.timeline[-1].time.timestamp() for job in jobs if job.state.is_open
    }
    yield make_labeled_gauge(
        _PREFIX + "part_since_timestamp_seconds",
        "Time at which an open job entered its state.",
        labels,
        entry_times,
    )
    progress = {(job.site,): job.percent / 100 if job.state.is_open else 1 for job in jobs}
    yield make_labeled_gauge(
        _PREFIX + "part_progress_ratio", "Completed fraction of the job's current state.", ["site"], progress
    )
    durations: dict[tuple[str, ...], float] = defaultdict(float)
    for job in jobs:
        for state, start, end in job.iterate_spans():
            durations[job.site, state] += (end - start).total_seconds()
    yield make_labeled_gauge(
        _PREFIX + "part_duration_seconds",
        "Time that the current job has spent in each state.",
        labels,
        durations,
    )
