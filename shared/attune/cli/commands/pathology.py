"""The `pathology` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from attune.cli.arguments import OutputDirectoryOption
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout, print_table
from attune.utils.text import format_count

_MAX_ROWS_SHOWN = 10


def pathology(
    explained: Annotated[
        Path, typer.Argument(help="The directory that `explain` wrote, or its regions.csv.")
    ],
    table: Annotated[
        Path, typer.Argument(help="Grades: a row for each participant, or each sampled region.")
    ],
    out: OutputDirectoryOption,
    label: Annotated[
        str | None,
        typer.Option(
            "--class", help="The class whose scores to use (default: the only one besides the control class)."
        ),
    ] = None,
    control_class: Annotated[
        str | None, typer.Option(help="The healthy class (default: the model's, or one with a usual name).")
    ] = None,
    grade_columns: Annotated[
        list[str] | None, typer.Option("--grade", help="A column of grades; repeat for more (default: all).")
    ] = None,
    score: Annotated[
        Literal["shap", "attention"], typer.Option(help="The map whose scores to use.")
    ] = "shap",
    id_column: Annotated[str | None, typer.Option(help="Column with the participant id.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet to read, if there are several.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Correlate each region's scores with pathology grades, and draw a heat map.

    Example: attune pathology why autopsy.csv --class AD --out pathology
    """
    from attune.cli.analysis_responses import CorrelationResponse, PathologyResponse
    from attune.explain.pathology_grades import read_grades
    from attune.workflows.pathology import PAGE_FILE_NAME, correlate_pathology

    grades = read_grades(table, grade_columns or (), id_column=id_column, sheet=sheet)
    result = correlate_pathology(
        explained, grades, out, label=label, control_class=control_class, score_kind=score
    )
    if grades.skipped_columns:
        print_stderr(f"These columns hold no grades: {', '.join(grades.skipped_columns)}.")
    if result.unmatched_ids:
        examples = ", ".join(result.unmatched_ids[:_MAX_ROWS_SHOWN])
        print_stderr(
            f"No scores for {format_count(len(result.unmatched_ids), 'graded participant')}: {examples}."
        )
    tests = list(map(CorrelationResponse.model_validate, result.table.to_dict("records")))
    if as_json:
        count = result.participant_count
        print_json(PathologyResponse(out=out, label=result.label, participants=count, correlations=tests))
        return
    rows = [
        (t.name, t.grade, t.participants, f"{t.rho:.2f}", f"{t.low:.2f} to {t.high:.2f}", f"{t.q:.2g}")
        for t in tests[:_MAX_ROWS_SHOWN]
    ]
    print_table(["Region", "Grade", "Participants", "Spearman", "95% interval", "q"], rows)
    print_stdout(
        f"Wrote {format_count(len(tests), 'correlation')} for {result.label}. Open {out / PAGE_FILE_NAME}"
    )
