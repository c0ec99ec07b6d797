"""Validates a site's response and applies it to the job. A bad response affects only that site's job."""

import logging
from functools import lru_cache

from attune.bundle.serialization import Weights
from attune.federation.protocol.envelope import SignedEnvelope, verify_message
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.messages import JobStatusResponse, Phase, UpdateProtection
from attune.federation.protocol.sequence import synchronize_sequence
from attune.federation.protocol.version import PROTOCOL_VERSION, ProtocolVersionError
from attune.federation.protocol.weight_validation import validate_weights
from attune.privacy.update import is_private, make_empty_update
from attune.schema.settings import AdaptSettings
from attune.utils.atomic_io import write_atomically
from attune.utils.hashing import compute_sha256
from attune_server.context import CoordinatorContext
from attune_server.rounds.job_updates import apply_event, fail_attempt, reload_job
from attune_server.rounds.request_builder import PendingRequest
from attune_server.rounds.state_machine import Event, InvalidTransitionError
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage import model_files
from attune_server.storage.entities import Site, SiteJob

_PROGRESS_EVENTS = {
    Phase.NEEDS_MODEL: Event.MODEL_REQUESTED,
    Phase.JOB_APPROVAL: Event.JOB_APPROVAL_PENDING,
    Phase.PREPARING: Event.PREPARATION_REPORTED,
    Phase.ADAPTING: Event.ADAPTATION_REPORTED,
    Phase.RESULT_APPROVAL: Event.RESULT_APPROVAL_PENDING,
    Phase.ADAPTED: Event.HEAD_REQUESTED,
    Phase.CHECKING: Event.CHECK_REPORTED,
}
_OUTCOME_EVENTS = {Phase.DELIVERED: Event.MODEL_ACCEPTED, Phase.REJECTED: Event.MODEL_REJECTED}
_RECOVERY_EVENTS = {Phase.DELIVERED: Event.ACCEPTANCE_RECOVERED, Phase.REJECTED: Event.REJECTION_RECOVERED}
# These identify a response. The audit log has the rest of it only as a digest.
_AUDITED_FIELDS = {"version", "federation", "site", "request_digest", "round", "job_nonce"}
# Keeps one site from exhausting the round numbers by reporting a false one.
_MAX_ROUND_NUMBER_GAP = 10_000

log = logging.getLogger(__name__)


def handle_response(
    context: CoordinatorContext, site: Site, pending: PendingRequest, envelope: SignedEnvelope
) -> JobStatusResponse | None:
    """Apply a response to the job of the request that it answers.

    A response that is not authentic or is replayed, and a site's refusal of the request, leave the job open.
    An authentic response with invalid content fails the job.

    Args:
        context: The coordinator.
        site: The site that the transport authenticated.
        pending: The request.
        envelope: The unverified response.

    Returns:
        The response, or None if either side refused a message.
    """
    try:
        response = _verify_response(context, site, pending, envelope)
    except ProtocolVersionError as error:
        record_protocol_version(context, site, error)
        return None
    except JobError as error:
        reject_response(context, site.name, pending, error.code)
        return None
    _update_site(context, site, pending, response)
    if _is_refusal(response) and response.code:
        log.warning(
            "%s refused a request. %s", site.name, response.code.description, extra={"site": site.name}
        )
        if pending.job:
            apply_event(context, pending.job, Event.MESSAGE_REFUSED, code=response.code)
        return None
    try:
        if pending.job:
            _apply_response(context, pending.job, response, envelope)
        else:
            _record_late_delivery(context, response)
    except model_files.CorruptFileError as error:
        assert pending.job
        log.error("Round %d, %s: %s", pending.job.round, site.name, error)
        fail_attempt(context, pending.job, ErrorCode.CORRUPT_FILE)
    except (JobError, InvalidTransitionError) as error:
        code = error.code if isinstance(error, JobError) else ErrorCode.MALFORMED
        reject_response(context, site.name, pending, code, is_authentic=True)
        return None
    return response


def reject_response(
    context: CoordinatorContext,
    site_name: str,
    pending: PendingRequest,
    code: ErrorCode,
    *,
    is_authentic: bool = False,
) -> None:
    """Log and audit a rejected response. The job fails if asking again would give the same response."""
    log.warning("Rejected a response from %s. %s", site_name, code.description, extra={"site": site_name})
    context.audit_log.append("report refused", site=site_name, answers=pending.message_digest, code=code)
    if pending.job:
        is_final = is_authentic or code is ErrorCode.OVERSIZE
        apply_event(context, pending.job, Event.JOB_FAILED if is_final else Event.MESSAGE_REFUSED, code=code)


def record_protocol_version(context: CoordinatorContext, site: Site, error: ProtocolVersionError) -> None:
    """Record that an authenticated site uses another protocol version. Its jobs are not changed."""
    if site.protocol_version != error.peer_version:
        log.warning(error.format_message(f"site {site.name}", "the coordinator"), extra={"site": site.name})
        context.repository.update_site(site.name, protocol_version=error.peer_version)


def _is_refusal(response: JobStatusResponse) -> bool:
    """Whether the site refused the request itself, and so names no job."""
    return response.phase is Phase.FAILED and response.job_nonce is None and response.code is not None


def _verify_response(
    context: CoordinatorContext, site: Site, pending: PendingRequest, envelope: SignedEnvelope
) -> JobStatusResponse:
    assert site.signing_key
    if len(envelope) > pending.max_response_bytes:
        raise JobError(ErrorCode.OVERSIZE)
    response = verify_message(JobStatusResponse, envelope, site.signing_key)
    expected_request = (context.federation_id, site.name, pending.message_digest)
    if (response.federation, response.site, response.request_digest) != expected_request:
        raise JobError(ErrorCode.REPLAYED)
    job = None if _is_refusal(response) else pending.job
    if job and (response.round, response.job_nonce) != (job.round, job.nonce):
        raise JobError(ErrorCode.REPLAYED)
    return response


def _update_site(
    context: CoordinatorContext, site: Site, pending: PendingRequest, response: JobStatusResponse
) -> None:
    repository = context.repository
    if (site.software, site.protocol_version) != (response.software, PROTOCOL_VERSION):
        repository.update_site(site.name, software=response.software, protocol_version=PROTOCOL_VERSION)
    is_site_ahead = response.code is ErrorCode.REPLAYED and response.last_sequence >= pending.sequence
    if is_site_ahead:  # Also detects a state directory that was restored from a file system snapshot.
        repository.mark_restored(site.name)
        sequence = synchronize_sequence(pending.sequence, response.last_sequence)
        repository.update_site(site.name, last_sequence=sequence)
    if is_site_ahead or site.latest_round != response.latest_round:
        is_plausible = response.latest_round <= repository.get_latest_round_id() + _MAX_ROUND_NUMBER_GAP
        repository.update_site(site.name, latest_round=response.latest_round if is_plausible else 0)


def _apply_response(
    context: CoordinatorContext, job: SiteJob, response: JobStatusResponse, envelope: SignedEnvelope
) -> None:
    if response.phase is Phase.FAILED and response.code:
        fail_attempt(context, job, response.code)
    elif response.phase is Phase.CHECKING and job.is_restored and job.refit is None:
        pass  # The site received its head after the backup, and reports the outcome next.
    elif response.phase is Phase.IDLE:
        # The job was cancelled after the backup, or else its deadline has passed by the site's clock.
        apply_event(
            context, job, Event.JOB_CANCELLED if job.is_restored else Event.DEADLINE_PASSED, code=None
        )
    elif response.phase is Phase.ADAPTED and job.refit is None:
        _store_update(context, job, response, envelope)
    elif response.phase in _PROGRESS_EVENTS:
        # The code of a failed attempt stays visible during the retry. A reason for waiting does not.
        is_failure_code = job.attempt > 1 and job.code is not None and job.code.is_retryable
        code = response.code or (job.code if is_failure_code else None)
        event = _PROGRESS_EVENTS[response.phase]
        apply_event(context, job, event, percent=response.percent, software=response.software, code=code)
    else:
        _record_outcome(context, job, response)


def _store_update(
    context: CoordinatorContext, job: SiteJob, response: JobStatusResponse, envelope: SignedEnvelope
) -> None:
    round_, protection = context.repository.get_round(job.round), response.protection
    if protection is None or protection.is_bounded != is_private(round_.settings):
        raise JobError(ErrorCode.MALFORMED)
    _check_within_bound(response, protection)
    template = _load_update_template(context.directory, round_.base, round_.settings)
    validate_weights(envelope.attachment, like=template)
    with context.repository.transaction():  # Excludes an erasure between the check and the write.
        if reload_job(context, job) is None:
            return
        update_file = context.directory.get_encoder_file(job.round, job.site)
        write_atomically(update_file, envelope.attachment, private=True)
        context.audit_log.append(
            "received",
            report=response.model_dump(mode="json", include=_AUDITED_FIELDS),
            receipt=envelope.message_digest,
            bytes=len(envelope),
        )
        apply_event(
            context,
            job,
            Event.UPDATE_RECEIVED,
            code=None,
            encoder=compute_sha256(envelope.attachment),
            summary=response.summary,
            software=response.software,
            protection=protection,
            privacy=response.privacy,
        )


def _check_within_bound(response: JobStatusResponse, protection: UpdateProtection | None) -> None:
    """Refuse to store values without a privacy bound for a job that the reports would show as private."""
    checks = response.acceptance.checks if response.acceptance else ()
    has_values = response.summary or any(check.value is not None for check in checks)
    if protection and protection.is_bounded and has_values:
        raise JobError(ErrorCode.MALFORMED)


@lru_cache(maxsize=2)
def _load_update_template(directory: CoordinatorDirectory, base_id: str, settings: AdaptSettings) -> Weights:
    """Return the tensors that a site sends. They are copied, so that the far larger bundle is freed."""
    update = make_empty_update(model_files.load_base_model(directory, base_id), settings)
    return {name: tensor.copy() for name, tensor in update.items()}


def _record_outcome(context: CoordinatorContext, job: SiteJob, response: JobStatusResponse) -> None:
    events = _RECOVERY_EVENTS if job.is_restored and job.refit is None else _OUTCOME_EVENTS
    event, acceptance = events.get(response.phase), response.acceptance
    if not (event and acceptance and response.model) or acceptance.accepted != (
        response.phase is Phase.DELIVERED
    ):
        raise JobError(ErrorCode.MALFORMED)
    protection = job.protection or response.protection
    _check_within_bound(response, protection)
    apply_event(
        context,
        job,
        event,
        code=None,
        summary=job.summary or response.summary,
        acceptance=acceptance,
        model=response.model,
        software=job.software or response.software,
        protection=protection,
        privacy=response.privacy or job.privacy,
    )


def _record_late_delivery(context: CoordinatorContext, response: JobStatusResponse) -> None:
    """Record a model that the site activated just before it received the request to stop."""
    job = context.repository.find_job(response.round or 0, response.site)
    is_possible = job and (job.refit or job.is_restored)
    if job and is_possible and (response.phase, response.job_nonce) == (Phase.DELIVERED, job.nonce):
        _record_outcome(context, job, response)
