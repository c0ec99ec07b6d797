"""`join` and `rotate-key`."""

from pathlib import Path
from typing import Annotated

import typer

import attune
from attune.cli.model_options import expand_model_options
from attune.cli.output import print_stdout
from attune_site.cli.options import DEFAULT_HOME, HomeOption
from attune_site.state_directory import SiteDirectory


@expand_model_options
def join_federation(
    invite: Annotated[Path, typer.Argument(help="The invite file from the coordinator.")],
    data: Annotated[Path, typer.Option("--data", metavar="DATA", help="This site's scans and table.")],
    options: "attune.DataOptions",
    proxy: Annotated[str | None, typer.Option(metavar="URL", help="Default: $HTTPS_PROXY.")] = None,
    proxy_authority: Annotated[
        Path | None, typer.Option(help="Root certificate of a proxy that inspects TLS.")
    ] = None,
    prevalence: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="The plausible fraction of patients, 0 to 1. Never sent."),
    ] = None,
    pacs: Annotated[
        str | None,
        typer.Option(
            metavar="AE_TITLE@HOST:PORT", help="This site's PACS. DATA may then be empty, for `pacs gather`."
        ),
    ] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Create this site's keys and enroll with the coordinator. The private keys are never sent.

    Example: attune-site join st-marys.invite --data /srv/mri/bids
    """
    from attune.federation.protocol.enrollment import Invite
    from attune_site.connection import enrollment

    site_directory = SiteDirectory.at(home)
    arguments = {
        "data": data,
        "prevalence": prevalence,
        "proxy": proxy,
        "proxy_authority": proxy_authority,
        "pacs": pacs,
    }
    overrides = {key: value for key, value in arguments.items() if value} | options.model_dump(
        exclude_defaults=True
    )
    membership = enrollment.join_federation(site_directory, Invite.read(invite), overrides)
    print_stdout(
        f"Joined federation {membership.federation[:16]} at {membership.address} as {membership.site}."
    )
    print_stdout(f"Review the policy in {site_directory.config_file}, then start `attune-site run`.")


def rotate_keys(home: HomeOption = DEFAULT_HOME) -> None:
    """Replace this site's keys. The old keys stop working immediately, and a running daemon reconnects.

    Example: attune-site rotate-key
    """
    from attune_site.config import load_site_config
    from attune_site.connection import enrollment

    site_directory = SiteDirectory.open(home)
    enrollment.rotate_keys(site_directory, load_site_config(site_directory))
    print_stdout(
        f"This site's signing key is now {site_directory.load_keys().derive_public_keys().signing[:16]}."
    )
