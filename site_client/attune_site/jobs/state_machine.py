"""The phases of a job at a site, and the events that change them. Nothing here has side effects."""

from collections.abc import Mapping
from enum import Enum, auto

from attune.errors import StateError
from attune.federation.protocol.messages import Phase

COMPUTING_PHASES = frozenset({Phase.PREPARING, Phase.ADAPTING, Phase.CHECKING})
APPROVAL_PHASES = frozenset({Phase.JOB_APPROVAL, Phase.RESULT_APPROVAL})
# A job that was cancelled or has expired is `IDLE`.
TERMINAL_PHASES = frozenset({Phase.IDLE, Phase.DELIVERED, Phase.REJECTED, Phase.FAILED})
OPEN_PHASES = frozenset(Phase) - TERMINAL_PHASES


class JobEvent(Enum):
    BASE_MODEL_RECEIVED = auto()
    APPROVAL_REQUIRED = auto()
    APPROVED = auto()
    DECLINED = auto()
    COHORT_PREPARED = auto()
    ENCODER_ADAPTED = auto()
    UPDATE_DISCARDED = auto()
    HEAD_RECEIVED = auto()
    MODEL_ACCEPTED = auto()
    MODEL_REJECTED = auto()
    FAILED = auto()
    CANCELLED = auto()
    ADAPTATION_RETRIED = auto()
    DELIVERY_RETRIED = auto()


TRANSITIONS: Mapping[tuple[Phase, JobEvent], Phase] = {
    (Phase.NEEDS_MODEL, JobEvent.BASE_MODEL_RECEIVED): Phase.PREPARING,
    (Phase.NEEDS_MODEL, JobEvent.APPROVAL_REQUIRED): Phase.JOB_APPROVAL,
    (Phase.JOB_APPROVAL, JobEvent.APPROVED): Phase.PREPARING,
    (Phase.JOB_APPROVAL, JobEvent.DECLINED): Phase.FAILED,
    (Phase.PREPARING, JobEvent.COHORT_PREPARED): Phase.ADAPTING,
    # After a restart during adaptation.
    (Phase.ADAPTING, JobEvent.COHORT_PREPARED): Phase.ADAPTING,
    (Phase.ADAPTING, JobEvent.ENCODER_ADAPTED): Phase.ADAPTED,
    (Phase.ADAPTED, JobEvent.APPROVAL_REQUIRED): Phase.RESULT_APPROVAL,
    (Phase.RESULT_APPROVAL, JobEvent.APPROVED): Phase.ADAPTED,
    (Phase.RESULT_APPROVAL, JobEvent.DECLINED): Phase.FAILED,
    # The update of version 0.1.0 has no privacy bound.
    (Phase.ADAPTED, JobEvent.UPDATE_DISCARDED): Phase.NEEDS_MODEL,
    (Phase.RESULT_APPROVAL, JobEvent.UPDATE_DISCARDED): Phase.NEEDS_MODEL,
    (Phase.ADAPTED, JobEvent.HEAD_RECEIVED): Phase.CHECKING,
    (Phase.CHECKING, JobEvent.MODEL_ACCEPTED): Phase.DELIVERED,
    (Phase.CHECKING, JobEvent.MODEL_REJECTED): Phase.REJECTED,
    (Phase.FAILED, JobEvent.ADAPTATION_RETRIED): Phase.NEEDS_MODEL,
    (Phase.FAILED, JobEvent.DELIVERY_RETRIED): Phase.ADAPTED,
    **{(phase, JobEvent.FAILED): Phase.FAILED for phase in OPEN_PHASES},
    **{(phase, JobEvent.CANCELLED): Phase.IDLE for phase in OPEN_PHASES},
}


class InvalidTransitionError(StateError):
    """The event is not allowed in the job's phase."""


def get_next_phase(phase: Phase, event: JobEvent) -> Phase:
    """Return the phase that follows `phase` on `event`.

    Raises:
        InvalidTransitionError: `TRANSITIONS` has no such entry.
    """
    if (phase, event) not in TRANSITIONS:
        raise InvalidTransitionError(f"Event {event.name} is not allowed in phase {phase}.")
    return TRANSITIONS[phase, event]
