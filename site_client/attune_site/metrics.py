"""A site's Prometheus gauges. They are served locally and never sent to the coordinator."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from prometheus_client.core import Metric

from attune.errors import ConfigError
from attune.service.prometheus import make_gauge, make_labeled_gauge
from attune_site.config import load_site_config
from attune_site.jobs.state_store import JobStateStore
from attune_site.model_index import ModelResponse, select_largest_drift
from attune_site.model_overview import list_models
from attune_site.pacs.metrics import collect_pacs_metrics
from attune_site.privacy.ledger import PrivacyLedger
from attune_site.state_directory import SiteDirectory

_PREFIX = "attune_site_"


def collect_site_metrics(home: SiteDirectory, store: JobStateStore, *, connected: bool) -> Iterator[Metric]:
    yield make_gauge(_PREFIX + "connected", "1 if the site is connected to the coordinator.", connected)
    if state := store.job_state:
        yield make_gauge(_PREFIX + "round", "Round number of the latest job.", state.job.round)
        yield make_labeled_gauge(
            _PREFIX + "job_phase", "1 for the phase of the latest job.", ["phase"], {(state.phase,): 1}
        )
        checks = state.acceptance.checks if state.acceptance else ()
        results = {(check.name,): check.passed for check in checks if check.passed is not None}
        yield make_labeled_gauge(
            _PREFIX + "check_passed", "1 if the latest job passed the acceptance check.", ["check"], results
        )
    with suppress(ConfigError):
        budget = PrivacyLedger(home).get_budget(load_site_config(home))
        yield make_gauge(_PREFIX + "epsilon_spent", "The ε of all charged releases.", budget.epsilon_spent)
        yield make_gauge(_PREFIX + "epsilon_budget", "The policy's limit on ε.", budget.epsilon_budget)
        yield make_gauge(_PREFIX + "delta", "The policy's δ.", budget.delta)
    yield from _collect_model_metrics(list_models(home))
    yield from collect_pacs_metrics(home)


def _collect_model_metrics(models: Sequence[ModelResponse]) -> Iterator[Metric]:
    """No label has a scanner's name, which can identify a device."""
    if not models:
        return
    yield make_gauge(_PREFIX + "accepted", "1 if the latest model was accepted.", models[-1].accepted)
    pending = {(model.name,): 1 for model in models if model.state == "pending"}
    yield make_labeled_gauge(
        _PREFIX + "model_awaiting_approval", "1 for a name with a pending model.", ["name"], pending
    )
    if not (active := [model for model in models if model.active]):
        return
    active_ids = {(model.id,): 1 for model in active}
    yield make_labeled_gauge(_PREFIX + "model_info", "1 for each active model.", ["model"], active_ids)
    drifted = {(model.name,): bool(model.drift and model.drift.detected) for model in active}
    yield make_labeled_gauge(
        _PREFIX + "model_drift_detected", "1 if a model's recent scans have drifted.", ["name"], drifted
    )
    drift = select_largest_drift(model.drift for model in active if model.drift)
    yield make_gauge(_PREFIX + "drift_detected", "1 if recent scans have drifted.", any(drifted.values()))
    ratio = drift.distance / drift.limit if drift else 0
    yield make_gauge(_PREFIX + "drift_ratio", "Drift distance of recent scans divided by its limit.", ratio)
