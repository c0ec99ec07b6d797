"""Locate the header and the data rows of a table within a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from attune.cohort.tables import file_reader
from attune.cohort.tables.column_detection import score_header
from attune.errors import DataError, format_error

_MAX_HEADER_ROW = 50
_SIDECAR_ADAPTER = TypeAdapter(dict[str, object])


class NoHeaderError(DataError):
    """The file is readable, but is not a table of participants."""

    def __init__(self, message: str, first_cells: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.first_cells = first_cells


class ColumnMetadata(BaseModel):
    """A column's entry in a BIDS sidecar. `preprocess` writes `AttuneRole` and `AttuneCopied`."""

    units: str = Field("", alias="Units")
    levels: dict[str, str | dict[str, str]] = Field({}, alias="Levels")
    role: str | None = Field(None, alias="AttuneRole")
    is_copied: bool = Field(False, alias="AttuneCopied")

    @property
    def is_written_by_attune(self) -> bool:
        return self.is_copied or bool(self.role)

    def get_level_descriptions(self) -> dict[str, str]:
        return {k: v if isinstance(v, str) else v.get("Description", "") for k, v in self.levels.items()}


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    # Cells keyed by 1-based row number, as a spreadsheet shows it.
    rows: dict[int, list[str]]

    def read_metadata(self) -> dict[str, ColumnMetadata]:
        """Read the JSON sidecar. A BIDS sessions file also inherits the dataset's `sessions.json`."""
        metadata = _read_sidecar(self.path.with_suffix(".json"))
        if self.path.name.endswith("_sessions.tsv"):
            return _read_sidecar(self.path.absolute().parent.parent / "sessions.json") | metadata
        return metadata


def _read_sidecar(path: Path) -> dict[str, ColumnMetadata]:
    if not path.is_file():
        return {}
    try:
        entries = _SIDECAR_ADAPTER.validate_json(file_reader.read_text(path))
    except ValidationError as error:
        raise DataError(f"{path} is not a BIDS sidecar: {format_error(error)}") from error
    return {name: metadata for name, entry in entries.items() if (metadata := _parse_metadata(entry))}


def _parse_metadata(entry: object) -> ColumnMetadata | None:
    try:
        return ColumnMetadata.model_validate(entry)
    except ValidationError:
        return None


def _find_header(grid: file_reader.Grid, id_column: str | None) -> tuple[int, int]:
    """Return the score and the index of the first row that names the most roles."""
    scores = [score_header(row, id_column) for row in grid[:_MAX_HEADER_ROW]] or [0]
    return max(scores), scores.index(max(scores))


def _read_delimited(path: Path, id_column: str | None) -> file_reader.Grid:
    text = file_reader.read_text(path)
    first_lines = [line[:20_000] for line in text.split("\n", _MAX_HEADER_ROW)[:_MAX_HEADER_ROW]]

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        grid = [
            [file_reader.clean_cell(cell).strip('"') for cell in line.split(delimiter)]
            for line in first_lines
        ]
        score, header_index = _find_header(grid, id_column)
        return score, len(grid[header_index])

    return file_reader.parse_delimited_text(text, max("\t,;|", key=score_delimiter), path)


def _read_sheet(path: Path, id_column: str | None, sheet: str | None) -> file_reader.Grid:
    workbook = file_reader.read_workbook(path)
    if sheet:
        if sheet not in workbook:
            raise DataError(f"{path} has no sheet '{sheet}'. Its sheets are: {', '.join(workbook)}.")
        return workbook[sheet]
    scores = {name: _find_header(grid, id_column)[0] for name, grid in workbook.items()}
    table_sheets = [name for name in workbook if scores[name] > 1] or [
        name for name in workbook if scores[name]
    ]
    if len(table_sheets) > 1:
        raise DataError(f"{path} has several tables: {', '.join(table_sheets)}. Choose one with --sheet.")
    return workbook[table_sheets[0]] if table_sheets else next(iter(workbook.values()), [])


def read_table(path: Path, *, id_column: str | None = None, sheet: str | None = None) -> Table:
    """Read a delimited text file or one sheet of a workbook.

    Args:
        path: The file.
        id_column: The name of the id column, if it is not a standard one.
        sheet: The sheet to read, if the workbook has several tables.

    Returns:
        The header and the non-empty rows below it, padded to the header's length.

    Raises:
        NoHeaderError: No row names an id or a path column.
        DataError: The file is malformed or too large, or the sheet is missing or ambiguous.
    """
    is_workbook = path.suffix.lower() in file_reader.WORKBOOK_SUFFIXES
    grid = _read_sheet(path, id_column, sheet) if is_workbook else _read_delimited(path, id_column)
    score, header_index = _find_header(grid, id_column)
    if not score:
        first_cells = max(grid[:5], key=lambda row: sum(map(bool, row)), default=[])
        if not any(first_cells):
            raise NoHeaderError(f"{path} is empty.")
        cause = f"no column '{id_column}'" if id_column else "no participant id column"
        listing = ", ".join(first_cells[:20])[:300]
        raise NoHeaderError(f"{path} has {cause} among: {listing}. Name it with --id-column.", first_cells)
    header = grid[header_index]
    rows = {
        n: row
        for n, row in enumerate(grid[header_index + 1 :], header_index + 2)
        if any(row) and row != header
    }
    column_count = max(index for index, name in enumerate(header) if name) + 1
    for number, row in rows.items():
        if not is_workbook and any(row[len(header) :]):
            raise DataError(
                f"{path}, row {number}: {len(row)} cells under {len(header)} column names. "
                "Name every column, and quote any value that contains the delimiter."
            )
    return Table(
        path,
        header[:column_count],
        {n: (row + [""] * column_count)[:column_count] for n, row in rows.items()},
    )
