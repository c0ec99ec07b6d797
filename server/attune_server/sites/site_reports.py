"""The state that each site reports outside rounds: its models, drift, budget and request for a round."""

import logging

from attune.federation.protocol.envelope import SignedEnvelope, sign_message
from attune.federation.protocol.site_messages import SiteReport, SiteReportResponse
from attune.utils.clock import get_utc_now
from attune_server.context import CoordinatorContext
from attune_server.site_authentication import verify_site_message

MIN_REPORT_INTERVAL_SECONDS = 5
# Over all sites. It is below the gateway's limit for one IP address, which sites behind a proxy share.
_MAX_REPORTS_PER_SECOND = 2

log = logging.getLogger(__name__)


def record_site_report(context: CoordinatorContext, envelope: SignedEnvelope) -> SignedEnvelope:
    """Store a report that differs from the previous one, and return the site's open evaluation requests.

    Raises:
        JobError: The message is malformed, or not signed by the site.
        StateError: The site is not enrolled.
    """
    repository = context.repository
    report, site = verify_site_message(context, SiteReport, envelope)
    if _is_new(report, site.report):
        with repository.transaction():
            # The site may have been erased, or have sent another report, before the transaction began.
            report, site = verify_site_message(context, SiteReport, envelope)
            if _is_new(report, site.report):
                repository.update_site(site.name, report=report, software=report.software)
                context.audit_log.append("site reported", site=site.name, receipt=envelope.message_digest)
                _log_changes(report, site.report)
    interval_seconds = repository.count_enrolled_sites() / _MAX_REPORTS_PER_SECOND
    response = SiteReportResponse(
        request_digest=envelope.message_digest,
        interval_seconds=min(max(MIN_REPORT_INTERVAL_SECONDS, interval_seconds), 3600),
        evaluation_requests=tuple(
            request
            for job in repository.list_jobs_with_evaluation_request(site.name)
            if (request := job.open_evaluation_request)
        ),
    )
    return sign_message(response, context.signing_key)


def _is_new(report: SiteReport, previous: SiteReport | None) -> bool:
    """A stored time in the future is from a clock that was wrong, and must not block later reports."""
    if previous is None:
        return True
    is_replayed = report.time < previous.time <= get_utc_now()
    return not is_replayed and report.replace(time=previous.time) != previous


def _log_changes(report: SiteReport, previous: SiteReport | None) -> None:
    labels = {"site": report.site}
    rollback_times = {model.name: model.last_rollback for model in (previous.models if previous else ())}
    for model in report.models:
        if model.last_rollback not in (None, rollback_times.get(model.name)):
            log.warning("%s rolled back its model %s", report.site, model.name, extra=labels)
    if report.round_request not in (None, previous and previous.round_request):
        log.info("%s requests a round", report.site, extra=labels)
