"""Response models that define the `--json` output of `check`."""

from pathlib import Path
from typing import Self

from attune.cohort.records import Cohort, Problem
from attune.cohort.tables.column_detection import is_sex_column
from attune.schema.record import Record


class ProblemResponse(Record):
    code: str
    subject: str
    message: str

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        return cls(code=problem.code, subject=problem.subject, message=problem.message)


class RowResponse(Record):
    participant_id: str
    session_id: str | None
    age: float | None
    sex: str | None
    label: str | None
    path: Path | None
    selection: str | None
    scanner: str | None


class CheckResponse(Record):
    rows: list[RowResponse]
    problems: list[ProblemResponse]
    skipped: list[ProblemResponse]
    table: Path | None
    columns: dict[str, str]

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        label_is_sex = is_sex_column(cohort.roles.get("label", ""))
        rows = [
            RowResponse(
                participant_id=scan.participant_id,
                session_id=scan.session_id,
                age=scan.age,
                sex=scan.label if label_is_sex else scan.sex,
                label=scan.label,
                path=scan.path,
                selection=scan.selection,
                scanner=scan.scanner,
            )
            for scan in cohort.scans
        ]
        problems = list(map(ProblemResponse.from_problem, cohort.problems))
        skipped = list(map(ProblemResponse.from_problem, cohort.skipped))
        return cls(
            rows=rows, problems=problems, skipped=skipped, table=cohort.table, columns=dict(cohort.roles)
        )
