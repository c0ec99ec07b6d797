"""`attune site`."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from attune.cli.daemon_output import format_timestamp
from attune.cli.model_options import create_command_group
from attune.cli.output import JsonFlag, print_json, print_stdout, print_table
from attune_server.cli.erasure_output import print_receipt
from attune_server.cli.options import DEFAULT_HOME, HomeOption, open_context
from attune_server.state_directory import CoordinatorDirectory

app = create_command_group("Invite, list, revoke and erase sites.")
NameArgument = Annotated[str, typer.Argument(help="The site's name: letters, digits, dots, `-` and `_`.")]


@app.command("add")
def add_site(
    name: NameArgument,
    out: Annotated[Path, typer.Option(metavar="INVITE", help="The invite file to write.")],
    valid_hours: Annotated[
        float, typer.Option(min=0, max=24 * 90, help="Hours until the invite expires.")
    ] = 168,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Write a single-use invite. It is a secret: send it to the site's operator over a secure channel.

    Example: attune site add st-marys --out st-marys.invite
    """
    from attune_server.sites import registry

    invite = registry.create_invite(open_context(home), name, out, timedelta(hours=valid_hours))
    print_stdout(f"Wrote {out}, valid until {format_timestamp(invite.expires)} UTC.")
    print_stdout(f"At {invite.site}: attune-site join {out.name} --data DATA")


@app.command("list")
def list_sites(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Show each site, and whether it is online.

    Example: attune site list
    """
    from attune.service.control_rpc import EmptyRequest
    from attune_server.control.api import LIST_SITES

    sites = CoordinatorDirectory.open(home).get_control_client().call(LIST_SITES, EmptyRequest()).root
    if as_json:
        print_json(sites)
        return
    rows = [
        (
            site.name,
            f"{site.status}, needs upgrade" if site.needs_upgrade else site.status,
            format_timestamp(site.last_seen),
            site.software,
            site.key and site.key[:16],
        )
        for site in sites
    ]
    print_table(["Site", "Status", "Last seen (UTC)", "Version", "Key"], rows)


@app.command("revoke")
def revoke_site(name: NameArgument, home: HomeOption = DEFAULT_HOME) -> None:
    """Revoke a site's access immediately, or withdraw its invite. The site keeps its models.

    Example: attune site revoke st-marys
    """
    from attune_server.sites import registry

    registry.revoke_site(open_context(home), name)
    print_stdout(f"Revoked {name}.")


@app.command("erase")
def erase_site(
    name: NameArgument,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Revoke a site, erase all that came from it, and write a signed receipt. The site keeps its models.

    Example: attune site erase st-marys
    """
    from attune_server.erasure import service as erasure_service

    context = open_context(home)
    site = context.repository.find_site(name)
    if site and not site.is_erased and not yes:
        question = f"Erase the updates, models and results of {site.name}? This cannot be undone."
        typer.confirm(question, abort=True, err=True)
    receipt = erasure_service.erase_site(context, name)
    if as_json:
        print_json(receipt)
    else:
        print_receipt(context, receipt)
