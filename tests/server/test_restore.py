"""A coordinator whose sites have progressed since its backup."""

import shutil
from datetime import timedelta

import pytest

from attune.errors import ArgumentError, StorageError
from attune.utils.clock import get_utc_now
from attune_server.context import CoordinatorContext
from attune_server.rounds import model_catalog, request_builder
from attune_server.rounds import service as round_service
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage.entities import State
from attune_site.model_registry import ModelRegistry
from tests.support.in_process_site import InlineWorker

pytestmark = pytest.mark.usefixtures("accept_all_models")


def run_cancelled_round(federation, site):
    """Let the site see a new round, without any computation."""
    round_ = federation.start_round()
    federation.run_exchange(site)
    round_service.cancel_round(federation.context, None, None)
    federation.run_exchange(site)
    return round_


def test_restored_cancelled_round_neither_runs_nor_repeats_round_number(federation):
    site = federation.add_site()
    federation.start_round(seed=1)
    backup_file = federation.back_up()
    round_service.cancel_round(federation.context, 1, None)
    federation.start_round(seed=2)
    federation.run_job(site)
    newer_model_id = federation.get_job(site).model

    federation.restore(backup_file)
    federation.run_job(site)
    assert (federation.get_job(site).state, federation.get_job(site).code) == ("failed", "superseded")
    assert ModelRegistry(site.home).load_active_model().id == newer_model_id
    assert federation.start_round().id == 3
    with pytest.raises(ArgumentError, match="no round 2"):
        federation.repository.get_round(2)


def test_job_cancelled_after_backup_ends_without_running(federation):
    site = federation.add_site()
    federation.start_round()
    federation.run_exchange(site)
    backup_file = federation.back_up()
    round_service.cancel_round(federation.context, 1, None)
    federation.run_exchange(site)
    federation.restore(backup_file)
    federation.run_job(site)
    assert (federation.get_job(site).state, federation.get_job(site).model) == ("cancelled", None)


@pytest.mark.parametrize(
    ("state_at_restore", "from_snapshot"), [(State.CHECKING, False), (None, False), (None, True)]
)
def test_job_finished_after_backup_is_recorded_as_delivered(
    federation, tmp_path, state_at_restore, from_snapshot
):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    backup_file = federation.back_up()
    snapshot = shutil.copytree(federation.context.directory.root, tmp_path / "snapshot")
    federation.run_job(site, until=state_at_restore)
    if from_snapshot:
        federation.context = CoordinatorContext(CoordinatorDirectory(snapshot))
    else:
        federation.restore(backup_file)
    for _ in range(2):
        federation.run_exchange(site)
    federation.run_job(site)

    job = federation.get_job(site)
    assert (job.state, job.model) == ("delivered", ModelRegistry(site.home).load_active_model().id)
    with pytest.raises(StorageError, match="Only north has its weights"):
        model_catalog.export_model(federation.context, "north", tmp_path / "model.attune")


def test_first_round_after_restore_waits_for_sites_round_numbers(federation):
    site = federation.add_site()
    backup_file = federation.back_up()
    assert [run_cancelled_round(federation, site).id for _ in range(2)] == [1, 2]
    federation.restore(backup_file)

    class PreparedWorker(InlineWorker):
        def run(self, *_):
            return 0

    # The site connects while `start_round` waits.
    spec = federation.make_round_spec()
    round_ = round_service.start_round(
        federation.context, spec, PreparedWorker(), check_cancelled=lambda: federation.run_exchange(site)
    )
    assert round_.id == 3


def test_round_numbers_are_skipped_once_if_site_is_offline_after_restore(federation):
    site = federation.add_site()
    backup_file = federation.back_up()
    run_cancelled_round(federation, site)
    federation.restore(backup_file)
    assert [federation.start_round().id for _ in range(2)] == [101, 102]


def test_requests_are_accepted_after_clock_steps_back(federation, monkeypatch):
    site = federation.add_site()
    federation.start_round()
    federation.run_exchange(site)
    monkeypatch.setattr(request_builder, "get_utc_now", lambda: get_utc_now() - timedelta(seconds=30))
    federation.run_exchange(site)
    assert (federation.get_job(site).state, federation.get_job(site).code) == ("preparing", None)
