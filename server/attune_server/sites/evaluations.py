"""Requests to the sites to score their models on labeled scans, and the results that they share."""

import secrets
from collections.abc import Sequence
from datetime import timedelta

from attune.errors import ArgumentError, StateError
from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.site_messages import Evaluation, EvaluationRequest
from attune.utils.clock import get_utc_now
from attune_server.context import CoordinatorContext
from attune_server.site_authentication import verify_site_message
from attune_server.storage.entities import SiteJob, State


def request_evaluations(
    context: CoordinatorContext,
    round_id: int | None,
    site_names: Sequence[str] = (),
    *,
    lifetime: timedelta,
    repeat: bool = False,
) -> list[SiteJob]:
    """Ask each site that accepted a model in a round to score it and the base model.

    Each evaluation is charged to the site's budget, so an open request is not replaced.

    Args:
        context: The coordinator.
        round_id: The round, or None for the latest.
        site_names: The sites to ask. Empty means all.
        lifetime: How long the requests stay open.
        repeat: Also ask a site that has already sent a result.

    Returns:
        The jobs of the selected sites.

    Raises:
        ArgumentError: The round does not exist, or a named site has no model from it.
        StateError: No enrolled site has a model from the round.
    """
    repository = context.repository
    with repository.transaction():
        round_id = repository.get_round(round_id).id
        enrolled_names = {site.name for site in repository.list_enrolled_sites()}
        jobs = {
            job.site.lower(): job
            for job in repository.list_jobs(round_id)
            if job.state is State.DELIVERED and job.site in enrolled_names
        }
        if unknown_names := [name for name in site_names if name.lower() not in jobs]:
            raise ArgumentError(
                f"No enrolled site {unknown_names[0]!r} has a model from round {round_id}. "
                f"See `attune round status {round_id}`."
            )
        if not jobs:
            raise StateError(
                f"No enrolled site has a model from round {round_id}, so there is none to evaluate."
            )
        selected_jobs = []
        for name in sorted({name.lower() for name in site_names or jobs}):
            job = jobs[name]
            if not job.open_evaluation_request and (repeat or not job.evaluation_result):
                job = _open_request(context, job, lifetime)
            selected_jobs.append(job)
    return selected_jobs


def _open_request(context: CoordinatorContext, job: SiteJob, lifetime: timedelta) -> SiteJob:
    """An expired request keeps its nonce, so that a site that has paid for it sends its stored result."""
    assert job.model
    request = EvaluationRequest(
        nonce=job.evaluation_request.nonce if job.evaluation_request else secrets.token_hex(32),
        round=job.round,
        model=job.model,
        deadline=get_utc_now() + lifetime,
    )
    job = job.replace(evaluation_request=request, evaluation_code=None)
    context.repository.save(job)
    context.audit_log.append("evaluation requested", round=job.round, site=job.site, nonce=request.nonce)
    return job


def record_evaluation(context: CoordinatorContext, envelope: SignedEnvelope) -> None:
    """Store the latest evaluation of a model, or a refusal. Replaying an earlier message changes nothing.

    Raises:
        JobError: The message is malformed, or not signed by the site.
        StateError: The site is not enrolled, or the model is not one of its models.
    """
    repository = context.repository
    with repository.transaction():
        evaluation, site = verify_site_message(context, Evaluation, envelope)
        if (evaluation.result is None) == (evaluation.code is None):
            raise JobError(ErrorCode.MALFORMED, "An evaluation must have either a result or a code.")
        before = job = repository.find_job(evaluation.round, site.name)
        if job is None or job.model != evaluation.model:
            raise StateError(f"The coordinator has no record of model {evaluation.model} at this site.")
        is_answer = job.evaluation_request is not None and job.evaluation_request.nonce == evaluation.request
        if is_answer:
            job = job.replace(evaluation_request=None, evaluation_code=evaluation.code)
        if (result := evaluation.result) and (
            is_answer or job.evaluation is None or job.evaluation.time < evaluation.time
        ):
            accuracy = result.adapted.value if result.metric == "balanced_accuracy" else None
            evaluation = evaluation.replace(participants=result.participants, balanced_accuracy=accuracy)
            job = job.replace(evaluation=evaluation, evaluation_code=None)
        if job != before:
            repository.save(job)
            context.audit_log.append(
                "received",
                evaluation={"site": site.name, "round": job.round},
                receipt=envelope.message_digest,
                bytes=len(envelope),
            )
