"""The records in `ledger.json`."""

from datetime import datetime, timedelta
from typing import Literal, TypedDict

from pydantic import AwareDatetime, ConfigDict, Field

from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import Job, Phase, UpdateProtection
from attune.schema.record import Record
from attune.schema.results import Acceptance, AdaptSummary, RefitSummary
from attune.utils.clock import get_utc_now
from attune_site.model_index import ScanOptions


class CohortSnapshot(Record):
    """Identifies the snapshot in the job's directory."""

    checksum: str
    scan_options: ScanOptions


class JobState(Record):
    """The progress of one job. Field names are JSON keys in `ledger.json`."""

    job: Job
    phase: Phase
    attempt: int = 1
    # When the coordinator started the round, by its clock.
    round_started: AwareDatetime | None = None
    snapshot: CohortSnapshot | None = None
    # The table columns that the job reads.
    columns: tuple[str, ...] = ()
    # Whether the operator has approved the job, and its result.
    approved: bool = False
    released: bool = False
    code: ErrorCode | None = None
    # The cause of a failure or rejection. It can contain paths and participant ids, and is never sent.
    detail: str | None = None
    # None for an update that version 0.1.0 computed, which is never sent.
    protection: UpdateProtection | None = None
    # SHA-256 of each weights file. `encoder` is the update, exactly as it is sent.
    encoder: str | None = None
    auxiliary: str | None = None
    head: str | None = None
    summary: AdaptSummary | None = None
    refit: RefitSummary | None = None
    acceptance: Acceptance | None = None
    # The id of the assembled model.
    model: str | None = None


class JobStateChanges(TypedDict, total=False):
    """The fields of `JobState` that an event may set."""

    attempt: int
    columns: tuple[str, ...]
    approved: bool
    released: bool
    code: ErrorCode | None
    detail: str | None
    snapshot: CohortSnapshot
    encoder: str | None
    protection: UpdateProtection
    auxiliary: str
    head: str
    summary: AdaptSummary
    refit: RefitSummary | None
    acceptance: Acceptance
    model: str


class PersistedJobState(Record):
    """The content of `ledger.json`. The aliases are its JSON keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    version: Literal[1] = 1
    # The highest accepted `JobRequest.sequence`.
    last_sequence: int = 0
    # Written by 0.1.0, which detected replays by time. Dropped on the next save.
    last_order: AwareDatetime | None = Field(None, exclude=True)
    # When each job of the past 24 hours was accepted.
    acceptance_times: tuple[AwareDatetime, ...] = Field((), alias="accepted")
    job_state: JobState | None = Field(None, alias="work")
    # The highest round number of the jobs before the current one.
    highest_earlier_round: int = 0
    # The latest earlier jobs that produced a model. A coordinator that was restored may request them again.
    completed_jobs: tuple[JobState, ...] = ()

    @property
    def latest_round(self) -> int:
        return max(self.highest_earlier_round, self.job_state.job.round if self.job_state else 0)

    def find_completed_job(self, job: Job) -> JobState | None:
        return next((state for state in self.completed_jobs if state.job.nonce == job.nonce), None)

    def is_superseded(self, job: Job, round_started: datetime | None) -> bool:
        """Return whether `job` is older than the current job, so that running it could restore an older model.

        A restored coordinator can reuse a round number, and a clock can step back, so both must say so.
        """
        current = self.job_state
        if current is None or job.nonce == current.job.nonce or job.round > self.latest_round:
            return False
        return not (round_started and current.round_started and round_started > current.round_started)

    @property
    def recent_acceptance_times(self) -> tuple[datetime, ...]:
        return tuple(time for time in self.acceptance_times if time > get_utc_now() - timedelta(days=1))
