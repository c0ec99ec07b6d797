from datetime import timedelta
from types import SimpleNamespace

import pytest

from attune.errors import StateError
from attune.federation.protocol.error_codes import JobError
from attune.federation.protocol.site_messages import ModelStatus, RoundRequest
from attune.federation.security.keys import PrivateKeys
from attune.service.control_rpc import EmptyRequest
from attune.utils.clock import get_utc_now
from attune_server.certificates import load_or_renew_credentials
from attune_server.cli.status import write_status_page
from attune_server.control.service import CoordinatorControlService
from attune_server.metrics import collect_gauges
from attune_server.sites.registry import revoke_site
from tests.support.browser import open_in_chromium

NOW = get_utc_now()
MODELS = (
    ModelStatus(
        name="ad-cn",
        model="a" * 16,
        round=1,
        drift=True,
        estimated_accuracy=0.87,
        rollback_count=1,
        last_rollback=NOW,
    ),
    ModelStatus(name="age", pending_model="b" * 16),
)


@pytest.fixture
def gateway(context):
    credentials = load_or_renew_credentials(context.directory, context.load_config())
    return SimpleNamespace(credentials=credentials, is_ready=True, is_online=lambda name: name == "north")


def test_status_page_and_metrics_show_report(context, north, gateway, tmp_path):
    north.send_report(models=MODELS, round_request=RoundRequest(time=NOW, name="age"))
    status = CoordinatorControlService(context, gateway).get_status(EmptyRequest())
    overview = next(site for site in status.sites if site.name == "north")
    assert (overview.models, overview.software, overview.last_job.state) == (MODELS, "0.2.0", "delivered")

    write_status_page(context.directory, status, tmp_path / "status.html")
    dom, console_messages = open_in_chromium(tmp_path / "status.html")
    assert console_messages == []
    for text in (
        "2.82 of 8",
        "87%",
        "Requested a round for age",
        "Rolled back ad-cn",
        "New scans differ",
        "b" * 16,
    ):
        assert text in dom

    samples = {
        (sample.name.removeprefix("attune_coordinator_site_"), *sample.labels.values()): sample.value
        for metric in collect_gauges(context, gateway)
        for sample in metric.samples
    }
    expected = {
        ("epsilon_spent", "north"): 2.82,
        ("epsilon_budget", "north"): 8,
        ("round_requested", "north"): 1,
        ("drift_detected", "north", "ad-cn"): 1,
        ("drift_detected", "north", "age"): None,
        ("estimated_accuracy_ratio", "north", "ad-cn"): 0.87,
        ("last_rollback_timestamp_seconds", "north", "ad-cn"): NOW.timestamp(),
        ("active_model_info", "north", "ad-cn", "a" * 16): 1,
    }
    assert {key: samples.get(key) for key in expected} == expected


def test_only_changed_report_is_audited_and_only_by_digest(context, north):
    entry_count = context.audit_log.verify()
    for models in ((), (), MODELS, MODELS):
        north.send_report(models=models)
    entries = list(context.audit_log.read_entries())[entry_count:]
    assert [entry.details.keys() for entry in entries] == [{"site", "receipt"}] * 2


@pytest.mark.parametrize(("stored_offset_hours", "expected_models"), [(-1, MODELS), (1, ())])
def test_older_report_replaces_only_one_from_future(context, north, stored_offset_hours, expected_models):
    north.send_report(models=MODELS, time=NOW + timedelta(hours=stored_offset_hours))
    north.send_report(time=NOW - timedelta(hours=2))
    assert context.repository.find_site("north").report.models == expected_models


def test_report_requires_key_of_enrolled_site(context, north):
    with pytest.raises(JobError, match="not signed"):
        north.send_report(key=PrivateKeys().signing)
    revoke_site(context, "north")
    with pytest.raises(StateError, match="revoked"):
        north.send_report()
    assert context.repository.find_site("north").report is None
