"""`pacs gather` and `pacs worklist`."""

from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from attune.cli.model_options import create_command_group
from attune.cli.output import JsonFlag, print_json, print_stdout, print_table, show_progress
from attune.utils.clock import get_utc_now
from attune.utils.text import format_count
from attune_site.cli.options import DEFAULT_HOME, HomeOption
from attune_site.state_directory import SiteDirectory

_MAX_PRINTED_ROWS = 20
_DATE_FORMATS = ["%Y-%m-%d"]

pacs_group = create_command_group("Gather a cohort from the PACS, and list the studies that it has sent.")


@pacs_group.command("gather")
def gather_cohort(
    directory: Annotated[Path, typer.Argument(help="A new or empty directory, or that of an earlier run.")],
    since: Annotated[
        datetime, typer.Option(formats=_DATE_FORMATS, metavar="DATE", help="The first study date.")
    ],
    until: Annotated[
        datetime | None, typer.Option(formats=_DATE_FORMATS, metavar="DATE", help="The last. Default: today.")
    ] = None,
    description: Annotated[
        str | None, typer.Option(help="The study description, with the wildcards * and ?.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Stop at this many patients.")] = 100,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the matching studies.")] = False,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Retrieve the T1 series of each patient's latest MR study. Repeat the command to resume.

    Example: attune-site pacs gather /data/cohort --since 2026-01-01 --description "*BRAIN*"
    """
    site_directory = SiteDirectory.open(home)
    from attune_site.config import load_site_config
    from attune_site.pacs.cohort_retrieval import RetrievalSummary, find_studies, retrieve_cohort

    config = load_site_config(site_directory)
    matches = find_studies(config, since.date(), (until or get_utc_now().astimezone()).date(), description)
    summary = RetrievalSummary(len(matches))
    if matches and not dry_run:
        with show_progress() as progress:
            summary = retrieve_cohort(site_directory, config, matches, directory, limit, progress)
    if as_json:
        print_json(vars(summary))
    else:
        print_stdout(f"Found {format_count(summary.matched, 'MR study', 'MR studies')}.")
        for code, count in summary.unusable.items():
            print_stdout(f"Left out {count}: {code}.")
        if summary.failed:
            print_stdout(f"The PACS failed to send {summary.failed}. Repeat the command to retry.")
        if count := summary.retrieved + summary.already_present:
            print_stdout(
                f"Retrieved {summary.retrieved}; {directory} now has {format_count(count, 'patient')}."
            )
            print_stdout(f'To adapt on them, set data = "{directory.absolute()}" in config.toml.')
    if summary.failed:
        raise typer.Exit(1)


@pacs_group.command("worklist")
def show_worklist(
    out: Annotated[Path | None, typer.Option(help="Write every row to this .csv or .html file.")] = None,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """List the received studies with each model's result, the latest first.

    Example: attune-site pacs worklist --out worklist.html
    """
    site_directory = SiteDirectory.open(home)
    from attune_site.pacs.study_store import StudyStore
    from attune_site.pacs.worklist import build_worklist, export_worklist

    rows = build_worklist(StudyStore(site_directory))
    if out:
        export_worklist(site_directory, out, rows)
    if as_json:
        print_json(list(map(asdict, rows)))
    elif out:
        print_stdout(f"Wrote {format_count(len(rows), 'row')} to {out}.")
    elif not rows:
        print_stdout("No study has been received.")
    else:
        print_table(
            ["Accession", "Date", "Scanner", "Model", "Status", "Result", "Delivery"],
            (
                [
                    row.accession_number,
                    row.study_date,
                    row.scanner,
                    row.model,
                    row.status,
                    row.summary,
                    row.delivery,
                ]
                for row in rows[:_MAX_PRINTED_ROWS]
            ),
        )
        if len(rows) > _MAX_PRINTED_ROWS:
            print_stdout(
                f"The latest {_MAX_PRINTED_ROWS} of {len(rows)} rows. --out FILE writes all of them."
            )
