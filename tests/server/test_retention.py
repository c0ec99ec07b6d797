"""North has a model from rounds 1 and 2 of the fixture, and round 3 is open."""

from datetime import timedelta

import pytest

from attune.errors import StorageError
from attune.federation.protocol.site_messages import ModelStatus
from attune_server.backup import create_backup
from attune_server.erasure.service import erase_site
from attune_server.rounds import retention
from attune_server.rounds.html_report import write_report
from attune_server.rounds.model_catalog import export_model
from attune_server.rounds.service import cancel_round


@pytest.fixture
def apply_retention(context, monkeypatch, tmp_path):
    """A function that applies the limit some days after round 3 began, and returns the remaining jobs."""
    monkeypatch.setenv("ATTUNE_CACHE", str(tmp_path / "cache"))

    def apply_retention(days):
        now = context.repository.get_round().started + timedelta(days=days)
        monkeypatch.setattr(retention, "get_utc_now", lambda: now)
        retention.apply_retention(context)
        return {f"{path.parent.name}/{path.name}" for path in context.directory.root.glob("rounds/*/*")}

    return apply_retention


def report_models(context, north, active_round, **other_rounds):
    def get_model(round_id):
        return context.repository.find_job(round_id, "north").model

    fields = {
        name: (get_model(round_id),) if name == "previous_models" else get_model(round_id)
        for name, round_id in other_rounds.items()
    }
    status = ModelStatus(name="ad-cn", model=get_model(active_round), **fields)
    north.send_report(models=(status,), time=context.repository.get_round().started + timedelta(hours=1))


def test_unused_model_is_removed_only_after_limit(context, north, apply_retention, tmp_path):
    report_models(context, north, 2)
    job = context.repository.find_job(1, "north")
    assert "1/north" in apply_retention(364)
    assert apply_retention(366) == {"2/north", "3/west"}
    with pytest.raises(StorageError, match="retention_days"):
        export_model(context, job.model, tmp_path / "old.attune")
    export_model(context, "north", tmp_path / "active.attune")
    create_backup(context, tmp_path / "backup.zip")


@pytest.mark.parametrize(
    ("active_round", "other_rounds"),
    [(1, {}), (2, {"previous_models": 1}), (2, {"pending_model": 1}), (None, {})],
)
def test_model_that_site_may_use_is_kept(context, north, apply_retention, active_round, other_rounds):
    if active_round:
        report_models(context, north, active_round, **other_rounds)
    assert apply_retention(10_000) == {"1/north", "2/north", "3/west"}


def test_zero_disables_limit(context, north, apply_retention, monkeypatch):
    report_models(context, north, 2)
    monkeypatch.setenv("ATTUNE_RETENTION_DAYS", "0")
    assert "1/north" in apply_retention(10_000)


def test_base_model_is_removed_with_its_last_job(context, apply_retention, tmp_path):
    base_file = context.directory.get_base_model_file(context.repository.get_round().base)
    erase_site(context, "north")
    apply_retention(366)
    assert base_file.exists()
    cancel_round(context, 3, None)
    assert (apply_retention(10_000), base_file.exists()) == (set(), False)
    write_report(context, 3, tmp_path / "round.html")
    assert "no longer stored" in (tmp_path / "round.html").read_text()
