import pytest

from attune.bundle.serialization import Bundle
from attune.schema.json_store import save_record
from attune.schema.results import Acceptance, AccuracyEstimate
from attune_site.inference.drift_monitor import DriftState
from attune_site.site_reporter import SiteReporter
from tests.support.in_process_site import (
    activate_model,
    connect_gateway,
    run_site_command,
    update_site_config,
)


@pytest.fixture
def site(federation, monkeypatch):
    connect_gateway(monkeypatch, federation)
    return federation.add_site()


def send_report(federation, site):
    SiteReporter(site.home).send_report()
    return federation.repository.find_site(site.name).report


def test_report_has_rollbacks_and_only_allowed_values(federation, site, study):
    estimate = AccuracyEstimate(value=0.8312, low=0.7, high=0.9)
    acceptance = Acceptance(accepted=True, checks=(), estimated_accuracy=estimate)
    first, second = (
        Bundle.load(study.model).with_manifest(acceptance=acceptance, salt=salt) for salt in "12"
    )
    for model in (first, second):
        activate_model(site.home, model)
    run_site_command(site.home, "rollback")
    state = DriftState(model=first.id, results={"": {"detected": True, "distance": 3, "limit": 1.5}})
    save_record(state, site.home.root / "drift" / f"{first.id}.json")

    (status,) = send_report(federation, site).models
    assert (status.model, status.previous_models, status.rollback_count) == (first.id, (second.id,), 1)
    assert (status.drift, status.estimated_accuracy) == (True, None)
    update_site_config(site.home, share_drift=False, share_accuracy_estimate=True)
    (status,) = send_report(federation, site).models
    assert (status.drift, status.estimated_accuracy) == (None, 0.85)


def test_only_changed_reports_are_audited(site):
    reporter = SiteReporter(site.home)
    for budget in (8, 8, 4, 4):
        update_site_config(site.home, epsilon_budget=budget)
        reporter.send_report()
    entries = site.home.open_audit_log().find_entries("sent")
    assert [entry.details["site_report"]["privacy"]["epsilon_budget"] for entry in entries] == [8, 4]


@pytest.mark.parametrize(("names", "is_fulfilled"), [([], True), (["other"], False)])
def test_round_request_is_reported_until_matching_job_arrives(federation, site, names, is_fulfilled):
    assert run_site_command(site.home, "request-round", *names).exit_code == 0
    assert send_report(federation, site).round_request
    federation.start_round()
    federation.run_exchange(site)
    assert (send_report(federation, site).round_request is None) == is_fulfilled
