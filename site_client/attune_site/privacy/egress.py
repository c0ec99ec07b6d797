"""The only path for outgoing data. Apart from nonces and public keys, a site sends what `Egress` returns.

Each outgoing field is named here, so a field that is added to a local record is not sent.
"""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter

from attune.bundle.serialization import serialize_weights
from attune.federation.protocol.enrollment import Membership, get_software_version
from attune.federation.protocol.envelope import SignedEnvelope, sign_message
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.messages import (
    JobStatusResponse,
    Phase,
    SharedAcceptance,
    SharedCheck,
    SharedSummary,
    SharedTaskError,
)
from attune.federation.protocol.site_messages import (
    MAX_PREVIOUS_MODELS,
    MAX_REPORTED_MODELS,
    Evaluation,
    EvaluationRequest,
    ModelStatus,
    RoundRequest,
    SiteMessage,
    SiteReport,
    WithdrawalRequest,
)
from attune.federation.protocol.weight_validation import validate_weights
from attune.metrics.paired_result import PairedResult
from attune.privacy.update import is_private, make_empty_update
from attune.schema.results import Acceptance
from attune.utils.clock import get_utc_now
from attune.utils.hashing import compute_sha256
from attune_site.model_index import ModelIndex, ModelRecord
from attune_site.model_registry import ModelRegistry
from attune_site.policy import Policy
from attune_site.privacy.ledger import PrivacyLedger
from attune_site.state_directory import SiteDirectory
from attune_site.storage.job_directory import JobDirectory
from attune_site.storage.job_state import JobState, PersistedJobState

# Counts are rounded down to a multiple of this, so that two rounds rarely reveal one added participant.
_COUNT_STEP = 5
# An estimated accuracy is rounded to a multiple of 0.05.
_ACCURACY_STEPS = 20
_SENT_BYTES = Counter("attune_site_sent_bytes", "Total size of the responses and updates sent in rounds.")


def _round_count(count: int) -> int:
    return count - count % _COUNT_STEP


def _round_value(value: float) -> float:
    return float(f"{value:.3g}")


def _may_send_exact_values(state: JobState, policy: Policy) -> bool:
    return policy.allow_unbounded and not is_private(state.job.settings)


def filter_summary(state: JobState, policy: Policy) -> SharedSummary | None:
    """Return the rounded part of the job's summary that may be sent, which is none for a private job."""
    if not ((summary := state.summary) and _may_send_exact_values(state, policy)):
        return None
    task_errors = [
        SharedTaskError(
            task=error.task,
            participants=_round_count(error.participants),
            before=_round_value(error.before),
            after=_round_value(error.after),
        )
        for error in summary.auxiliary
        if error.participants >= policy.min_count and error.task in policy.allowed_columns
    ]
    return SharedSummary(
        participants=_round_count(summary.participants),
        scans=_round_count(summary.scans),
        epochs=summary.epochs,
        losses=tuple(map(_round_value, summary.losses)),
        auxiliary=tuple(task_errors),
    )


def _filter_acceptance(acceptance: Acceptance, state: JobState, policy: Policy) -> SharedAcceptance:
    if not (state.summary and _may_send_exact_values(state, policy)):
        failed_names = sorted({check.name for check in acceptance.checks if check.passed is False})
        failed_checks = tuple(SharedCheck(name=name, passed=False) for name in failed_names)
        return SharedAcceptance(accepted=acceptance.accepted, checks=failed_checks)
    has_small_group = any(error.participants < policy.min_count for error in state.summary.auxiliary)
    # The value of `class_balance` is the site's prevalence, and its limit shows whether one is configured.
    hidden_names = {"class_balance", "auxiliary_error"} if has_small_group else {"class_balance"}
    checks = []
    for check in acceptance.checks:
        value = limit = None
        if check.value is not None and check.name not in hidden_names:
            value, limit = _round_value(check.value), _round_value(check.limit)
        checks.append(SharedCheck(name=check.name, passed=check.passed, value=value, limit=limit))
    return SharedAcceptance(accepted=acceptance.accepted, checks=tuple(checks))


def _filter_model_status(index: ModelIndex, name: str, drift: bool | None, policy: Policy) -> ModelStatus:
    history = index.get_history(name)
    active = index.find_record(history.active)
    estimate = active.estimated_accuracy if active and policy.share_accuracy_estimate else None
    previous_ids = [
        record.id
        for record in reversed(index.models)
        if record.name == name and record.accepted and record.id not in (history.active, history.pending)
    ]
    return ModelStatus(
        name=name,
        model=history.active,
        round=active.job.round if active else None,
        pending_model=history.pending,
        previous_models=tuple(previous_ids[:MAX_PREVIOUS_MODELS]),
        drift=drift if policy.share_drift else None,
        estimated_accuracy=round(estimate.value * _ACCURACY_STEPS) / _ACCURACY_STEPS if estimate else None,
        rollback_count=history.rollback_count,
        last_rollback=history.last_rollback,
    )


class Egress:
    """Each `release_*` method filters a message, signs it, and writes it to the audit log before returning it."""

    def __init__(self, home: SiteDirectory, membership: Membership) -> None:
        self._home, self._membership = home, membership
        self._audit_log, self._ledger = home.open_audit_log(), PrivacyLedger(home)
        self._last_audited_report: dict[str, Any] | None = None
        self._last_audited: JobStatusResponse | None = None

    def release_refusal(
        self, request: SignedEnvelope, site_state: PersistedJobState, code: ErrorCode
    ) -> SignedEnvelope:
        """Refuse `request`. The response names no job, so the coordinator keeps the job open."""
        response = self._create_idle_response(request, site_state)
        return self._sign_response(response.replace(phase=Phase.FAILED, code=code))

    def release_status(
        self,
        request: SignedEnvelope,
        site_state: PersistedJobState,
        job_state: JobState | None,
        policy: Policy,
        percent: int = 0,
    ) -> SignedEnvelope:
        """Report `job_state`, with the update if the coordinator has yet to refit a head to it."""
        response, update = self._create_idle_response(request, site_state), b""
        response = response.replace(privacy=self._ledger.get_budget(policy))
        if job_state is None:
            return self._sign_response(response)
        response = response.replace(
            round=job_state.job.round,
            job_nonce=job_state.job.nonce,
            phase=job_state.phase,
            code=job_state.code,
        )
        if _may_send_exact_values(job_state, policy):  # The steps of a percentage reveal the number of scans.
            response = response.replace(percent=min(_round_count(percent), 100))
        if job_state.phase is Phase.ADAPTED and job_state.protection and job_state.refit is None:
            if policy.approve_results and not job_state.released:
                raise JobError(ErrorCode.DECLINED)
            update = self._read_update(job_state, policy)
            response = response.replace(
                protection=job_state.protection, summary=filter_summary(job_state, policy)
            )
        if job_state.acceptance:
            acceptance = _filter_acceptance(job_state.acceptance, job_state, policy)
            response = response.replace(
                acceptance=acceptance, model=job_state.model, protection=job_state.protection
            )
        return self._sign_response(response, update)

    def release_site_report(
        self,
        index: ModelIndex,
        drift_by_name: Mapping[str, bool | None],
        round_request: RoundRequest | None,
        policy: Policy,
    ) -> SignedEnvelope:
        """Report the site's models and budget. Consecutive reports with the same content get one audit entry."""
        names = list(index.histories)[:MAX_REPORTED_MODELS]
        report = SiteReport(
            **self._get_sender_fields(),
            software=get_software_version(),
            privacy=self._ledger.get_budget(policy),
            models=tuple(
                _filter_model_status(index, name, drift_by_name.get(name), policy) for name in names
            ),
            round_request=round_request,
        )
        if (content := report.model_dump(exclude={"time"})) == self._last_audited_report:
            return sign_message(report, self._home.load_keys().signing)
        envelope, self._last_audited_report = self._release_message("site_report", report), content
        return envelope

    def release_evaluation(
        self,
        model: ModelRecord,
        request: EvaluationRequest | None,
        result: PairedResult,
        noise_multiplier: float | None,
        policy: Policy,
    ) -> SignedEnvelope:
        """Report the scores of `model`, which must have been charged unless the policy allows exact ones."""
        policy.check_evaluation_sharing()
        policy.check_privacy_bound(is_bounded=noise_multiplier is not None)
        if noise_multiplier is not None:
            self._ledger.confirm_charge(result.model_dump_json().encode(), policy)
        evaluation = Evaluation(
            **self._get_sender_fields(),
            round=model.job.round,
            model=model.id,
            request=request.nonce if request else None,
            result=result,
            noise_multiplier=noise_multiplier,
        )
        return self._release_message("evaluation", evaluation)

    def release_evaluation_refusal(self, request: EvaluationRequest, code: ErrorCode) -> SignedEnvelope:
        evaluation = Evaluation(
            **self._get_sender_fields(),
            round=request.round,
            model=request.model,
            request=request.nonce,
            code=code,
        )
        return self._release_message("evaluation", evaluation)

    def release_withdrawal(self) -> SignedEnvelope:
        return self._release_message("withdrawal", WithdrawalRequest(**self._get_sender_fields()))

    def _get_sender_fields(self) -> dict[str, Any]:
        return {
            "federation": self._membership.federation,
            "site": self._membership.site,
            "time": get_utc_now(),
        }

    def _release_message(self, audit_key: str, message: SiteMessage) -> SignedEnvelope:
        envelope = sign_message(message, self._home.load_keys().signing)
        self._audit_log.append(
            "sent", **{audit_key: message}, bytes=len(envelope), receipt=envelope.message_digest
        )
        return envelope

    def _create_idle_response(
        self, request: SignedEnvelope, site_state: PersistedJobState
    ) -> JobStatusResponse:
        return JobStatusResponse(
            federation=self._membership.federation,
            site=self._membership.site,
            request_digest=request.message_digest,
            software=get_software_version(),
            last_sequence=site_state.last_sequence,
            latest_round=site_state.latest_round,
            phase=Phase.IDLE,
        )

    def _read_update(self, job_state: JobState, policy: Policy) -> bytes:
        """Serialize the validated tensors again, which excludes anything else in the file."""
        job, protection = job_state.job, job_state.protection
        assert protection
        policy.check_privacy_bound(is_bounded=protection.is_bounded)
        empty_update = make_empty_update(ModelRegistry(self._home).load_model(job.base), job.settings)
        stored = JobDirectory(self._home, job).read_weights("encoder", job_state.encoder)
        content = serialize_weights(validate_weights(stored, like=empty_update))
        if protection.is_bounded and content != serialize_weights(empty_update):
            self._ledger.confirm_charge(content, policy)
        return content

    def _sign_response(self, response: JobStatusResponse, update: bytes = b"") -> SignedEnvelope:
        envelope = sign_message(response, self._home.load_keys().signing, update)
        self._audit_response(response, envelope)
        _SENT_BYTES.inc(len(envelope))
        return envelope

    def _audit_response(self, response: JobStatusResponse, envelope: SignedEnvelope) -> None:
        """Consecutive responses with the same content, as while a job awaits approval, get one entry."""
        content = response.replace(request_digest="0" * 64, last_sequence=0)
        if envelope.attachment or content != self._last_audited:
            encoder = {"sha256": compute_sha256(envelope.attachment), "bytes": len(envelope.attachment)}
            self._audit_log.append(
                "sent",
                report=response.model_dump(mode="json", exclude_none=True),
                encoder=encoder if envelope.attachment else None,
                bytes=len(envelope),
                receipt=envelope.message_digest,
            )
            self._last_audited = content
