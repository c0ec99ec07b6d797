import itertools

import pytest

from attune.federation.protocol.messages import Phase
from attune_site.jobs.state_machine import InvalidTransitionError, JobEvent, get_next_phase
from attune_site.jobs.state_store import JobStateStore, StaleJobStateError

ENDING_EVENTS = {"FAILED": "failed", "CANCELLED": "idle"}
# For each phase, every allowed event and its result.
EXPECTED_TRANSITIONS = {
    "idle": {},
    "needs_model": {"BASE_MODEL_RECEIVED": "preparing", "APPROVAL_REQUIRED": "job_approval", **ENDING_EVENTS},
    "job_approval": {"APPROVED": "preparing", "DECLINED": "failed", **ENDING_EVENTS},
    "preparing": {"COHORT_PREPARED": "adapting", **ENDING_EVENTS},
    "adapting": {"COHORT_PREPARED": "adapting", "ENCODER_ADAPTED": "adapted", **ENDING_EVENTS},
    "result_approval": {
        "APPROVED": "adapted",
        "UPDATE_DISCARDED": "needs_model",
        "DECLINED": "failed",
        **ENDING_EVENTS,
    },
    "adapted": {
        "APPROVAL_REQUIRED": "result_approval",
        "HEAD_RECEIVED": "checking",
        "UPDATE_DISCARDED": "needs_model",
        **ENDING_EVENTS,
    },
    "checking": {"MODEL_ACCEPTED": "delivered", "MODEL_REJECTED": "rejected", **ENDING_EVENTS},
    "delivered": {},
    "rejected": {},
    "failed": {"ADAPTATION_RETRIED": "needs_model", "DELIVERY_RETRIED": "adapted"},
}


@pytest.mark.parametrize(("phase", "event"), list(itertools.product(Phase, JobEvent)))
def test_get_next_phase_matches_specification(phase, event):
    if expected := EXPECTED_TRANSITIONS[phase].get(event.name):
        assert get_next_phase(phase, event) == expected
    else:
        with pytest.raises(InvalidTransitionError, match=f"{event.name} .* {phase}"):
            get_next_phase(phase, event)


@pytest.fixture
def site(federation):
    site = federation.add_site()
    federation.start_round()
    federation.run_exchange(site)
    return site


def test_store_rejects_event_on_stale_state_without_side_effect(site):
    stale_state, side_effects = site.job_state, []
    site.store.cancel_job(stale_state.job)
    with pytest.raises(StaleJobStateError):
        site.store.apply_event(stale_state, JobEvent.FAILED, before_commit=lambda: side_effects.append(1))
    assert (JobStateStore(site.home).job_state.phase, side_effects) == (Phase.IDLE, [])


def test_store_rejects_misspelled_field(site):
    with pytest.raises(TypeError, match="aproved"):
        site.store.apply_event(site.job_state, JobEvent.BASE_MODEL_RECEIVED, aproved=True)
    assert site.job_state.phase is Phase.NEEDS_MODEL
