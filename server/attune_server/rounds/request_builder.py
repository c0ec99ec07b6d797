"""Builds the signed request that tells a site the desired state of its job."""

import secrets
from dataclasses import dataclass

from attune.federation.protocol.enrollment import get_software_version
from attune.federation.protocol.envelope import MAX_BODY_BYTES, SignedEnvelope, sign_message
from attune.federation.protocol.messages import Delivery, Job, JobRequest
from attune.utils.clock import get_utc_now
from attune_server.context import CoordinatorContext
from attune_server.storage import model_files
from attune_server.storage.entities import SiteJob, State


@dataclass(frozen=True)
class PendingRequest:
    """What is needed of a sent request to validate its response."""

    # The job when the request was built. None if the request tells the site to stop.
    job: SiteJob | None
    message_digest: str
    sequence: int
    size_bytes: int
    max_response_bytes: int


def build_request(
    context: CoordinatorContext, site_name: str, job: SiteJob | None, *, include_base_model: bool
) -> tuple[SignedEnvelope, PendingRequest]:
    """Sign the request for the current state of `job`.

    Args:
        context: The coordinator.
        site_name: The recipient.
        job: The site's active job, or None to make it stop its work.
        include_base_model: Whether the site has just reported that it lacks the base model.

    Raises:
        CorruptFileError: The attachment does not match its checksum.
    """
    round_ = job_message = delivery = None
    attachment, max_response_bytes = b"", MAX_BODY_BYTES
    if job:
        round_ = context.repository.get_round(job.round)
        job_message = Job(
            round=round_.id,
            nonce=job.nonce,
            base=round_.base,
            base_bytes=round_.base_bytes,
            settings=round_.settings,
            deadline=round_.deadline,
            name=round_.name,
        )
        if job.encoder and job.refit:
            delivery = Delivery(encoder=job.encoder, refit=job.refit)
            if job.state is State.DELIVERING:
                attachment = model_files.get_head(context.directory, job).read_verified()
        else:
            max_response_bytes += round_.encoder_bytes
            if include_base_model:
                attachment = model_files.get_base_model(context.directory, round_.base).read_verified()
    request = JobRequest(
        federation=context.federation_id,
        site=site_name,
        nonce=secrets.token_hex(32),
        sequence=context.repository.increment_sequence(site_name),
        sent_at=get_utc_now(),
        software=get_software_version(),
        job=job_message,
        round_started=round_.started if round_ else None,
        attempt=job.attempt if job else 1,
        delivery=delivery,
        long_poll_timeout_seconds=_choose_long_poll_timeout(context, job),
    )
    envelope = sign_message(request, context.signing_key, attachment)
    if attachment:
        # The refit's results are computed from the site's update, so the log has only their digest.
        order = request.model_dump(mode="json", exclude={"delivery": {"refit"}})
        context.audit_log.append("sent", order=order, receipt=envelope.message_digest, bytes=len(envelope))
    pending = PendingRequest(
        job, envelope.message_digest, request.sequence, len(envelope), max_response_bytes
    )
    return envelope, pending


def _choose_long_poll_timeout(context: CoordinatorContext, job: SiteJob | None) -> float:
    """Limit progress reports to about three per second over all sites. A phase change is reported at once."""
    if job and job.state in (State.JOB_APPROVAL, State.RESULT_APPROVAL):
        return 10
    return min(max(2, context.repository.count_open_jobs() / 3), 15)
