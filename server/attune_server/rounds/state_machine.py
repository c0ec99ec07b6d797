"""The transition table of a site's job at the coordinator."""

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto

from attune.errors import StateError
from attune_server.storage.entities import State


class Event(StrEnum):
    # Reported by the site.
    MODEL_REQUESTED = auto()
    JOB_APPROVAL_PENDING = auto()
    PREPARATION_REPORTED = auto()
    ADAPTATION_REPORTED = auto()
    RESULT_APPROVAL_PENDING = auto()
    UPDATE_RECEIVED = auto()
    HEAD_REQUESTED = auto()
    CHECK_REPORTED = auto()
    MODEL_ACCEPTED = auto()
    MODEL_REJECTED = auto()
    # The site finished the job after the backup from which the coordinator was restored.
    ACCEPTANCE_RECOVERED = auto()
    REJECTION_RECOVERED = auto()
    # Raised by the coordinator.
    REFIT_PROGRESSED = auto()
    REFIT_COMPLETED = auto()
    RETRY_SCHEDULED = auto()
    JOB_FAILED = auto()
    JOB_CANCELLED = auto()
    DEADLINE_PASSED = auto()
    # Either side refused a replayed, unauthenticated or unreadable message. The job stays in its state.
    MESSAGE_REFUSED = auto()


class InvalidTransitionError(StateError):
    """The event cannot occur in the job's open state."""


# The site's reports can skip or repeat any of these states, because messages are lost and sites restart.
_BEFORE_REFIT = (
    State.WAITING,
    State.SHIPPING,
    State.JOB_APPROVAL,
    State.PREPARING,
    State.ADAPTING,
    State.RESULT_APPROVAL,
)
_AFTER_REFIT = (State.DELIVERING, State.CHECKING)
_OPEN = (*_BEFORE_REFIT, State.REFITTING, *_AFTER_REFIT)

# (source states, event, target state). A target of None keeps the state.
_RULES: Iterable[tuple[Iterable[State], Event, State | None]] = (
    (_BEFORE_REFIT, Event.MODEL_REQUESTED, State.SHIPPING),
    (_BEFORE_REFIT, Event.JOB_APPROVAL_PENDING, State.JOB_APPROVAL),
    (_BEFORE_REFIT, Event.PREPARATION_REPORTED, State.PREPARING),
    (_BEFORE_REFIT, Event.ADAPTATION_REPORTED, State.ADAPTING),
    (_BEFORE_REFIT, Event.RESULT_APPROVAL_PENDING, State.RESULT_APPROVAL),
    (_BEFORE_REFIT, Event.UPDATE_RECEIVED, State.REFITTING),
    (_BEFORE_REFIT, Event.ACCEPTANCE_RECOVERED, State.DELIVERED),
    (_BEFORE_REFIT, Event.REJECTION_RECOVERED, State.REJECTED),
    (_BEFORE_REFIT, Event.RETRY_SCHEDULED, State.WAITING),
    ([State.REFITTING], Event.REFIT_PROGRESSED, None),
    ([State.REFITTING], Event.REFIT_COMPLETED, State.DELIVERING),
    ([State.REFITTING], Event.RETRY_SCHEDULED, None),
    (_AFTER_REFIT, Event.HEAD_REQUESTED, State.DELIVERING),
    (_AFTER_REFIT, Event.CHECK_REPORTED, State.CHECKING),
    (_AFTER_REFIT, Event.MODEL_ACCEPTED, State.DELIVERED),
    (_AFTER_REFIT, Event.MODEL_REJECTED, State.REJECTED),
    (_AFTER_REFIT, Event.RETRY_SCHEDULED, State.DELIVERING),
    (_OPEN, Event.JOB_FAILED, State.FAILED),
    (_OPEN, Event.JOB_CANCELLED, State.CANCELLED),
    (_OPEN, Event.DEADLINE_PASSED, State.EXPIRED),
    (_OPEN, Event.MESSAGE_REFUSED, None),
    # The site activated its model before it learned that the job had ended.
    ([State.CANCELLED, State.EXPIRED], Event.MODEL_ACCEPTED, State.DELIVERED),
    ([State.CANCELLED, State.EXPIRED], Event.ACCEPTANCE_RECOVERED, State.DELIVERED),
)
TRANSITIONS: Mapping[tuple[State, Event], State] = {
    (source, event): target or source for sources, event, target in _RULES for source in sources
}


def get_next_state(state: State, event: Event) -> State | None:
    """Return the state after `event`, or None if the job has ended and the event is stale.

    Raises:
        InvalidTransitionError: `state` is open and the table has no entry for the pair.
    """
    if state.is_open and (state, event) not in TRANSITIONS:
        raise InvalidTransitionError(f"Event {event} is not allowed in job state {state}.")
    return TRANSITIONS.get((state, event))
