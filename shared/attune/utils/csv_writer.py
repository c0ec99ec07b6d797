"""CSV output that is safe against spreadsheet formula injection."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from attune.utils.atomic_io import create_file_atomically


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + cell
    return cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table atomically. None becomes an empty cell, and a `.tsv` suffix selects tabs as the delimiter."""
    with create_file_atomically(path) as staged, staged.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row) for row in rows)
