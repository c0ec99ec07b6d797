"""`attune status`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attune.cli.daemon_output import format_timestamp
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout, print_table
from attune.utils.clock import get_utc_now
from attune_server.cli.options import DEFAULT_HOME, HomeOption
from attune_server.state_directory import CoordinatorDirectory

if TYPE_CHECKING:
    from attune_server.control.api import SiteOverview, StatusResponse


def show_status(
    out: Annotated[Path | None, typer.Option(metavar="PAGE", help="Also write it as an HTML page.")] = None,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show the daemon's state, and each site's models, last outcome, drift, privacy budget and version.

    Example: attune status --out federation.html
    """
    from attune.service.control_rpc import EmptyRequest
    from attune_server.control.api import GET_STATUS

    directory = CoordinatorDirectory.open(home)
    status = directory.get_control_client().call(GET_STATUS, EmptyRequest())
    if out:
        write_status_page(directory, status, out.absolute())
        print_stderr(f"Wrote {out}.")
    if as_json:
        print_json(status)
    else:
        _print_status(status)


def write_status_page(directory: CoordinatorDirectory, status: "StatusResponse", output_file: Path) -> None:
    from attune_server.pages import write_audited_page

    site_names = (site.name for site in status.sites)
    write_audited_page(
        directory, output_file, "federation.html", site_names, status=status, now=get_utc_now()
    )


def _print_status(status: "StatusResponse") -> None:
    print_stdout(f"Federation {status.federation[:16]}: {'ready' if status.ready else 'starting'}")
    print_stdout(f"Sites online: {status.sites_online} of {status.sites_enrolled}")
    if status.sites_needing_upgrade:
        print_stdout(f"Upgrade needed at: {', '.join(status.sites_needing_upgrade)}")
    print_stdout(f"Open rounds: {', '.join(map(str, status.open_rounds)) or 'none'}")
    print_stdout(f"Certificate valid until: {format_timestamp(status.certificate_expires)} UTC")
    if status.sites:
        print_stdout("")
        print_table(["Site", "Status", "Version", "Last round", "ε spent"], map(_format_site, status.sites))
    model_rows = [
        (
            site.name,
            model.name,
            model.model,
            model.round,
            {True: "yes", False: "no", None: None}[model.drift],
            None if model.estimated_accuracy is None else f"{model.estimated_accuracy:.0%}",
        )
        for site in status.sites
        for model in site.models
    ]
    if model_rows:
        print_stdout("")
        print_table(["Site", "Name", "Active model", "Round", "Drift", "Est. accuracy"], model_rows)
    if notices := [f"{site.name}: {notice}" for site in status.sites for notice in site.notices]:
        print_stdout("")
        for notice in notices:
            print_stdout(notice)


def _format_site(site: "SiteOverview") -> tuple[object, ...]:
    job, budget = site.last_job, site.privacy
    return (
        site.name,
        "online" if site.online else "offline",
        site.software,
        job and f"{job.round}: {job.state}",
        budget and budget.description,
    )
