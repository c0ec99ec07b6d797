"""The `attune` command tree, and its top-level coordinator commands."""

from pathlib import Path
from typing import Annotated

import typer

from attune.cli import local_commands
from attune.cli.arguments import OutputFileOption
from attune.cli.daemon_output import (
    print_audit_log,
    print_audit_verification,
    print_check_results,
)
from attune.cli.model_options import create_command_group
from attune.cli.output import JsonFlag, print_stdout
from attune.cli.version import VersionFlag
from attune.service.logging_setup import LogFormat
from attune_server.cli import models, rounds, sites
from attune_server.cli.erasure_output import print_restored_erasures
from attune_server.cli.options import DEFAULT_HOME, HomeOption, RoundArgument, open_context
from attune_server.cli.status import show_status
from attune_server.demo.command import demo
from attune_server.state_directory import CoordinatorDirectory

_HELP_PANEL = "Coordinator"

app = create_command_group(
    "Adapt a brain-MRI classifier to each hospital, with no diagnosis labels there and no scan leaving.",
    "attune",
)
audit_app = create_command_group("Read and verify the audit log.")
app.command(rich_help_panel="Try it")(demo)
local_commands.register_commands(app)
for name, group in {"site": sites.app, "round": rounds.app, "model": models.app, "audit": audit_app}.items():
    app.add_typer(group, name=name, rich_help_panel=_HELP_PANEL)


@app.callback()
def read_global_options(version: VersionFlag = False) -> None:
    pass


@app.command(rich_help_panel=_HELP_PANEL)
def init(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="The address that sites connect to.")],
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The address to listen on, behind NAT.")
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(help="Your institution's certificate and chain.")
    ] = None,
    private_key: Annotated[Path | None, typer.Option(help="That certificate's key.")] = None,
    authority: Annotated[Path | None, typer.Option(help="The root certificate of that chain.")] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Create a federation: its keys, certificate, database and config file.

    Example: attune init --address attune.example.org:8443
    """
    from attune_server.config import CoordinatorConfig
    from attune_server.context import initialize_coordinator

    config = CoordinatorConfig(
        address=address,
        listen=listen,
        certificate=certificate and certificate.absolute(),
        private_key=private_key and private_key.absolute(),
        authority=authority and authority.absolute(),
    )
    context = initialize_coordinator(CoordinatorDirectory.at(home), config)
    print_stdout(f"Created federation {context.federation_id[:16]} in {context.directory.root}.")
    print_stdout("Next: `attune serve`, and `attune site add NAME --out INVITE` for each site.")


@app.command(rich_help_panel=_HELP_PANEL)
def serve(
    log_format: Annotated[LogFormat | None, typer.Option(help="Default: as in config.toml.")] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Run the coordinator's daemon until it is stopped. Open rounds resume.

    Example: attune serve --log-format json
    """
    directory = CoordinatorDirectory.open(home)
    from attune_server.daemon import run_daemon

    run_daemon(directory, log_format)


app.command("status", rich_help_panel=_HELP_PANEL)(show_status)


@app.command("doctor", rich_help_panel=_HELP_PANEL)
def run_doctor(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Check the certificate, port, clocks, versions, data, disk and GPU, and name each fix.

    Example: attune doctor
    """
    from attune_server.diagnostics import run_diagnostics

    print_check_results(run_diagnostics(CoordinatorDirectory.open(home)), as_json=as_json)


@app.command(rich_help_panel=_HELP_PANEL)
def rotate_certificate(home: HomeOption = DEFAULT_HOME) -> None:
    """Replace the gateway's certificate and its authority. Sites need not join again.

    Example: attune rotate-certificate
    """
    from attune_server.certificates import rotate_certificate
    from attune_server.config import CoordinatorConfig

    directory = CoordinatorDirectory.open(home)
    rotate_certificate(directory, CoordinatorConfig.load(directory.config_file))
    print_stdout("Issued a new certificate. A running daemon loads it within five seconds.")


@app.command("report", rich_help_panel=_HELP_PANEL)
def write_report(
    round_id: RoundArgument = None, *, out: OutputFileOption, home: HomeOption = DEFAULT_HOME
) -> None:
    """Write a round's HTML report: outcomes, evaluations, privacy, timeline and model card.

    Example: attune report 3 --out round-3.html
    """
    from attune_server.rounds import html_report

    round_id = html_report.write_report(open_context(home), round_id, out.absolute())
    print_stdout(f"Wrote the report on round {round_id} to {out}.")


@app.command("backup", rich_help_panel=_HELP_PANEL)
def create_backup(out: OutputFileOption, home: HomeOption = DEFAULT_HOME) -> None:
    """Write the keys, sites, rounds, models and audit log to one file. The daemon may be running.

    Example: attune backup --out attune-monday.zip
    """
    from attune_server import backup

    backup.create_backup(open_context(home), out.absolute())
    print_stdout(f"Wrote {out}. It contains the federation's private keys, unencrypted: store it securely.")


@app.command("restore", rich_help_panel=_HELP_PANEL)
def restore_backup(
    backup_file: Annotated[Path, typer.Argument(metavar="BACKUP", help="A file that `attune backup` wrote.")],
    receipts: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="An erasure receipt, or a directory of them, to apply. Repeatable."
        ),
    ] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Restore a backup into a new state directory. Sites reconnect without joining again.

    A site whose erasure receipt is in the backup's directory, or in --receipts, is erased again.

    Example: attune restore attune-monday.zip
    """
    from attune_server import backup

    context = backup.restore_backup(backup_file.absolute(), CoordinatorDirectory.at(home), receipts or ())
    site_names = [site.name for site in context.repository.list_enrolled_sites()]
    print_stdout(
        f"Restored {context.directory.root}, up to round {context.repository.get_latest_round_id()}."
    )
    print_stdout(
        f"Enrolled: {', '.join(site_names) or 'no site'}. Revoke again any that you have revoked since."
    )
    print_restored_erasures(context)


@audit_app.command("show")
def show_audit_log(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """List every recorded event.

    Example: attune audit show --json
    """
    print_audit_log(CoordinatorDirectory.open(home), only=None, as_json=as_json)


@audit_app.command("verify")
def verify_audit_log(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Check that no entry was changed, moved or removed.

    Example: attune audit verify
    """
    print_audit_verification(CoordinatorDirectory.open(home), as_json=as_json)
