"""The coordinator's control methods. The field names of the responses are the keys of `--json`."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import RootModel

from attune.cohort.options import DataOptions
from attune.federation.protocol import site_messages
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import BudgetState, SharedAcceptance, SharedSummary, UpdateProtection
from attune.federation.protocol.model_names import ModelTask
from attune.federation.protocol.site_messages import Evaluation
from attune.metrics.paired_result import PairedResult
from attune.progress import ProgressEvent
from attune.schema.record import Record
from attune.schema.results import RefitSummary
from attune.schema.settings import AdaptSettings
from attune.service.control_rpc import EmptyRequest, RpcMethod, StreamingRpcMethod
from attune_server.rounds.spec import RoundSpec
from attune_server.storage.entities import State, StateTransition

SiteStatus = Literal["invited", "invite_expired", "online", "offline", "revoked", "erased"]


class LastJob(Record):
    round: int
    state: State
    reason: str | None


class SiteOverview(Record):
    name: str
    online: bool
    last_seen: datetime | None
    software: str | None
    last_job: LastJob | None
    # These three are from the site's last report.
    privacy: BudgetState | None
    models: tuple[site_messages.ModelStatus, ...]
    round_request: site_messages.RoundRequest | None
    # What may need the coordinator's action, as sentences.
    notices: tuple[str, ...]


class StatusResponse(Record):
    pid: int
    software: str
    federation: str
    ready: bool
    certificate_expires: datetime
    sites_online: int
    sites_enrolled: int
    open_rounds: list[int]
    sites_needing_upgrade: list[str]
    sites: list[SiteOverview]


class SiteResponse(Record):
    name: str
    status: SiteStatus
    key: str | None
    last_seen: datetime | None
    software: str | None
    protocol_version: int | None
    needs_upgrade: bool


class JobResponse(Record):
    round: int
    site: str
    nonce: str
    state: State
    timeline: tuple[StateTransition, ...]
    percent: int
    attempt: int
    not_before: datetime | None
    code: ErrorCode | None
    bytes_to_site: int
    bytes_from_site: int
    encoder: str | None
    summary: SharedSummary | None
    refit: RefitSummary | None
    acceptance: SharedAcceptance | None
    model: str | None
    software: str | None
    evaluation: Evaluation | None
    protection: UpdateProtection | None
    privacy: BudgetState | None
    reason: str | None
    online: bool = False
    needs_upgrade: bool = False


class RoundResponse(Record):
    id: int
    base: str
    base_bytes: int
    encoder_bytes: int
    settings: AdaptSettings
    source: Path
    options: DataOptions
    started: datetime
    deadline: datetime
    software: str
    only: tuple[str, ...]
    name: str | None
    task: ModelTask | None
    open: bool = False
    sites: tuple[JobResponse, ...] = ()


class EvaluationResponse(Record):
    round: int
    site: str
    model: str | None
    pending: bool
    result: PairedResult | None
    # Why the last request has no result.
    code: ErrorCode | None
    reason: str | None


class RoundRequest(Record):
    # None means the latest round.
    round_id: int | None = None


class CancelRoundRequest(RoundRequest):
    # None means all sites.
    site_name: str | None = None


class StartRoundUpdate(Record):
    """Progress of the source's preparation. The last update has the new round instead."""

    progress: ProgressEvent | None = None
    round: RoundResponse | None = None


SiteList = RootModel[list[SiteResponse]]
RoundList = RootModel[list[RoundResponse]]

GET_STATUS = RpcMethod("GetStatus", EmptyRequest, StatusResponse)
LIST_SITES = RpcMethod("ListSites", EmptyRequest, SiteList)
GET_ROUND = RpcMethod("GetRound", RoundRequest, RoundResponse)
LIST_ROUNDS = RpcMethod("ListRounds", EmptyRequest, RoundList, timeout_seconds=60)
# Longer than the wait for the database's write lock.
CANCEL_ROUND = RpcMethod("CancelRound", CancelRoundRequest, RoundResponse, timeout_seconds=60)
START_ROUND = StreamingRpcMethod("StartRound", RoundSpec, StartRoundUpdate)
FOLLOW_ROUND = StreamingRpcMethod("FollowRound", RoundRequest, RoundResponse)
