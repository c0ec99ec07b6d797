"""Reading of an atlas's region names from a table or a lookup file."""

import re
from collections.abc import Iterator, Set
from pathlib import Path

from attune.cohort.tables import file_reader
from attune.cohort.tables.column_detection import split_words
from attune.errors import DataError, DataUnavailableError
from attune.schema.manifest import MAX_REGION_NAME_LENGTH

_MAX_HEADER_ROW = 50
# Words that identify a column, in order of priority.
_NAME_KEYWORDS = ("name", "region", "structure", "description", "label")
_NUMBER_KEYWORDS = ("index", "number", "value", "id", "label", "region", "roi")
_HEMISPHERE_KEYWORDS = {"Left": ("lh", "left"), "Right": ("rh", "right")}
# A line of a lookup file: number, name and, in FreeSurfer's format, an RGBA color.
_LOOKUP_PATTERN = re.compile(r'(\d+)[ ,;]+"?(.+?)"?(?:(?: \d+){4})?')

# The row in the file, the unparsed region number and the name.
Entries = Iterator[tuple[int, str, str]]


def _find_column(header: list[str], keywords: tuple[str, ...], excluded: int | None = None) -> int | None:
    matches = (i for word in keywords for i, cell in enumerate(header) if word in split_words(cell))
    return next((index for index in matches if index != excluded), None)


def _parse_table(grid: file_reader.Grid) -> Entries:
    """Read one column of region numbers, or one for each hemisphere."""
    for header_index, header in enumerate(grid[:_MAX_HEADER_ROW]):
        name_column = _find_column(header, _NAME_KEYWORDS)
        number_columns = {
            f"{side} ": _find_column(header, words, name_column)
            for side, words in _HEMISPHERE_KEYWORDS.items()
        }
        if None in number_columns.values():
            number_columns = {"": _find_column(header, _NUMBER_KEYWORDS, name_column)}
        if name_column is None or None in number_columns.values() or any(map(str.isdecimal, header)):
            continue
        for row, cells in enumerate(grid[header_index + 1 :], header_index + 2):
            padded = cells + [""] * len(header)
            for prefix, column in number_columns.items():
                if column is not None and cells != header and padded[column] and padded[name_column]:
                    yield row, padded[column], prefix + padded[name_column]
        return


def _parse_lookup_file(text: str) -> Entries:
    """Read a file without a header. Yield nothing unless its first line is an entry."""
    lines = [(row, file_reader.clean_cell(line[:1000])) for row, line in enumerate(text.splitlines(), 1)]
    matches = [(row, _LOOKUP_PATTERN.fullmatch(line)) for row, line in lines if line and line[0] != "#"]
    if matches and matches[0][1]:
        yield from ((row, match[1], match[2]) for row, match in matches if match)


def read_region_names(path: Path) -> dict[int, str]:
    """Return the names by region number. Raises `DataError` if there are none, or if they conflict."""
    if not path.is_file():
        raise DataUnavailableError(f"There is no table of region names at {path}.")
    if path.suffix.lower() in file_reader.WORKBOOK_SUFFIXES:
        candidates = [_parse_table(grid) for grid in file_reader.read_workbook(path).values()]
    else:
        text = file_reader.read_text(path)
        grids = (file_reader.parse_delimited_text(text, delimiter, path) for delimiter in "\t,;|")
        candidates = [*map(_parse_table, grids), _parse_lookup_file(text)]
    names: dict[int, str] = {}
    for row, cell, name in next(filter(None, map(list, candidates)), []):
        if not (number := re.fullmatch(r"(\d{1,9})([.,]0+)?", cell)):
            raise DataError(f"{path}, row {row}: '{cell[:40]}' is not a region number.")
        if names.setdefault(int(number[1]), name[:MAX_REGION_NAME_LENGTH]) != name[:MAX_REGION_NAME_LENGTH]:
            raise DataError(f"{path}, row {row}: region {number[1]} has two names. Keep one.")
    if not names:
        raise DataError(f"{path} names no region. Give a table with the columns `index` and `name`.")
    return names


def find_names_file(atlas_path: Path, numbers: Set[int]) -> Path | None:
    """Return the table with the atlas's file stem, or else a `labels` table that lists exactly `numbers`."""
    atlas_stem = re.sub(r"(?i)\.(nii|nii\.gz|mgz|hdr|img)$", "", atlas_path.name)
    for stem in (atlas_stem, "labels"):
        for suffix in file_reader.TEXT_SUFFIXES:
            path = atlas_path.with_name(stem + suffix)
            if path.is_file() and (stem == atlas_stem or _lists_regions(path, numbers)):
                return path
    return None


def _lists_regions(path: Path, numbers: Set[int]) -> bool:
    try:
        return read_region_names(path).keys() - {0} == numbers
    except DataError:  # the file may be unrelated to any atlas
        return False
