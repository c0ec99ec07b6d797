"""The `check` command, shared by `attune` and `attune-site`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import attune
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stdout, print_table
from attune.utils.text import format_count

if TYPE_CHECKING:
    from attune.cohort.records import Cohort, Problem, Scan

_MAX_LISTED = 10
_MAX_NAMED = 3
DATA_HELP = "A BIDS directory, a directory of scans or DICOM files, a table, or one scan."


def _summarize_role(role: str, scans: Sequence["Scan"]) -> str:
    values = [
        getattr(scan, {"id": "participant_id", "session": "session_id"}.get(role, role)) for scan in scans
    ]
    known_values = [value for value in values if value is not None]
    if role == "age":
        bounds = dict.fromkeys(f"{select(known_values):.1f}" for select in (min, max) if known_values)
        parts = [f"{' to '.join(bounds)} years"] if bounds else []
    elif role in ("sex", "label", "scanner") and len(set(known_values)) <= _MAX_LISTED:
        template = "{value} ({count})" if role == "scanner" else "{count} {value}"
        parts = [
            template.format(value=value, count=count) for value, count in Counter(known_values).most_common()
        ]
    else:
        parts = list(map(str, known_values[:1]))
        if (distinct_count := len(set(known_values))) > 1:
            parts = [f"{distinct_count} different, such as {known_values[0]}"]
    return ", ".join(
        parts + [f"{len(values) - len(known_values)} unknown"] * (len(values) > len(known_values))
    )


def print_problems(problems: Sequence["Problem"]) -> None:
    for code, count in Counter(problem.code for problem in problems).items():
        print_stdout(f"\n{code} ({count})")
        for problem in [problem for problem in problems if problem.code == code][:_MAX_LISTED]:
            print_stdout(f"  {problem.subject}: {problem.message}")
        if count > _MAX_LISTED:
            print_stdout(f"  and {count - _MAX_LISTED} more: --json lists them all")


def _print_selections(scans: Sequence["Scan"]) -> None:
    """Print each distinct choice of series or variant once, with the first scans that it applies to."""
    names_by_selection = defaultdict(list)
    for scan in scans:
        if scan.selection:
            names_by_selection[scan.selection].append(
                f"{scan.participant_id} {scan.session_id or ''}".strip()
            )
    if names_by_selection:
        print_stdout("\nSelected")
    for selection, names in list(names_by_selection.items())[:_MAX_LISTED]:
        remainder = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
        print_stdout(f"  {', '.join(names[:_MAX_NAMED])}{remainder}: {selection}")
    if len(names_by_selection) > _MAX_LISTED:
        print_stdout(f"  and {len(names_by_selection) - _MAX_LISTED} more: --json lists them all")


def _print_skipped(skipped: Sequence["Problem"]) -> None:
    if counts := Counter(problem.code for problem in skipped):
        listing = ", ".join(f"{code} ({count})" for code, count in counts.items())
        print_stdout(f"\nSkipped, with no action needed: {listing}. --json lists them all.")


def _print_cohort(cohort: "Cohort") -> None:
    noun = "scan" if all(scan.path for scan in cohort.scans) else "row"
    participants = format_count(len({scan.participant_id for scan in cohort.scans}), "participant")
    print_stdout(
        f"{format_count(len(cohort.scans), noun)} of {participants}{', already in MNI space' * cohort.preprocessed}."
    )
    roles = dict.fromkeys(["id", "age", "sex", "label"] if cohort.table else []) | dict(cohort.roles)
    for role in ("age", "sex", "scanner"):
        if not roles.get(role) and any(getattr(scan, role) for scan in cohort.scans):
            roles[role] = "(header)"
    unknown = "diagnoses" if "age" in roles or "sex" in roles else "ages, sexes and diagnoses"
    print_stdout(f"Table: {cohort.table}\n" if cohort.table else f"No table: {unknown} are unknown.")
    if roles:
        rows = [
            (role, column, column and _summarize_role(role, cohort.scans)) for role, column in roles.items()
        ]
        print_table(["Value", "Column", "Read as"], rows)
    _print_selections(cohort.scans)
    print_problems(cohort.problems)
    _print_skipped(cohort.skipped)


@expand_model_options
def check(
    data: Annotated[Path, typer.Argument(help=DATA_HELP)],
    options: "attune.DataOptions",
    json: JsonFlag = False,
) -> None:
    """Show what was found in DATA, how each column was read, and what is left out and why.

    Only headers are read; `preprocess` checks the voxels.

    Example: attune check /data/study --sex-codes 1=M,2=F
    """
    report_cohort(data, options, json=json)


def report_cohort(data: Path, options: "attune.DataOptions", *, json: bool) -> None:
    """Check the headers in `data` and print the result. Exit with status 1 if no scan is usable."""
    from attune.cohort.responses import CheckResponse
    from attune.workflows.preprocess import check_headers

    cohort = check_headers(data, options)
    if json:
        print_json(CheckResponse.from_cohort(cohort).model_dump())
    else:
        _print_cohort(cohort)
    if not cohort.scans:
        raise typer.Exit(1)
