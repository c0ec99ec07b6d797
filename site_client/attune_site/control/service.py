"""The implementation of the site daemon's control methods."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from attune.bundle.serialization import deserialize_weights
from attune.errors import ConfigError, StateError, StorageError
from attune.federation.protocol.enrollment import get_software_version
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import Phase
from attune.service.control_rpc import EmptyRequest, RpcHandler
from attune.utils.hashing import compute_sha256
from attune_site.config import load_site_config
from attune_site.connection.enrollment import load_membership
from attune_site.control import api
from attune_site.inference.drift_monitor import DRIFT_ADVICE
from attune_site.jobs.job_erasure import erase_from_job
from attune_site.jobs.state_machine import APPROVAL_PHASES, JobEvent
from attune_site.jobs.state_store import JobStateStore, StaleJobStateError, format_detail
from attune_site.model_overview import list_models
from attune_site.policy import Policy
from attune_site.privacy.egress import filter_summary
from attune_site.privacy.ledger import PrivacyLedger
from attune_site.state_directory import SiteDirectory
from attune_site.storage.job_directory import JobDirectory
from attune_site.storage.job_state import JobState, JobStateChanges
from attune_site.storage.round_request import load_round_request


def _get_approval_id(state: JobState) -> str | None:
    return compute_sha256(state.model_dump_json().encode()) if state.phase in APPROVAL_PHASES else None


class SiteControlService:
    def __init__(
        self, home: SiteDirectory, store: JobStateStore, get_connection_error: Callable[[], str | None]
    ) -> None:
        self._home, self._store, self._get_connection_error = home, store, get_connection_error

    def bind_methods(self) -> list[RpcHandler]:
        return [
            api.GET_STATUS.bind(self.get_status),
            api.DECIDE_APPROVAL.bind(self.decide_approval),
            api.ERASE_FROM_JOB.bind(self.erase_from_job),
        ]

    def get_status(self, request: EmptyRequest) -> api.SiteStatusResponse:
        membership, state = load_membership(self._home), self._store.job_state
        connection_error = self._get_connection_error()
        models = tuple(model for model in list_models(self._home) if model.state in ("active", "pending"))
        default_model = next((model for model in models if model.default), None)
        try:
            policy, config_error = load_site_config(self._home), None
        except ConfigError as error:
            policy, config_error = None, format_detail(error)
        return api.SiteStatusResponse(
            pid=os.getpid(),
            software=get_software_version(),
            site=membership.site,
            coordinator=membership.address,
            connected=connection_error is None,
            connection_error=connection_error,
            config_error=config_error,
            privacy=PrivacyLedger(self._home).get_budget(policy) if policy else None,
            active_model=default_model.id if default_model else None,
            drift=default_model.drift if default_model else None,
            models=models,
            round_request=load_round_request(self._home),
            advice=DRIFT_ADVICE if any(model.drift and model.drift.detected for model in models) else None,
            job=self._build_job_status(state, policy) if state else None,
        )

    def _build_job_status(self, state: JobState, policy: Policy | None) -> api.JobStatus:
        pending_result, pause_cause = None, self._store.pause_cause
        if state.phase is Phase.RESULT_APPROVAL and state.protection and policy:
            directory, values = JobDirectory(self._home, state.job), None
            if state.protection.is_bounded:
                with suppress(StorageError):  # `Egress` refuses a damaged file
                    update = deserialize_weights(directory.read_weights("encoder", state.encoder))
                    values = {name: tensor.tolist() for name, tensor in sorted(update.items())}
            pending_result = api.PendingResult(
                encoder=directory.get_weights_file("encoder"),
                protection=state.protection,
                values=values,
                summary=filter_summary(state, policy),
            )
        return api.JobStatus(
            **dict(state.job),
            **state.model_dump(include=set(api.JobStatus.model_fields)),
            percent=self._store.percent,
            would_send=pending_result,
            approval_id=_get_approval_id(state),
            pause_reason=format_detail(pause_cause) if pause_cause else None,
        )

    def erase_from_job(self, request: api.JobErasureRequest) -> api.JobErasureResponse:
        return api.JobErasureResponse(ended_round=erase_from_job(self._home, self._store, request.pseudonym))

    def decide_approval(self, request: api.ApprovalRequest) -> api.ApprovalResponse:
        """Approve or decline the waiting job or result.

        Raises:
            StateError: `request` does not select what awaits approval, for example because another job replaced it.
        """
        state = self._store.job_state
        subject = "Nothing" if request.round is None else f"Nothing of round {request.round}"
        error = StateError(f"{subject} awaits approval. See `attune-site status`.")
        if (
            state is None
            or state.phase not in APPROVAL_PHASES
            or request.round not in (None, state.job.round)
        ):
            raise error
        if request.round is None and request.approval_id != _get_approval_id(state):
            raise StateError(
                f"The {state.phase.removesuffix('_approval')} of round {state.job.round} awaits approval, but "
                f"`attune-site status` has not shown it. Review it there, or give ROUND ({state.job.round})."
            )
        changes: JobStateChanges = {"code": ErrorCode.DECLINED}
        if request.approve:
            changes = {"approved": True} if state.phase is Phase.JOB_APPROVAL else {"released": True}
        event, audit_event = (
            (JobEvent.APPROVED, "approved") if request.approve else (JobEvent.DECLINED, "declined")
        )
        audit = partial(
            self._home.open_audit_log().append, audit_event, round=state.job.round, what=state.phase
        )
        try:
            self._store.apply_event(state, event, before_commit=audit, **changes)
        except StaleJobStateError:
            raise error from None
        return api.ApprovalResponse(round=state.job.round, phase=state.phase)
