"""The site daemon's control methods. Field names and aliases are the keys of `--json`."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import BudgetState, Job, Phase, SharedSummary, UpdateProtection
from attune.federation.protocol.site_messages import RoundRequest
from attune.schema.record import Record
from attune.schema.results import Acceptance, AdaptSummary, DriftResult
from attune.service.control_rpc import EmptyRequest, RpcMethod
from attune_site.model_index import ModelResponse


class PendingResult(Record):
    """What the site sends if the operator approves the result."""

    # The file whose bytes are sent.
    encoder: Path
    protection: UpdateProtection
    # The content of that file by tensor name, if the update is bounded.
    values: dict[str, Any] | None
    # None if the update is bounded.
    summary: SharedSummary | None


class JobStatus(Job):
    """The latest job and its progress. See `JobState` for the fields."""

    phase: Phase
    percent: int
    attempt: int
    columns: tuple[str, ...]
    approved: bool
    released: bool
    code: ErrorCode | None
    detail: str | None
    protection: UpdateProtection | None
    encoder: str | None
    summary: AdaptSummary | None
    acceptance: Acceptance | None
    model: str | None
    would_send: PendingResult | None
    # Identifies exactly what awaits approval, if anything does.
    approval_id: str | None
    # Why the job is waiting for the operator to fix something, if it is.
    pause_reason: str | None


class SiteStatusResponse(Record):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    pid: int
    software: str
    site: str
    coordinator: str
    connected: bool
    connection_error: str | None = Field(alias="trouble")
    config_error: str | None
    # None while the config file is invalid.
    privacy: BudgetState | None
    # The id and the drift of the default model.
    active_model: str | None
    drift: DriftResult | None
    # The active and the pending models of every name.
    models: tuple[ModelResponse, ...]
    round_request: RoundRequest | None
    advice: str | None
    job: JobStatus | None


class ApprovalRequest(Record):
    """Selects what awaits approval by its round, or by its `JobStatus.approval_id`."""

    round: int | None = None
    approval_id: str | None = None
    approve: bool


class ApprovalResponse(Record):
    round: int
    # The phase in which the job was waiting.
    phase: Phase


class JobErasureRequest(Record):
    # The participant's `Tombstones.hash_id`.
    pseudonym: str


class JobErasureResponse(Record):
    # The round whose job was ended, if any.
    ended_round: int | None


GET_STATUS = RpcMethod("GetStatus", EmptyRequest, SiteStatusResponse)
DECIDE_APPROVAL = RpcMethod("DecideApproval", ApprovalRequest, ApprovalResponse)
ERASE_FROM_JOB = RpcMethod("EraseFromJob", JobErasureRequest, JobErasureResponse)
