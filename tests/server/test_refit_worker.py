import shutil

import pytest

from attune.errors import DeviceOutOfMemoryError, DivergenceError
from attune.workflows import adapt as adapt_workflow
from attune_server.rounds.service import start_round
from attune_server.storage.entities import State
from tests.support.in_process_site import InlineWorker


@pytest.fixture
def source(study, tmp_path, monkeypatch):
    """A copy of the source cohort, with its own cache."""
    monkeypatch.setenv("ATTUNE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(study.source, tmp_path / "source")


def test_refit_waits_while_source_is_unavailable(federation, source, tmp_path):
    site = federation.add_site()
    start_round(federation.context, federation.make_round_spec(source=source), InlineWorker())
    federation.run_job(site, until=State.REFITTING)
    for path in (source, source / "participants.tsv", min(source.glob("sub-*"))):
        path.rename(tmp_path / "unavailable")
        for _ in range(2):
            federation.run_refit()
        job = federation.get_job(site)
        assert (job.state, job.attempt, job.code) == ("refitting", 1, "source_unavailable"), path
        (tmp_path / "unavailable").rename(path)
    federation.run_refit()
    assert (federation.get_job(site).state, federation.get_job(site).code) == ("delivering", None)


def test_refit_recovers_from_deleted_cache(federation, source, tmp_path):
    north, south = federation.add_site("north"), federation.add_site("south")
    federation.start_round(source=source)
    federation.run_job(north, until=State.DELIVERING)
    federation.run_job(south, until=State.REFITTING)
    shutil.rmtree(tmp_path / "cache")
    federation.run_job(south, until=State.DELIVERING)
    job = federation.get_job(south)
    assert (job.state, job.attempt) == ("delivering", 1)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (DeviceOutOfMemoryError("No memory."), ("refitting", "out_of_memory", 2)),
        (DivergenceError("The loss is NaN."), ("failed", "diverged", 1)),
        (RuntimeError("Unexpected."), ("refitting", "refit_failed", 2)),
    ],
)
def test_refit_failure_has_its_own_code(federation, monkeypatch, error, expected):
    def raise_error(*_):
        raise error

    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.REFITTING)
    monkeypatch.setattr(adapt_workflow, "refit_on_source", raise_error)
    federation.run_refit()
    job = federation.get_job(site)
    assert (job.state, job.code, job.attempt) == expected
