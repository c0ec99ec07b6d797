"""The messages of a round.

The coordinator repeatedly sends a `JobRequest` with the desired state of a site's job, and the site replies
with a `JobStatusResponse`. Both are idempotent, so the next exchange recovers from a lost message.
"""

from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from attune.federation.protocol.enrollment import SiteName, SoftwareVersion
from attune.federation.protocol.envelope import Message
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.model_names import ModelName
from attune.federation.protocol.sequence import AcceptedSequenceNumber, SequenceNumber
from attune.federation.security.keys import Hex32
from attune.schema.record import Record
from attune.schema.results import RefitSummary
from attune.schema.settings import AdaptSettings

ModelId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Count = Annotated[int, Field(ge=0, le=10**9)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Job(Record):
    round: int
    # Identifies this site's job in the round.
    nonce: Hex32
    base: ModelId
    base_bytes: int
    settings: AdaptSettings
    deadline: AwareDatetime
    # None in a round that release 0.1.0 began. The site then uses `ModelTask.default_name`.
    name: ModelName | None = None


class Delivery(Record):
    # Digest of the update that the head was fitted to.
    encoder: Hex32
    refit: RefitSummary


class JobRequest(Message):
    """The desired state of a site's job. The attachment is the head if `delivery` is set, else the base model."""

    MESSAGE_TYPE = "Order"

    federation: Hex32
    site: SiteName
    nonce: Hex32
    sequence: SequenceNumber
    # For the audit log only: no decision depends on it.
    sent_at: AwareDatetime = Field(alias="sent")
    software: SoftwareVersion
    # None cancels the site's current job.
    job: Job | None
    # Distinguishes two rounds that have the same number because the coordinator was restored between them.
    round_started: AwareDatetime | None = None
    attempt: int = 1
    delivery: Delivery | None = None
    # A busy site delays its response until its phase changes, or at most this long.
    long_poll_timeout_seconds: float = Field(0, ge=0, le=20, alias="hold")


class Phase(StrEnum):
    IDLE = "idle"
    NEEDS_MODEL = "needs_model"
    JOB_APPROVAL = "job_approval"
    PREPARING = "preparing"
    ADAPTING = "adapting"
    RESULT_APPROVAL = "result_approval"
    ADAPTED = "adapted"
    CHECKING = "checking"
    DELIVERED = "delivered"
    REJECTED = "rejected"
    FAILED = "failed"


class BudgetState(Record):
    """A site's differential privacy budget. `epsilon_spent` includes every release that was charged."""

    epsilon_spent: float = Field(ge=0)
    epsilon_budget: float = Field(ge=0)
    delta: float = Field(gt=0, lt=1)

    @property
    def description(self) -> str:
        return f"{self.epsilon_spent:.2f} of {self.epsilon_budget:g}"


class UpdateProtection(Record):
    """How a site protected an update.

    Attributes:
        kind: `noise` for clipped sums with Gaussian noise, `empty` for the data-independent update of a site
            without budget, and `unbounded` for trained weights without a privacy bound.
        noise_multiplier: The noise's standard deviation divided by the clipping norm. Set only for `noise`.
    """

    kind: Literal["noise", "empty", "unbounded"]
    noise_multiplier: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _check_noise_multiplier(self) -> Self:
        if (self.kind == "noise") != (self.noise_multiplier is not None):
            raise ValueError("noise_multiplier must be set if and only if kind is 'noise'")
        return self

    @property
    def is_bounded(self) -> bool:
        return self.kind != "unbounded"

    @property
    def description(self) -> str:
        if self.kind == "noise":
            return f"private (noise multiplier {self.noise_multiplier:.3g})"
        return "empty (budget used up)" if self.kind == "empty" else "no privacy bound"


class SharedTaskError(Record):
    task: str = Field(max_length=200)
    participants: Count
    before: float
    after: float


class SharedSummary(Record):
    """Sent only for an unbounded update.

    Counts are rounded down to a multiple of five. A task with too few participants is omitted.
    """

    participants: Count
    scans: Count
    epochs: Count
    losses: tuple[float, ...] = Field(max_length=10_000)
    auxiliary: tuple[SharedTaskError, ...] = Field(max_length=16)


class SharedCheck(Record):
    name: str = Field(pattern=r"^[a-z_]{1,40}$")
    # None if the check was not made.
    passed: bool | None = None
    # None for a bounded update, if computed from too few participants, or if it would reveal the prevalence.
    value: float | None = None
    limit: float | None = None


class SharedAcceptance(Record):
    """For a bounded update, `checks` has only the names of the checks that failed."""

    accepted: bool
    checks: tuple[SharedCheck, ...] = Field(max_length=16)

    @property
    def reasons(self) -> str:
        return "; ".join(
            f"The {check.name.replace('_', ' ')} check failed"
            + ("" if None in (check.value, check.limit) else f" ({check.value:.3g}, limit {check.limit:.3g})")
            for check in self.checks
            if check.passed is False
        )


class JobStatusResponse(Message):
    """The current state of a site's job. The attachment, if any, is the update."""

    MESSAGE_TYPE = "Report"

    federation: Hex32
    site: SiteName
    # The request's `message_digest`, which covers its nonce.
    request_digest: Hex32 = Field(alias="answers")
    # The highest `JobRequest.sequence` that the site has accepted.
    last_sequence: AcceptedSequenceNumber = 0
    # The highest round number that the site has seen. A restored coordinator continues above it.
    latest_round: Count = 0
    software: SoftwareVersion
    round: Count | None = None
    job_nonce: Hex32 | None = Field(None, alias="job")
    phase: Phase
    percent: int = Field(0, ge=0, le=100)
    code: ErrorCode | None = None
    privacy: BudgetState | None = None
    # Required with the update, and repeated with the outcome.
    protection: UpdateProtection | None = None
    summary: SharedSummary | None = None
    acceptance: SharedAcceptance | None = None
    model: ModelId | None = None
