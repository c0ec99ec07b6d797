"""The persistent state of a site's job. Each transition is audited and saved before its work starts."""

import logging
import threading
from collections.abc import Callable
from datetime import datetime
from typing import Unpack

from attune.errors import AttuneError
from attune.federation.protocol.error_codes import ErrorCode, get_error_code
from attune.federation.protocol.messages import Job, Phase
from attune.schema.json_store import load_record, save_record
from attune.service.prometheus import create_counter
from attune.utils.clock import get_utc_now
from attune_site.jobs.state_machine import OPEN_PHASES, JobEvent, get_next_phase
from attune_site.state_directory import SiteDirectory
from attune_site.storage.job_state import JobState, JobStateChanges, PersistedJobState

_MAX_DETAIL_LENGTH = 2000
_MAX_COMPLETED_JOBS = 20
_FAILURES = create_counter("attune_site_failures", "Jobs that were refused or failed.", "code", ErrorCode)

log = logging.getLogger(__name__)


def format_detail(error: Exception) -> str:
    """Return the message of `error`, truncated and without surrogates, which JSON encoding rejects."""
    return str(error)[:_MAX_DETAIL_LENGTH].encode(errors="backslashreplace").decode() or repr(error)


class StaleJobStateError(Exception):
    """Another thread changed the job after the caller read it, for example by cancelling it."""


class JobStateStore:
    """Thread-safe access to the job state, which is immutable and replaced on each change.

    Attributes:
        percent: The progress of the current phase. Not persisted.
        pause_cause: The error that keeps the current phase from running until it is fixed. Not persisted.
    """

    def __init__(self, home: SiteDirectory) -> None:
        self._path = home.job_state_file
        self._audit_log = home.open_audit_log()
        self._state = (
            load_record(PersistedJobState, self._path) if self._path.exists() else PersistedJobState()
        )
        self._condition = threading.Condition()
        self.percent = 0
        self.pause_cause: AttuneError | None = None

    @property
    def state(self) -> PersistedJobState:
        return self._state

    @property
    def job_state(self) -> JobState | None:
        return self._state.job_state

    def wait_until(self, predicate: Callable[[JobState], bool], timeout_seconds: float) -> JobState | None:
        """Wait until there is a job that satisfies `predicate`. Returns the job state, also after a timeout."""
        with self._condition:
            self._condition.wait_for(lambda: self.job_state and predicate(self.job_state), timeout_seconds)
            return self.job_state

    def accept_sequence(self, sequence: int) -> bool:
        """Save `sequence` and return True if it is higher than every one before."""
        with self._condition:
            if sequence <= self._state.last_sequence:
                return False
            self._save(self._state.replace(last_sequence=sequence))
            return True

    def add_job(
        self, job: Job, attempt: int, round_started: datetime | None, refusal: Exception | None = None
    ) -> JobState:
        """Make `job` the current job. With `refusal` it has failed, and does not count toward the rate limit."""
        job_state = JobState(job=job, phase=Phase.NEEDS_MODEL, attempt=attempt, round_started=round_started)
        if refusal:
            phase = get_next_phase(job_state.phase, JobEvent.FAILED)
            job_state = job_state.replace(phase=phase, code=get_error_code(refusal), detail=str(refusal))
        with self._condition:
            times = self._state.recent_acceptance_times + (() if refusal else (get_utc_now(),))
            self._audit_log.append("job received", job=job, phase=job_state.phase, code=job_state.code)
            completed_jobs = self._state.completed_jobs
            if (previous := self.job_state) and previous.model:
                completed_jobs = (*completed_jobs, previous.replace(refit=None))[-_MAX_COMPLETED_JOBS:]
            state = self._state.replace(
                acceptance_times=times,
                highest_earlier_round=self._state.latest_round,
                completed_jobs=completed_jobs,
            )
            return self._commit(job_state, state)

    def apply_event(
        self,
        expected: JobState,
        event: JobEvent,
        *,
        before_commit: Callable[[], object] = lambda: None,
        **changes: Unpack[JobStateChanges],
    ) -> JobState:
        """Apply `event` to the current job, provided that its state is still `expected`.

        Args:
            expected: The state on which the caller based its decision.
            event: The event.
            before_commit: A side effect that must happen only if the transition does. It runs under the lock,
                and again after a crash, so it must be idempotent.
            **changes: The fields to set.

        Returns:
            The new state.

        Raises:
            StaleJobStateError: The current state is not `expected`.
            InvalidTransitionError: `event` is not allowed in the job's phase.
        """
        with self._condition:
            self.check_current(expected)
            new = expected.replace(phase=get_next_phase(expected.phase, event), **changes)
            before_commit()
            round_number = new.job.round
            self._audit_log.append(
                "job moved", round=round_number, phase=new.phase, code=new.code, model=new.model
            )
            log.info("Round %d: %s", round_number, new.phase, extra={"round": round_number})
            return self._commit(new, self._state)

    def check_current(self, expected: JobState) -> None:
        """Raise `StaleJobStateError` unless `expected` is the current state."""
        if self.job_state != expected:
            raise StaleJobStateError

    def cancel_job(self, job: Job, detail: str | None = None) -> None:
        """Cancel `job` if it is the current job and still open."""
        self._end_job(job, JobEvent.CANCELLED, detail=detail)

    def fail_job(self, job: Job, error: Exception) -> None:
        """Fail `job` if it is the current job and still open. Only the code of `error` is ever sent."""
        log.error(
            "Round %d failed: %s",
            job.round,
            error,
            exc_info=None if isinstance(error, AttuneError) else error,
        )
        self._end_job(job, JobEvent.FAILED, code=get_error_code(error), detail=format_detail(error))

    def remove_detail(self) -> None:
        """Remove the cause of a failure, which can name a participant."""
        with self._condition:
            if (current := self.job_state) and current.phase is Phase.FAILED and current.detail:
                self._save(self._state.replace(job_state=current.replace(detail=None)))

    def _end_job(self, job: Job, event: JobEvent, **changes: Unpack[JobStateChanges]) -> None:
        with self._condition:
            if (current := self.job_state) and current.job == job and current.phase in OPEN_PHASES:
                self.apply_event(current, event, **changes)

    def _commit(self, job_state: JobState, state: PersistedJobState) -> JobState:
        self._save(state.replace(job_state=job_state))
        self.percent, self.pause_cause = 0, None
        if job_state.phase is Phase.FAILED:
            _FAILURES.labels(job_state.code).inc()
        return job_state

    def _save(self, state: PersistedJobState) -> None:
        save_record(state, self._path)
        self._state = state
        self._condition.notify_all()
