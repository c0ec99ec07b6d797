"""`run`, `status`, `approve` and `doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from attune.cli.daemon_output import format_timestamp, print_check_results
from attune.cli.output import JsonFlag, print_json, print_stdout
from attune.service.logging_setup import LogFormat
from attune_site.cli.model_commands import print_model_status
from attune_site.cli.options import DEFAULT_HOME, HomeOption
from attune_site.state_directory import SiteDirectory

if TYPE_CHECKING:
    from attune_site.control.api import JobStatus

_PHASE_DESCRIPTIONS = {
    "idle": "cancelled",
    "needs_model": "receiving the model",
    "job_approval": "the job awaits approval",
    "result_approval": "the result awaits approval",
    "adapted": "adapted; the coordinator is refitting the head",
}


def run_daemon(
    log_format: Annotated[LogFormat | None, typer.Option(help="Default: as in config.toml.")] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Run the site's daemon until it is stopped. It needs no inbound port, unless `pacs` is set.

    Example: attune-site run
    """
    site_directory = SiteDirectory.open(home)
    from attune_site import daemon

    daemon.run_daemon(site_directory, log_format)


def show_status(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Show the connection, the privacy budget, the active models and the latest job.

    Example: attune-site status
    """
    from attune_site.control import client
    from attune_site.formatting import format_budget

    site_directory = SiteDirectory.open(home)
    status = client.fetch_status(site_directory)
    if as_json:
        print_json(status.model_dump(mode="json"))
        return
    print_stdout(
        f"Site {status.site}, coordinator {status.coordinator}: {status.connection_error or 'connected'}"
    )
    if status.privacy:
        print_stdout(f"Privacy budget: {format_budget(status.privacy)}")
    if not status.models:
        print_stdout("Active model: none yet")
    for model in status.models:
        print_model_status(model)
    if status.round_request:
        print_stdout(f"A round was requested at {format_timestamp(status.round_request.time)} UTC.")
    if status.config_error:
        print_stdout(f"Jobs are paused until the config file is fixed. {status.config_error}")
    if status.advice:
        print_stdout(status.advice)
    if status.job:
        _print_job(status.job)
        if not status.config_error:  # without a policy, the pending result is not shown
            client.record_shown_job(site_directory, status.job)


def _print_job(job: "JobStatus") -> None:
    from attune_site.formatting import format_protection

    percent = f", {job.percent}%" if job.percent else ""
    print_stdout(f"Round {job.round}: {_PHASE_DESCRIPTIONS.get(job.phase, job.phase)}{percent}")
    print_stdout(
        f"  Base model {job.base} ({job.base_bytes / 1e6:.1f} MB), settings {job.settings.model_dump_json()}"
    )
    if job.columns:
        print_stdout(f"  Columns read: {', '.join(job.columns)}")
    if job.protection:
        print_stdout(f"  Update: {format_protection(job.protection)}")
    if job.acceptance and (estimate := job.acceptance.estimated_accuracy):
        interval = f"90% interval {estimate.low:.2f} to {estimate.high:.2f}"
        print_stdout(f"  Estimated balanced accuracy: {estimate.value:.2f} ({interval})")
    if job.pause_reason:
        print_stdout(f"  Paused: {job.pause_reason}")
    if job.detail or job.code:
        print_stdout(f"  Reason: {job.detail or job.code}")
    if job.would_send:
        print_stdout(f"  Would send the update in {job.would_send.encoder}")
        for name, values in (job.would_send.values or {}).items():
            print_stdout(f"    {name}: {values}")
        if job.would_send.summary:
            print_stdout(f"  Would send the summary: {job.would_send.summary.model_dump_json()}")
    if job.phase.endswith("approval"):
        print_stdout(f"Run `attune-site approve {job.round}`, or add --decline to refuse.")


def decide_approval(
    round_number: Annotated[
        int | None, typer.Argument(metavar="[ROUND]", help="Default: what `status` last showed.")
    ] = None,
    decline: Annotated[bool, typer.Option("--decline", help="Refuse, which ends this site's job.")] = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Allow a waiting job to run, or a waiting result to be sent. `status` shows what is waiting.

    Example: attune-site approve 3
    """
    from attune_site.control import client

    decision = client.submit_decision(SiteDirectory.open(home), round_number, approve=not decline)
    subject = decision.phase.removesuffix("_approval")
    print_stdout(f"{'Declined' if decline else 'Approved'} the {subject} of round {decision.round}.")


def request_round(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A model name. Default: any model.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Ask the coordinator for a round, for example after a scanner change.

    Example: attune-site request-round
    """
    from attune_site.erasure.withdrawal import check_membership
    from attune_site.storage.round_request import save_round_request

    site_directory = SiteDirectory.open(home)
    check_membership(site_directory)
    save_round_request(site_directory, name)
    print_stdout(
        "Requested a round. While `attune-site run` is running, it reports that until a job arrives."
    )


def run_diagnostics(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Check reachability, certificate, clock, versions, data, budget, disk and GPU, and name each fix.

    Example: attune-site doctor
    """
    from attune_site import diagnostics

    print_check_results(diagnostics.run_diagnostics(SiteDirectory.open(home)), as_json=as_json)
