"""A site's row in `attune status`, from its last report and its last job."""

from collections.abc import Iterator

from attune.federation.protocol.site_messages import SiteReport
from attune_server.control import api
from attune_server.storage.entities import Site
from attune_server.storage.repository import Repository


def describe_site_overview(repository: Repository, site: Site, *, is_online: bool) -> api.SiteOverview:
    report, last_job, notices = site.report, None, []
    if job := repository.find_latest_job(site.name):
        reason = repository.get_round(job.round).describe_outcome(job)
        last_job = api.LastJob(round=job.round, state=job.state, reason=reason)
        if reason:
            notices.append(f"Round {job.round}, {job.state}. {reason}")
        if job.protection and job.protection.kind == "empty":
            notices.append(f"Its privacy budget allowed no update in round {job.round}.")
    return api.SiteOverview(
        name=site.name,
        online=is_online,
        last_seen=site.last_seen,
        software=site.software,
        last_job=last_job,
        privacy=report.privacy if report else None,
        models=report.models if report else (),
        round_request=report.round_request if report else None,
        notices=(*notices, *(_iterate_report_notices(report) if report else ())),
    )


def _iterate_report_notices(report: SiteReport) -> Iterator[str]:
    if request := report.round_request:
        model = f" for {request.name}" if request.name else ""
        yield f"Requested a round{model} on {request.time:%Y-%m-%d}."
    for status in report.models:
        if status.drift:
            yield f"New scans differ from those that {status.name} was adapted on."
        if status.pending_model:
            yield f"Model {status.pending_model} of {status.name} awaits its operator's approval."
        if status.last_rollback:
            yield f"Rolled back {status.name} on {status.last_rollback:%Y-%m-%d}."
