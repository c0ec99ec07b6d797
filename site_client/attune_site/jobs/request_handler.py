"""Verifies each request from the coordinator, applies it under the site's policy, and builds the response."""

import logging
from contextlib import suppress

from attune.errors import ConfigError, DataUnavailableError
from attune.federation.protocol.enrollment import Membership
from attune.federation.protocol.envelope import SignedEnvelope, verify_message
from attune.federation.protocol.error_codes import ErrorCode, JobError, get_error_code
from attune.federation.protocol.messages import Delivery, Job, JobRequest, Phase
from attune.federation.protocol.version import ProtocolVersionError
from attune.federation.protocol.weight_validation import validate_weights
from attune.privacy.update import is_private
from attune.service.lifecycle import is_disk_full
from attune_site.config import load_site_config
from attune_site.connection.gateway_client import CoordinatorVersionError
from attune_site.jobs.state_machine import APPROVAL_PHASES, COMPUTING_PHASES, JobEvent
from attune_site.jobs.state_store import JobStateStore, StaleJobStateError
from attune_site.model_registry import ModelRegistry
from attune_site.policy import get_job_columns
from attune_site.privacy.egress import Egress
from attune_site.state_directory import SiteDirectory
from attune_site.storage.job_directory import JobDirectory
from attune_site.storage.job_state import JobState, JobStateChanges
from attune_site.storage.round_request import clear_round_request

_LONG_POLL_PHASES = COMPUTING_PHASES | APPROVAL_PHASES

log = logging.getLogger(__name__)


class JobRequestHandler:
    """Handles one request at a time. A refused request does not fail the job.

    Attributes:
        version_error: Says who must upgrade, while the coordinator uses another protocol version.
    """

    def __init__(self, home: SiteDirectory, membership: Membership, store: JobStateStore) -> None:
        self._home, self._membership, self._store = home, membership, store
        self._registry, self._egress = ModelRegistry(home), Egress(home, membership)
        self._last_refusal = ""
        self.version_error: str | None = None

    def handle_request(self, envelope: SignedEnvelope) -> SignedEnvelope:
        """Return the signed response, or an empty envelope if the state or audit log cannot be written."""
        try:
            try:
                response = self._apply_request(self._verify_request(envelope), envelope)
            except (JobError, CoordinatorVersionError, ConfigError) as error:
                if str(error) != self._last_refusal:
                    log.warning("Refused a request. %s", error)
                self._last_refusal = str(error)
                return self._egress.release_refusal(envelope, self._store.state, get_error_code(error))
            self._last_refusal = ""
            return response
        except Exception as error:
            log.error("Cannot respond to a request: %s", error, exc_info=not isinstance(error, OSError))
            return SignedEnvelope(b"")

    def _verify_request(self, envelope: SignedEnvelope) -> JobRequest:
        try:
            request = verify_message(JobRequest, envelope, self._membership.federation)
        except ProtocolVersionError as error:
            named_error = CoordinatorVersionError(error.peer_version)
            self.version_error = str(named_error)
            raise named_error from None
        self.version_error = None
        if (request.federation, request.site) != (self._membership.federation, self._membership.site):
            raise JobError(ErrorCode.REPLAYED)
        if not self._store.accept_sequence(request.sequence):
            raise JobError(ErrorCode.REPLAYED)
        return request

    def _apply_request(self, request: JobRequest, envelope: SignedEnvelope) -> SignedEnvelope:
        job, state = request.job, self._store.job_state
        if job and (completed := self._store.state.find_completed_job(job)):
            return self._build_response(envelope, completed)
        if job and self._store.state.is_superseded(job, request.round_started):
            log.warning(
                "Refused round %d: a later round has started here", job.round, extra={"round": job.round}
            )
            return self._build_response(
                envelope, JobState(job=job, phase=Phase.FAILED, code=ErrorCode.SUPERSEDED)
            )
        if state and state.job != job:
            self._store.cancel_job(state.job)
        if job is None:
            # Reports a model that was activated just as its round was cancelled.
            state = self._store.job_state
            return self._build_response(envelope, state if state and state.phase is Phase.DELIVERED else None)
        if state is None or state.job != job:
            state = self._accept_job(job, request)
        try:
            with suppress(StaleJobStateError):
                self._advance_job(state, request, envelope.attachment)
            timeout_seconds = request.long_poll_timeout_seconds
            latest = self._store.wait_until(
                lambda state: state.phase not in _LONG_POLL_PHASES, timeout_seconds
            )
            return self._build_response(envelope, latest)
        except Exception as error:
            if isinstance(error, ConfigError | StaleJobStateError) or is_disk_full(error, self._home.root):
                raise
            self._store.fail_job(job, error)
            return self._build_response(envelope, self._store.job_state)

    def _build_response(self, request: SignedEnvelope, state: JobState | None) -> SignedEnvelope:
        policy = load_site_config(self._home)
        is_sendable = state and state.phase is Phase.ADAPTED and state.protection
        if state and is_sendable and policy.approve_results and not state.released:
            state = self._store.apply_event(state, JobEvent.APPROVAL_REQUIRED)
        if (
            state
            and state.phase in COMPUTING_PHASES
            and isinstance(self._store.pause_cause, DataUnavailableError)
        ):
            state = state.replace(code=ErrorCode.DATA_UNAVAILABLE)
        return self._egress.release_status(request, self._store.state, state, policy, self._store.percent)

    def _accept_job(self, job: Job, request: JobRequest) -> JobState:
        policy = load_site_config(self._home)
        try:
            policy.check_privacy_bound(is_bounded=is_private(job.settings))
            policy.check_job(job)
            policy.check_job_rate(len(self._store.state.recent_acceptance_times))
        except JobError as refusal:
            log.warning("Refused round %d. %s", job.round, refusal, extra={"round": job.round})
            return self._store.add_job(job, request.attempt, request.round_started, refusal)
        clear_round_request(self._home, job)
        log.info("Round %d started", job.round, extra={"round": job.round})
        return self._store.add_job(job, request.attempt, request.round_started)

    def _advance_job(self, state: JobState, request: JobRequest, attachment: bytes) -> None:
        if state.code and state.code.is_retryable and request.attempt > state.attempt:
            state = self._retry_job(state, request)
        has_update = state.phase in (Phase.ADAPTED, Phase.RESULT_APPROVAL)
        if has_update and state.protection is None and not request.delivery:
            state = self._store.apply_event(state, JobEvent.UPDATE_DISCARDED, encoder=None, released=False)
        if request.delivery:
            self._receive_head(state, request.delivery, attachment)
        elif state.phase is Phase.NEEDS_MODEL:
            self._receive_base_model(state, attachment)

    def _retry_job(self, state: JobState, request: JobRequest) -> JobState:
        changes = JobStateChanges(attempt=request.attempt, code=None, detail=None, refit=None)
        # A damaged update that the coordinator has not received can be computed again.
        if state.encoder and (request.delivery or state.code is not ErrorCode.BAD_STORAGE):
            return self._store.apply_event(state, JobEvent.DELIVERY_RETRIED, **changes)
        changes.update({"encoder": None, "released": False})
        return self._store.apply_event(state, JobEvent.ADAPTATION_RETRIED, **changes)

    def _receive_base_model(self, state: JobState, content: bytes) -> None:
        job, policy = state.job, load_site_config(self._home)
        base = (
            self._registry.store_base_model(job, content) if content else self._registry.find_model(job.base)
        )
        if base is None:
            return
        policy.check_privacy_bound(is_bounded=is_private(job.settings))
        policy.check_job(job, base.manifest)
        self._registry.check_task(job, base.manifest)
        needs_approval = policy.approve_jobs and not state.approved
        event = JobEvent.APPROVAL_REQUIRED if needs_approval else JobEvent.BASE_MODEL_RECEIVED
        self._store.apply_event(state, event, columns=get_job_columns(job, base.manifest))
        if needs_approval:
            log.info("Round %d awaits `attune-site approve %d`", job.round, job.round)

    def _receive_head(self, state: JobState, delivery: Delivery, content: bytes) -> None:
        if state.phase is not Phase.FAILED and delivery.encoder != state.encoder:
            raise JobError(ErrorCode.WRONG_MODEL)
        if state.phase is Phase.ADAPTED and content:
            validate_weights(content, like=self._registry.load_model(state.job.base).get_weights("diagnosis"))
            checksum = JobDirectory(self._home, state.job).write_weights("head", content)
            self._store.apply_event(state, JobEvent.HEAD_RECEIVED, head=checksum, refit=delivery.refit)
