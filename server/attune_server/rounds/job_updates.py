"""Creates jobs and persists their state transitions, with their audit entries, log lines and counters."""

import logging
import secrets
from datetime import datetime, timedelta
from typing import TypedDict, Unpack

from prometheus_client import Counter

from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import BudgetState, SharedAcceptance, SharedSummary, UpdateProtection
from attune.schema.results import RefitSummary
from attune.service.prometheus import create_counter
from attune.utils.clock import get_utc_now
from attune_server.context import CoordinatorContext
from attune_server.rounds.state_machine import Event, get_next_state
from attune_server.storage.entities import Round, SiteJob, State, StateTransition

# The delay before the second and before the third attempt.
RETRY_DELAYS = (timedelta(seconds=5), timedelta(seconds=30))
_MAX_TIMELINE_LENGTH = 1000

_ENDED_JOBS = create_counter(
    "attune_coordinator_parts_ended",
    "Site jobs that reached a terminal state.",
    "state",
    [state for state in State if not state.is_open],
)
_FAILURES = create_counter("attune_coordinator_failures", "Failed attempts of site jobs.", "code", ErrorCode)
_TRANSFERRED_BYTES = Counter(
    "attune_coordinator_transferred_bytes", "Bytes of job requests and responses.", ["site", "direction"]
)

log = logging.getLogger(__name__)


class JobChanges(TypedDict, total=False):
    percent: int
    attempt: int
    not_before: datetime
    code: ErrorCode | None
    encoder: str
    head: str
    summary: SharedSummary | None
    refit: RefitSummary
    acceptance: SharedAcceptance
    model: str
    software: str
    protection: UpdateProtection | None
    privacy: BudgetState | None


def create_job(context: CoordinatorContext, round_: Round, site_name: str) -> None:
    timeline = (StateTransition(state=State.WAITING, time=get_utc_now()),)
    context.repository.save(
        SiteJob(
            round=round_.id,
            site=site_name,
            nonce=secrets.token_hex(32),
            state=State.WAITING,
            timeline=timeline,
        )
    )


def add_site_to_open_rounds(context: CoordinatorContext, site_name: str) -> None:
    """Give a newly enrolled site a job in each open round that is not restricted to selected sites."""
    for round_ in context.repository.list_open_rounds():
        if not round_.only and context.repository.find_job(round_.id, site_name) is None:
            create_job(context, round_, site_name)


def reload_job(context: CoordinatorContext, job: SiteJob) -> SiteJob | None:
    """Return the stored job, or None if its site has been erased."""
    stored_job = context.repository.find_job(job.round, job.site)
    return stored_job if stored_job and stored_job.nonce == job.nonce else None


def apply_event(
    context: CoordinatorContext, job: SiteJob, event: Event, **changes: Unpack[JobChanges]
) -> None:
    """Apply `event` and `changes` to the stored job. Nothing changes if it has ended in the meantime.

    Raises:
        InvalidTransitionError: The transition table does not allow `event` in the job's current state.
    """
    with context.repository.transaction():
        before = reload_job(context, job)
        if before is None or (state := get_next_state(before.state, event)) is None:
            return
        after = before
        if state is not before.state:
            timeline = (*before.timeline, StateTransition(state=state, time=get_utc_now()))
            after = before.replace(state=state, percent=0, timeline=timeline[-_MAX_TIMELINE_LENGTH:])
        after = after.replace(**changes)
        if after != before:
            context.repository.save(after)
        if event in (Event.JOB_FAILED, Event.RETRY_SCHEDULED):
            _FAILURES.labels(after.code).inc()
        if not state.is_open:
            _ENDED_JOBS.labels(state).inc()
        if state is not before.state:
            labels = {"round": job.round, "site": job.site}
            context.audit_log.append("part moved", **labels, state=state, code=after.code, model=after.model)
            reason = "" if state.is_open or not after.reason else f". {after.reason}"
            log.info("Round %d, %s: %s%s", job.round, job.site, state, reason, extra=labels)


def fail_attempt(context: CoordinatorContext, job: SiteJob, code: ErrorCode) -> None:
    """Schedule another attempt, which resumes from the last checkpoint, or else fail the job."""
    if not code.is_retryable or job.attempt > len(RETRY_DELAYS):
        apply_event(context, job, Event.JOB_FAILED, code=code)
        return
    log.warning("Round %d, %s: attempt %d failed. %s", job.round, job.site, job.attempt, code.description)
    not_before = get_utc_now() + RETRY_DELAYS[job.attempt - 1]
    apply_event(
        context, job, Event.RETRY_SCHEDULED, code=code, attempt=job.attempt + 1, not_before=not_before
    )


def postpone_job(context: CoordinatorContext, job: SiteJob, code: ErrorCode) -> None:
    """Schedule a retry that does not count as an attempt. Only the round's deadline limits these."""
    not_before = get_utc_now() + RETRY_DELAYS[-1 if job.code is code else 0]
    apply_event(context, job, Event.RETRY_SCHEDULED, code=code, not_before=not_before)


def record_transfer(context: CoordinatorContext, job: SiteJob, *, to_site: int, from_site: int) -> None:
    """Add the sizes of one request and its response, in bytes, to the job's totals."""
    _TRANSFERRED_BYTES.labels(job.site, "to_site").inc(to_site)
    _TRANSFERRED_BYTES.labels(job.site, "from_site").inc(from_site)
    with context.repository.transaction():
        if stored := reload_job(context, job):
            context.repository.save(
                stored.replace(
                    bytes_to_site=stored.bytes_to_site + to_site,
                    bytes_from_site=stored.bytes_from_site + from_site,
                )
            )
