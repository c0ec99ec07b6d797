"""Read a delimited text file or a workbook as grids of text cells."""

import csv
import fnmatch
import io
import re
import unicodedata
import zipfile
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from attune.errors import DataError

TEXT_SUFFIXES = (".tsv", ".csv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_BYTES = 256 * 2**20
MAX_CELLS = 10_000_000

# Terminal color codes, and control characters other than whitespace.
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f]")

Grid = list[list[str]]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES + WORKBOOK_SUFFIXES


def clean_cell(cell: object) -> str:
    """Return the cell's text without control characters, outer whitespace, formula escapes or a float's `.0`."""
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    if not text.isascii():
        text = "".join(c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    text = " ".join((text if text.isprintable() else _CONTROL_SEQUENCE.sub("", text)).split())
    if text.startswith('="') and text.endswith('"'):  # Exports use ="007" to preserve leading zeros in Excel.
        return text[2:-1]
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@", "'0")) else text


def _check_file_size(path: Path) -> None:
    byte_count = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
    if byte_count > MAX_BYTES:
        raise DataError(
            f"{path} must hold at most {MAX_BYTES >> 20} MB, got {byte_count >> 20} MB. Remove unused columns."
        )


def _check_sheet_extent(path: Path) -> None:
    """Reject a sheet whose bounding rectangle exceeds `MAX_CELLS`, because the reader allocates all of it."""
    with zipfile.ZipFile(path) as archive:
        for name in fnmatch.filter(archive.namelist(), "xl/worksheets/*.xml"):
            cells = re.findall(rb'<c [^>]*?r="([A-Z]{1,3})(\d{1,7})"[^>/]*>', archive.read(name))
            row_count = max((int(row) for _, row in cells), default=0)
            letters = max((column for column, _ in cells), key=lambda text: (len(text), text), default=b"")
            column_count = sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1]))
            if row_count * column_count > MAX_CELLS:
                raise DataError(
                    f"{path} has a sheet that extends to column {letters.decode()} and row {row_count}; the "
                    f"limit is {MAX_CELLS:,} cells. Delete stray cells, or remove unused columns."
                )


def read_workbook(path: Path) -> dict[str, Grid]:
    """Return the grid of each sheet, keyed by sheet name."""
    try:
        _check_file_size(path)
        if zipfile.is_zipfile(path):
            _check_sheet_extent(path)
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in workbook.sheet_names
            }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is not a readable workbook ({error}). Save it again.") from error
    return {name: [list(map(clean_cell, row)) for row in rows] for name, rows in sheets.items()}


def read_text(path: Path) -> str:
    _check_file_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from error


def parse_delimited_text(text: str, delimiter: str, path: Path) -> Grid:
    """Split `text` into cleaned cells. `path` is used only in error messages."""
    grid = []
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cell.count("\n") and cell.count(delimiter) >= max(len(row), 2) for cell in row[-1:]):
                raise csv.Error("a quotation mark is never closed")
            grid.append(list(map(clean_cell, row)))
    except csv.Error as error:
        raise DataError(f"{path}, row {len(grid) + 1}: {error}.") from error
    return grid
