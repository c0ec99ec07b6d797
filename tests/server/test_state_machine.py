import pytest

from attune_server.rounds.state_machine import Event, InvalidTransitionError, get_next_state
from attune_server.storage.entities import State

# One row per event and one column per state. "!" is an invalid transition, and "." a stale event.
EXPECTED_TABLE = """
                        wait ship joba prep adap resa refi deli chec DELI REJE FAIL CANC EXPI
model_requested         ship ship ship ship ship ship !    !    !    .    .    .    .    .
job_approval_pending    joba joba joba joba joba joba !    !    !    .    .    .    .    .
preparation_reported    prep prep prep prep prep prep !    !    !    .    .    .    .    .
adaptation_reported     adap adap adap adap adap adap !    !    !    .    .    .    .    .
result_approval_pending resa resa resa resa resa resa !    !    !    .    .    .    .    .
update_received        refi refi refi refi refi refi !    !    !    .    .    .    .    .
refit_progressed        !    !    !    !    !    !    refi !    !    .    .    .    .    .
refit_completed         !    !    !    !    !    !    deli !    !    .    .    .    .    .
head_requested          !    !    !    !    !    !    !    deli deli .    .    .    .    .
check_reported          !    !    !    !    !    !    !    chec chec .    .    .    .    .
model_accepted          !    !    !    !    !    !    !    DELI DELI .    .    .    DELI DELI
model_rejected          !    !    !    !    !    !    !    REJE REJE .    .    .    .    .
acceptance_recovered    DELI DELI DELI DELI DELI DELI !    !    !    .    .    .    DELI DELI
rejection_recovered     REJE REJE REJE REJE REJE REJE !    !    !    .    .    .    .    .
retry_scheduled         wait wait wait wait wait wait refi deli deli .    .    .    .    .
message_refused         wait ship joba prep adap resa refi deli chec .    .    .    .    .
job_failed              FAIL FAIL FAIL FAIL FAIL FAIL FAIL FAIL FAIL .    .    .    .    .
job_cancelled           CANC CANC CANC CANC CANC CANC CANC CANC CANC .    .    .    .    .
deadline_passed         EXPI EXPI EXPI EXPI EXPI EXPI EXPI EXPI EXPI .    .    .    .    .
"""
STATES = {
    "wait": State.WAITING,
    "ship": State.SHIPPING,
    "joba": State.JOB_APPROVAL,
    "prep": State.PREPARING,
    "adap": State.ADAPTING,
    "resa": State.RESULT_APPROVAL,
    "refi": State.REFITTING,
    "deli": State.DELIVERING,
    "chec": State.CHECKING,
    "DELI": State.DELIVERED,
    "REJE": State.REJECTED,
    "FAIL": State.FAILED,
    "CANC": State.CANCELLED,
    "EXPI": State.EXPIRED,
}
HEADER, *ROWS = map(str.split, EXPECTED_TABLE.strip().splitlines())
EXPECTED = {
    (STATES[column], Event(event)): cell
    for event, *cells in ROWS
    for column, cell in zip(HEADER, cells, strict=True)
}


@pytest.mark.parametrize("event", Event)
@pytest.mark.parametrize("state", State)
def test_next_state_matches_expected_table(state, event):
    expected = EXPECTED[state, event]
    if expected == "!":
        with pytest.raises(InvalidTransitionError, match=f"{event} .* {state}"):
            get_next_state(state, event)
    else:
        assert get_next_state(state, event) is (None if expected == "." else STATES[expected])
