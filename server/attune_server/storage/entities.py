"""The coordinator's persistent records. The field names of `Round` are also keys in the audit log."""

from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime

from attune.cohort.options import DataOptions
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import BudgetState, SharedAcceptance, SharedSummary, UpdateProtection
from attune.federation.protocol.model_names import ModelTask
from attune.federation.protocol.site_messages import ErasureReceipt, Evaluation, EvaluationRequest, SiteReport
from attune.federation.protocol.version import PROTOCOL_VERSION
from attune.federation.security.keys import PublicKeys
from attune.metrics.paired_result import PairedResult
from attune.schema.record import Record
from attune.schema.results import RefitSummary
from attune.schema.settings import AdaptSettings
from attune.utils.clock import get_utc_now


class Site(Record):
    name: str
    enrollment_status: Literal["invited", "enrolled", "revoked", "erased"]
    # SHA-256 of the invite's token, so that a copy of the database cannot be used to enroll.
    token_digest: str
    invite_expires: AwareDatetime
    signing_key: str | None = None
    node_key: str | None = None
    last_seen: AwareDatetime | None = None
    software: str | None = None
    # The version that the site last used.
    protocol_version: int | None = None
    # Positive if the site's clock was ahead at its last call.
    clock_skew_seconds: float = 0
    # The sequence number of the latest request to the site.
    last_sequence: int = 0
    # The highest round number that the site has reported. None from a restore until its next response.
    latest_round: int | None = 0
    # The first report with the current content.
    report: SiteReport | None = None

    @property
    def public_keys(self) -> PublicKeys | None:
        if self.signing_key is None or self.node_key is None:
            return None
        return PublicKeys(signing=self.signing_key, node=self.node_key)

    @property
    def is_enrolled(self) -> bool:
        return self.enrollment_status == "enrolled"

    @property
    def is_erased(self) -> bool:
        return self.enrollment_status == "erased"

    @property
    def needs_upgrade(self) -> bool:
        return self.is_enrolled and (self.protocol_version or PROTOCOL_VERSION) < PROTOCOL_VERSION


class Erasure(Record):
    """The tombstone of an erased site."""

    site: str
    time: AwareDatetime
    receipt: ErasureReceipt
    # The audit entries that remain to be redacted.
    audit_entry_numbers: tuple[int, ...]
    # False while the site's data may still be in a file.
    is_complete: bool = False


class Round(Record):
    id: int
    # The id of the base model.
    base: str
    base_bytes: int
    encoder_bytes: int
    settings: AdaptSettings
    source: Path
    options: DataOptions
    started: AwareDatetime
    deadline: AwareDatetime
    software: str
    # The selected sites. Empty means all, including those that enroll while the round is open.
    only: tuple[str, ...] = ()
    # The source's usable scans when the round started. None for a round of release 0.1.0.
    source_scan_count: int | None = None
    # The name in the jobs. None for a round of release 0.1.0: see `model_name`.
    name: str | None = None
    # None if the base model was missing when the round was migrated.
    task: ModelTask | None = None
    # The distribution that provides the model's preset. None for a built-in one.
    package: str | None = None

    @property
    def model_name(self) -> str | None:
        """The name that the round's models have at the sites."""
        return self.name or (self.task.default_name if self.task else None)

    def describe_outcome(self, job: "SiteJob") -> str | None:
        """Return `job.reason`, with the package to install if the site lacks it."""
        if self.package and job.code is ErrorCode.PRESET_NOT_INSTALLED:
            return f"{job.reason} Its operator must install `{self.package}`."
        return job.reason


class State(StrEnum):
    """The state of a `SiteJob`. `rounds.state_machine` declares the transitions."""

    WAITING = "waiting"
    SHIPPING = "shipping"
    JOB_APPROVAL = "job_approval"
    PREPARING = "preparing"
    ADAPTING = "adapting"
    RESULT_APPROVAL = "result_approval"
    REFITTING = "refitting"
    DELIVERING = "delivering"
    CHECKING = "checking"
    # Terminal states.
    DELIVERED = "delivered"
    REJECTED = "rejected"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def is_open(self) -> bool:
        return self not in (State.DELIVERED, State.REJECTED, State.FAILED, State.CANCELLED, State.EXPIRED)


class StateTransition(Record):
    state: State
    time: AwareDatetime


class SiteJob(Record):
    """One site's progress through one round."""

    round: int
    site: str
    nonce: str
    state: State
    timeline: tuple[StateTransition, ...]
    percent: int = 0
    attempt: int = 1
    not_before: AwareDatetime | None = None
    # Why the job or its last attempt failed, or why it is waiting.
    code: ErrorCode | None = None
    bytes_to_site: int = 0
    bytes_from_site: int = 0
    # SHA-256 of the files of the site's update and of the refitted head.
    encoder: str | None = None
    head: str | None = None
    summary: SharedSummary | None = None
    refit: RefitSummary | None = None
    acceptance: SharedAcceptance | None = None
    # The id of the model that the site assembled, and the site's version of Attune.
    model: str | None = None
    software: str | None = None
    evaluation: Evaluation | None = None
    # The job was open in a restored state, so its site may be further ahead than this record.
    is_restored: bool = False
    protection: UpdateProtection | None = None
    # The site's budget in its last response.
    privacy: BudgetState | None = None
    # The request that the site has not answered, or why it refused the last one.
    evaluation_request: EvaluationRequest | None = None
    evaluation_code: ErrorCode | None = None
    # The ids of the exported copies of the model.
    copies: tuple[str, ...] = ()
    # Whether the retention limit has removed the update and the head.
    is_pruned: bool = False

    def iterate_spans(self) -> Iterator[tuple[State, datetime, datetime]]:
        """Yield (state, start, end) for each open state in the timeline. The current state ends now."""
        end_times = [*(transition.time for transition in self.timeline[1:]), get_utc_now()]
        for transition, end_time in zip(self.timeline, end_times, strict=True):
            if transition.state.is_open:
                yield transition.state, transition.time, end_time

    @property
    def is_due(self) -> bool:
        return self.not_before is None or self.not_before <= get_utc_now()

    @property
    def open_evaluation_request(self) -> EvaluationRequest | None:
        request = self.evaluation_request
        return request if request and request.deadline > get_utc_now() else None

    @property
    def evaluation_result(self) -> PairedResult | None:
        return self.evaluation.result if self.evaluation else None

    @property
    def evaluation_reason(self) -> str | None:
        """Why the last evaluation request has no result."""
        if self.open_evaluation_request:
            return "The site has not responded yet."
        if self.evaluation_request:
            return "The site did not respond before the deadline."
        return self.evaluation_code.description if self.evaluation_code else None

    @property
    def reason(self) -> str | None:
        if self.state is State.REJECTED and self.acceptance:
            return self.acceptance.reasons
        if self.state is State.EXPIRED:
            return "The round's deadline passed."
        return self.code.description if self.code else None
