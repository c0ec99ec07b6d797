"""The commands of `attune-site`."""

import typer

from attune.cli.daemon_output import print_audit_log, print_audit_verification
from attune.cli.model_options import create_command_group
from attune.cli.output import JsonFlag, print_stdout
from attune.cli.version import VersionFlag
from attune_site.cli import (
    daemon_commands,
    enrollment_commands,
    erasure_commands,
    inference_commands,
    model_commands,
)
from attune_site.cli.options import DEFAULT_HOME, HomeOption
from attune_site.cli.pacs_commands import pacs_group
from attune_site.state_directory import SiteDirectory

app = create_command_group(
    "Take part in a federation under this site's policy. No scan leaves this machine.", "attune-site"
)
app.command("join")(enrollment_commands.join_federation)
app.command("run")(daemon_commands.run_daemon)
app.command("status")(daemon_commands.show_status)
app.command("approve")(daemon_commands.decide_approval)
app.command("doctor")(daemon_commands.run_diagnostics)
app.command("models")(model_commands.list_models)
app.command("activate")(model_commands.activate_model)
app.command("rollback")(model_commands.roll_back_model)
app.command("request-round")(daemon_commands.request_round)
app.command("rotate-key")(enrollment_commands.rotate_keys)
app.command("erase")(erasure_commands.erase_participant)
app.command("leave")(erasure_commands.leave_federation)
for name, command in {
    "check": inference_commands.check_data,
    "predict": inference_commands.predict_scans,
    "explain": inference_commands.explain_scans,
    "watch": inference_commands.watch_directory,
    "evaluate": inference_commands.evaluate_model,
}.items():
    app.command(name, rich_help_panel="On this site's scans")(command)
audit = create_command_group("Show what this site has sent, and verify the audit log.")
app.add_typer(audit, name="audit")
model_group = create_command_group("Describe one of this site's models.")
model_group.command("show")(model_commands.show_model)
app.add_typer(model_group, name="model")
app.add_typer(pacs_group, name="pacs")


@app.callback()
def read_global_options(version: VersionFlag = False) -> None:
    pass


@audit.command("show")
def show_audit_log(
    show_all: bool = typer.Option(False, "--all", help="List every entry, with received jobs and progress."),
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Report what this site has sent, under which protection, and what was decided. --json has every field.

    Example: attune-site audit show
    """
    from attune_site.audit_report import build_audit_report

    site_directory = SiteDirectory.open(home)
    if as_json:
        print_audit_log(site_directory, only=None if show_all else "sent", as_json=True)
    else:
        print_stdout(build_audit_report(site_directory, show_all=show_all))


@audit.command("verify")
def verify_audit_log(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Check that no entry was changed, moved or removed.

    Example: attune-site audit verify
    """
    print_audit_verification(SiteDirectory.open(home), as_json=as_json)
