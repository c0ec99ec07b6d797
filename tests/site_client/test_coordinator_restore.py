"""A site whose coordinator is restored from a backup."""

import pytest

from attune.federation.protocol.error_codes import ErrorCode
from attune_server.rounds import service as round_service
from attune_server.storage.entities import State
from attune_site.model_registry import ModelRegistry
from tests.support.in_process_site import deliver_model

pytestmark = pytest.mark.usefixtures("accept_all_models")


@pytest.mark.parametrize("state_at_backup", [State.WAITING, State.DELIVERING])
def test_restored_cancelled_round_does_not_replace_newer_model(federation, state_at_backup):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=state_at_backup)
    backup = federation.back_up()
    round_service.cancel_round(federation.context, None, None)
    newer_id = deliver_model(federation, site, seed=1)

    federation.restore(backup)
    site.restart()
    federation.run_job(site)
    assert federation.get_job(site).code is ErrorCode.SUPERSEDED
    assert [record.id for record in ModelRegistry(site.home).load_index().models] == [newer_id]


@pytest.mark.parametrize("has_later_round", [False, True])
def test_restored_finished_round_is_reported_as_delivered(federation, has_later_round):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    backup = federation.back_up()
    federation.run_job(site)
    first_id = federation.get_job(site).model
    active_id = deliver_model(federation, site, seed=1) if has_later_round else first_id

    federation.restore(backup)
    site.restart()
    federation.run_job(site)
    assert (federation.get_job(site).state, federation.get_job(site).model) == (State.DELIVERED, first_id)
    assert ModelRegistry(site.home).load_index().active == active_id


def test_new_round_with_repeated_number_runs(federation):
    site = federation.add_site()
    backup = federation.back_up()
    first_id = deliver_model(federation, site)
    federation.restore(backup)
    assert deliver_model(federation, site, seed=1) == ModelRegistry(site.home).load_index().active != first_id
