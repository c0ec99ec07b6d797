import pytest

from attune.bundle.serialization import deserialize_weights
from attune.federation.protocol.messages import Phase
from attune.service.control_rpc import serve_control
from attune_server.rounds import service as round_service
from attune_server.storage.entities import State
from tests.support.in_process_site import run_site_command


@pytest.fixture
def site(federation):
    site = federation.add_site(approve_jobs=True, approve_results=True)
    site.home.run.mkdir()
    federation.start_round()
    federation.run_job(site, until=State.JOB_APPROVAL)
    with serve_control(site.home.root, site.control.bind_methods()):
        yield site


def assert_approve_is_refused(site):
    phase = site.job_state.phase
    assert "has not shown it" in str(run_site_command(site.home, "approve").exception)
    assert site.job_state.phase is phase


def test_approve_without_round_requires_shown_job(federation, site):
    assert run_site_command(site.home, "status", "--json").exit_code == 0  # as a monitoring script does
    assert_approve_is_refused(site)

    assert "Round 1: the job awaits approval" in run_site_command(site.home, "status").stdout
    round_service.cancel_round(federation.context, None, None)
    federation.start_round(seed=1)
    federation.run_job(site, until=State.JOB_APPROVAL)
    assert_approve_is_refused(site)

    run_site_command(site.home, "status")
    assert run_site_command(site.home, "approve").stdout == "Approved the job of round 2.\n"
    federation.run_job(site, until=State.RESULT_APPROVAL)
    assert_approve_is_refused(site)
    update = deserialize_weights(site.get_status().job.would_send.encoder.read_bytes())
    output = run_site_command(site.home, "status").stdout
    assert all(f"{name}: {tensor.tolist()}" in output for name, tensor in update.items())
    assert run_site_command(site.home, "approve").stdout == "Approved the result of round 2.\n"


def test_approve_with_round_needs_no_status(site):
    assert run_site_command(site.home, "approve", 1).exit_code == 0
    assert site.job_state.phase is Phase.PREPARING
