"""The messages that an enrolled site posts to the gateway outside rounds, and the responses to them."""

from pydantic import AwareDatetime, Field

from attune.federation.protocol.enrollment import SiteName, SoftwareVersion
from attune.federation.protocol.envelope import Message
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import BudgetState, Count, Fraction, ModelId
from attune.federation.protocol.model_names import ModelName
from attune.federation.security.keys import Hex32
from attune.metrics.paired_result import PairedResult
from attune.schema.record import Record

# The request is a `SiteReport`, and the response a `SiteReportResponse`.
SITE_REPORT_PATH = "/v1/attune/report"
# The request is an `Evaluation`, and the response is empty.
EVALUATION_PATH = "/v1/attune/evaluation"
# The request is a `WithdrawalRequest`, and the response an `ErasureReceipt`.
WITHDRAWAL_PATH = "/v1/attune/withdrawal"
MAX_REPORTED_MODELS = 64
MAX_PREVIOUS_MODELS = 100
# Of each kind in a receipt, so that the receipt stays below the size limit of a message.
MAX_LISTED_COPIES = 1000


class SiteMessage(Message):
    """A message that is signed by the site's current signing key."""

    federation: Hex32
    site: SiteName
    # By the site's clock. The coordinator ignores a message that is older than the one that it has.
    time: AwareDatetime


class ModelStatus(Record):
    """The state of one model name at a site."""

    name: ModelName
    # The active model and the round that produced it. None if the first model still awaits approval.
    model: ModelId | None = None
    round: Count | None = None
    # An accepted model that awaits the operator's approval.
    pending_model: ModelId | None = None
    # The earlier models that a rollback can activate, the latest first.
    previous_models: tuple[ModelId, ...] = Field((), max_length=MAX_PREVIOUS_MODELS)
    # Whether any scanner has drifted. None until a new scan was scored, or if the policy withholds it.
    drift: bool | None = None
    # The label-free estimate of the balanced accuracy. It is outside the privacy bound, and so opt-in.
    estimated_accuracy: Fraction | None = None
    rollback_count: Count = 0
    last_rollback: AwareDatetime | None = None


class RoundRequest(Record):
    """A site's request for a round. It is open until the coordinator starts a round for the site."""

    time: AwareDatetime
    # None asks for any model.
    name: ModelName | None = None


class SiteReport(SiteMessage):
    """A site's whole state, which replaces its previous report."""

    MESSAGE_TYPE = "SiteReport"

    software: SoftwareVersion
    privacy: BudgetState
    models: tuple[ModelStatus, ...] = Field((), max_length=MAX_REPORTED_MODELS)
    round_request: RoundRequest | None = None


class EvaluationRequest(Record):
    """Asks a site to score one of its models, and the base model of its round, on labeled scans."""

    nonce: Hex32
    round: Count
    model: ModelId
    deadline: AwareDatetime


class SiteReportResponse(Message):
    MESSAGE_TYPE = "SiteReportResponse"

    # The report's `message_digest`.
    request_digest: Hex32
    # The delay until the next report. The coordinator increases it with the number of sites.
    interval_seconds: float = Field(ge=1, le=3600)
    # Each is repeated until the site has answered it with an `Evaluation`, or its deadline has passed.
    evaluation_requests: tuple[EvaluationRequest, ...] = ()


class Evaluation(SiteMessage):
    """A model's scores on a site's labeled scans, or the `code` of the reason why there are none."""

    MESSAGE_TYPE = "Evaluation"

    round: Count
    model: ModelId
    # The nonce of the `EvaluationRequest`. None if the site's operator shared the scores unasked.
    request: Hex32 | None = None
    code: ErrorCode | None = None
    result: PairedResult | None = None
    # None unless the result is private.
    noise_multiplier: float | None = Field(None, gt=0)
    # The adapted model's scores. Release 0.1.0 sent only these. The coordinator now copies them from `result`.
    participants: Count | None = None
    balanced_accuracy: Fraction | None = None
    auc: Fraction | None = None


class WithdrawalRequest(SiteMessage):
    """Asks the coordinator to erase all that came from the site. Repeating it returns the same receipt."""

    MESSAGE_TYPE = "Withdrawal"


class ExternalCopy(Record):
    """A file that the coordinator wrote outside its state directory, and that an erasure cannot reach."""

    time: AwareDatetime
    file_name: str


class ErasureReceipt(Message):
    """The coordinator's signed statement of what it has erased, and of the copies that it could not."""

    MESSAGE_TYPE = "ErasureReceipt"

    federation: Hex32
    site: SiteName
    # The site's last public signing key. None if it never enrolled.
    signing_key: Hex32 | None
    time: AwareDatetime
    # False if the coordinator's operator ran `attune site erase`.
    requested_by_site: bool
    rounds: tuple[Count, ...]
    file_count: Count
    redacted_audit_entry_count: Count
    # Backups that were written since the site enrolled, and exported models and reports with its data.
    backups: tuple[ExternalCopy, ...]
    exports: tuple[ExternalCopy, ...]
    # The number of older copies that the two lists omit.
    unlisted_copy_count: Count = 0
