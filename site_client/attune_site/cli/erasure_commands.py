"""`erase` and `leave`. Both work with or without the daemon."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from attune.cli.daemon_output import format_timestamp
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout
from attune.utils.text import format_count
from attune_site.cli.options import DEFAULT_HOME, HomeOption
from attune_site.state_directory import SiteDirectory

YesFlag = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation at a terminal.")]


def _confirm_action(question: str, *, is_confirmed: bool) -> None:
    if not is_confirmed and sys.stdin.isatty():
        typer.confirm(question, abort=True, err=True)


def erase_participant(
    participant: Annotated[str, typer.Argument(help="The id in the table, or the DICOM PatientID.")],
    results: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Also a result that was moved, or that Attune 0.1.0 wrote."),
    ] = None,
    readmit: Annotated[
        bool, typer.Option("--readmit", help="Read an erased participant's scans again, after new consent.")
    ] = False,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Erase a participant from this site's caches and results, and never read their scans again.

    Example: attune-site erase sub-007
    """
    from attune_site.erasure import participant as erasure
    from attune_site.formatting import format_erasure_counts
    from attune_site.privacy.tombstones import remove_tombstone

    site_directory = SiteDirectory.open(home)
    if readmit:
        remove_tombstone(site_directory, participant)
        print_stderr("The participant's scans will be read again.")
        return
    _confirm_action(f"Erase {participant} from the caches and results?", is_confirmed=yes)
    print_stderr("Erasing, once any running computation has finished.")
    response = erasure.erase_participant(site_directory, participant, results or ())
    if as_json:
        print_json(response)
        return
    print_stdout(f"Removed {format_erasure_counts(dict(response))}.")
    if not (response.monitored_scans or response.table_rows or response.pacs_studies):
        print_stdout(
            "No model or result has a record of this id. Check its spelling with `attune-site check`."
        )
    if response.ended_round is not None:
        print_stdout(f"The job of round {response.ended_round} included the participant, and was ended.")
    for path in response.remaining_files:
        print_stdout(f"Still contains the id, or cannot be changed: {path}")
    for path in response.missing_outputs:
        print_stdout(f"Not found: {path}. If it was moved, run this again with --results PATH.")
    print_stdout(
        "Your source data, your PACS and your backups are unchanged. Models keep their cohort's averages "
        "until a new round: run `attune-site request-round`."
    )


def leave_federation(
    yes: YesFlag = False, as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME
) -> None:
    """Leave the federation, and have the coordinator erase all that came from this site.

    Example: attune-site leave
    """
    from attune_site.erasure import withdrawal

    site_directory = SiteDirectory.open(home)
    is_confirmed = yes or withdrawal.has_left(site_directory)
    _confirm_action("Leave, and erase this site's data at the coordinator?", is_confirmed=is_confirmed)
    receipt = withdrawal.leave_federation(site_directory)
    if as_json:
        print_json(receipt)
        return
    print_stdout(
        f"Site {receipt.site} has left. At {format_timestamp(receipt.time)} UTC the coordinator erased its data "
        f"from {format_count(len(receipt.rounds), 'round')}."
    )
    for kind, copies in (("backup", receipt.backups), ("export", receipt.exports)):
        for copy in copies:
            print_stdout(
                f"Ask the coordinator to delete the {kind} {copy.file_name} of {format_timestamp(copy.time)}."
            )
    print_stdout(f"The signed receipt is {withdrawal.get_receipt_file(site_directory)}.")
    print_stdout("This site keeps its models, its audit log and its privacy ledger.")
