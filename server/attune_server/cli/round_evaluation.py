"""`attune round evaluate`."""

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout, print_table
from attune.utils.text import format_count
from attune_server.cli.options import DEFAULT_HOME, HomeOption, RoundArgument, open_context

if TYPE_CHECKING:
    from attune_server.storage.entities import SiteJob

_POLL_INTERVAL_SECONDS = 0.5


def evaluate_round(
    round_id: RoundArgument = None,
    site: Annotated[list[str] | None, typer.Option(help="Ask this site only. Repeatable.")] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Also ask sites that have sent a result. It costs them budget.")
    ] = False,
    deadline_hours: Annotated[
        float, typer.Option(min=0, max=24 * 90, help="Hours until open requests expire.")
    ] = 72,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the sites.")] = False,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Ask the sites to score the base and the adapted model on labeled scans. Exits with 1 if none does.

    Example: attune round evaluate 3
    """
    from attune.service.control_rpc import EmptyRequest
    from attune_server.control.api import GET_STATUS, EvaluationResponse
    from attune_server.rounds.job_updates import reload_job
    from attune_server.sites.evaluations import request_evaluations

    context = open_context(home)
    context.directory.get_control_client().call(
        GET_STATUS, EmptyRequest()
    )  # Only the daemon reaches the sites.
    lifetime = timedelta(hours=deadline_hours)
    jobs = request_evaluations(context, round_id, site or (), lifetime=lifetime, repeat=again)
    if not detach and (open_count := sum(job.open_evaluation_request is not None for job in jobs)):
        print_stderr(
            f"Waiting for {format_count(open_count, 'site')}. Stopping this command cancels nothing."
        )
        while any(job.open_evaluation_request for job in jobs):
            time.sleep(_POLL_INTERVAL_SECONDS)
            jobs = [stored_job for job in jobs if (stored_job := reload_job(context, job))]
    if as_json:
        print_json(
            [
                EvaluationResponse(
                    round=job.round,
                    site=job.site,
                    model=job.model,
                    pending=job.open_evaluation_request is not None,
                    result=job.evaluation_result,
                    code=job.evaluation_code,
                    reason=job.evaluation_reason,
                )
                for job in jobs
            ]
        )
    else:
        _print_results(jobs)
    if not detach and not any(job.evaluation_result for job in jobs):
        raise typer.Exit(1)


def _print_results(jobs: "list[SiteJob]") -> None:
    if results := {job.site: job.evaluation_result for job in jobs if job.evaluation_result}:
        metric = next(iter(results.values())).metric.replace("_", " ").capitalize()
        print_stdout(f"{metric}, with 95% intervals that include the privacy noise:")
        rows = [
            (name, result.base.format(), result.adapted.format(), result.difference.format(signed=True))
            for name, result in results.items()
        ]
        print_table(["Site", "Base", "Adapted", "Difference"], rows)
    for job in jobs:
        if job.evaluation_reason:
            print_stdout(f"{job.site}: {job.evaluation_reason}")
