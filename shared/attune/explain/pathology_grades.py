"""Reading of a table of neuropathology grades."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from attune.cohort import ids
from attune.cohort.tables import value_parsers
from attune.cohort.tables.column_detection import detect_column_roles, split_words
from attune.cohort.tables.header_detection import Table, read_table
from attune.errors import DataError, DataUnavailableError

MAX_GRADE_COLUMNS = 100
_NUMBER_PATTERN = re.compile(r"\+?(\d{1,9}[.,]?\d{0,20}|[.,]\d+)([eE][+-]?\d{1,2})?")
# Braak stages are Roman numerals and CERAD scores are words. Only the order of the values matters.
_ORDINAL_GRADES = {
    word: float(grade)
    for scale in ("0 i ii iii iv v vi", "none mild moderate severe", "absent sparse moderate frequent")
    for grade, word in enumerate(scale.split())
} | {"+": 1.0, "++": 2.0, "+++": 3.0}


@dataclass(frozen=True)
class Grades:
    """Parsed grades.

    Attributes:
        values: One column per grade, with NaN where it is unknown. The index has the level `participant`,
            and `session` and `region` if the table has those columns.
        skipped_columns: The columns that hold text instead of grades.
    """

    values: pd.DataFrame
    skipped_columns: tuple[str, ...]


def _parse_grade(cell: str) -> float | None:
    """Return NaN for an unknown grade, and None for a cell that is not a grade."""
    if cell.casefold() in _ORDINAL_GRADES:
        return _ORDINAL_GRADES[cell.casefold()]
    if value_parsers.is_unknown(cell):
        return float("nan")
    return float(cell.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(cell) else None


def _parse_column(table: Table, name: str, *, required: bool) -> list[float | None] | None:
    """Return None for a column that is mostly text. An invalid cell in a column of grades is an error."""
    column_index = table.header.index(name)
    cells = {row: cells[column_index] for row, cells in table.rows.items()}
    grades = {row: _parse_grade(cell) for row, cell in cells.items()}
    invalid_rows = [row for row, grade in grades.items() if grade is None]
    if not required and len(invalid_rows) >= sum(
        grade is not None and grade >= 0 for grade in grades.values()
    ):
        return None
    if invalid_rows:
        row = invalid_rows[0]
        raise DataError(
            f"row {row}: {name} is '{cells[row][:40]}'. Expected a grade from 0 up, or an empty cell."
        )
    return list(grades.values())


def _parse_table(table: Table, grade_columns: Sequence[str], id_column: str | None) -> Grades:
    header = [name for name in table.header if name]
    if len(set(header)) < len(header):
        raise DataError("two columns have the same name. Rename one.")
    roles = detect_column_roles(header, {"id": id_column}, labels=False)
    if "id" not in roles:
        raise DataError("there is no participant id column. Name it with --id-column.")
    keys = {"participant": roles["id"], "session": roles.get("session")}
    keys["region"] = next((name for name in header if split_words(name) in (["region"], ["roi"])), None)
    if missing := [name for name in grade_columns if name not in header]:
        raise DataError(f"there is no column '{missing[0]}'. Its columns are: {', '.join(header[:40])}.")
    names = grade_columns or [name for name in header if name not in (*roles.values(), keys["region"])]
    columns = {name: _parse_column(table, name, required=bool(grade_columns)) for name in names}
    grades = pd.DataFrame({name: column for name, column in columns.items() if column}, dtype=float)
    if not 0 < grades.shape[1] <= MAX_GRADE_COLUMNS:
        raise DataError(f"{grades.shape[1]} columns hold grades. Name 1 to {MAX_GRADE_COLUMNS} with --grade.")
    for (row, cells), has_grade in zip(table.rows.items(), grades.notna().any(axis=1), strict=True):
        if has_grade and not cells[table.header.index(roles["id"])]:
            raise DataError(f"row {row} has grades but no participant id. Repeat the id in every row.")
    levels = {
        level: [ids.normalize_id(cells[table.header.index(name)]) for cells in table.rows.values()]
        for level, name in keys.items()
        if name
    }
    groups = grades.set_index(pd.MultiIndex.from_frame(pd.DataFrame(levels))).groupby(list(levels))
    if (has_conflict := groups.nunique().gt(1).any(axis=1)).any():
        participant = has_conflict[has_conflict].index.get_level_values("participant")[0]
        raise DataError(
            f"the rows of {ids.format_participant_id(participant)} give different grades. Keep one."
        )
    return Grades(groups.first().dropna(how="all"), tuple(name for name in columns if not columns[name]))


def read_grades(
    path: Path, grade_columns: Sequence[str] = (), *, id_column: str | None = None, sheet: str | None = None
) -> Grades:
    """Read `grade_columns`. The default is every column of grades, other than the id, age and sex.

    Raises:
        DataError: The table cannot be read, or has invalid or conflicting grades.
    """
    if not path.is_file():
        raise DataUnavailableError(f"There is no table of grades at {path}.")
    table = read_table(path, id_column=id_column, sheet=sheet)
    try:
        return _parse_table(table, grade_columns, id_column)
    except DataError as error:
        raise DataError(f"{path}: {error}") from error
