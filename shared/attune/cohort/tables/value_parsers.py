"""Parse ages, sexes and diagnoses from table cells."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal

from attune.cohort.tables.column_detection import split_words
from attune.errors import DataError

Sex = Literal["F", "M"]

MAX_AGE = 125
_UNITS_PER_YEAR = {"years": 1.0, "months": 12.0, "weeks": 365.25 / 7, "days": 365.25}
_UNITS = {
    word: unit
    for unit, spellings in {
        "years": ("y", "yr", "yrs", "year", "yo"),
        "months": ("m", "mo", "mos", "month"),
        "weeks": ("w", "wk", "wks", "week"),
        "days": ("d", "day"),
    }.items()
    for word in (unit, *spellings)
}
_NUMBER = r"(\d+(?:[.,]\d*)?(?:e[+-]?\d+)?|[.,]\d+)"
_AGE = re.compile(rf"(?:>=?|≥|\+)? ?{_NUMBER}(?: ?(?:[-–—]|to) ?{_NUMBER})? ?\+? ?([a-z]*)")
_SEXES: dict[str, Sex] = {"m": "M", "male": "M", "man": "M", "f": "F", "female": "F", "woman": "F"}
_NO_LABEL = re.compile(r"|#?n/a|#[a-z/0]+[!?]|[-–—.?]+|-99+([.,]0+)?", re.IGNORECASE)
_MISSING_CODE = re.compile(r"-\d+|9{2,4}|8{3,4}|UNKNOWN|MISSING|<NA>")
_NO_VALUE = re.compile(r"n\.?a\.?|nan|none|null|unknown|missing|<na>|9999?(\.0+)?", re.IGNORECASE)


@lru_cache(maxsize=4096)
def is_unknown(cell: str) -> bool:
    return bool(_NO_LABEL.fullmatch(cell) or _NO_VALUE.fullmatch(cell))


@lru_cache(maxsize=4096)
def _normalize_code(cell: str) -> str:
    """Fold case and remove the `.0` that exports append to integers."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell.strip().casefold())


def _format_examples(cells: Iterable[str]) -> str:
    return ", ".join(f"'{cell[:30]}'" for cell in sorted(set(cells))[:4])


def _parse_label(cell: str) -> str | None:
    """Return the class name in upper case, or None for `n/a` or an empty cell. `NA` and `None` are classes."""
    return None if _NO_LABEL.fullmatch(cell) else _normalize_code(cell).rstrip(".").upper()


def parse_labels(cells: Sequence[str]) -> list[str | None]:
    """Parse a column of diagnoses. Codes for a missing value, such as -4 or 999, are None."""
    labels = {cell: _parse_label(cell) for cell in set(cells)}
    classes = set(filter(None, labels.values()))
    missing_codes = set() if classes == {"-1", "1"} else set(filter(_MISSING_CODE.fullmatch, classes))
    return [None if labels[cell] in missing_codes else labels[cell] for cell in cells]


def find_time_unit(*texts: str) -> str | None:
    """Return the first unit of time in `texts`, such as a sidecar's `Units` and a column name."""
    return next((_UNITS[w] for text in texts for w in split_words(text) if w in _UNITS and len(w) > 1), None)


def parse_age(cell: str, unit: str) -> float | None:
    """Return the age in years. `unit` applies if `cell` has none."""
    match = _AGE.fullmatch(cell.casefold())
    if not match or (match[3] and match[3] not in _UNITS):
        return None
    bounds = [float(number.replace(",", ".")) for number in match.group(1, 2) if number]
    return sum(bounds) / len(bounds) / _UNITS_PER_YEAR[_UNITS.get(match[3], unit)]


def parse_ages(cells: Sequence[str], column: str, unit: str | None) -> list[float | None]:
    """Return each cell's age in years, or None if it is unknown or invalid."""
    known_cells = [cell for cell in cells if not is_unknown(cell)]
    years = {cell: parse_age(cell, unit or "years") for cell in set(known_cells)}
    out_of_range_cells = [cell for cell in known_cells if (years[cell] or 0) > MAX_AGE]
    if len(out_of_range_cells) > len(known_cells) / 2 or (
        len(set(out_of_range_cells)) > 1 and len(out_of_range_cells) > len(known_cells) / 20
    ):
        raise DataError(
            f"'{column}' holds {_format_examples(out_of_range_cells)}, which cannot be ages in {unit or 'years'}. "
            "If they are months or days, set --age-unit."
        )
    if unit not in (None, "years") and any(re.fullmatch(r"\d{1,3}[.,]\d{3}", cell) for cell in known_cells):
        raise DataError(f"'{column}' may hold thousands separators. Write the {unit} as whole numbers.")
    invalid_cells = [cell for cell in known_cells if years[cell] is None]
    if len(invalid_cells) > len(known_cells) / 2:
        raise DataError(
            f"'{column}' holds {_format_examples(invalid_cells)}, not ages. Name another with --age-column."
        )
    return [age if (age := years.get(cell)) and age <= MAX_AGE else None for cell in cells]


def parse_legend(text: str) -> dict[str, str]:
    """Return descriptions by code from a legend such as `1=M,2=F`, `M=1,F=2` or `SEX_ID (1=m, 2=f)`."""
    pairs = re.findall(r"(-?\w+) ?[=:] ?(-?\w+)", text)
    return dict((a, b) if b.casefold() in _SEXES else (b, a) for a, b in pairs)


def select_sex_codes(descriptions: Mapping[str, str]) -> dict[str, Sex]:
    sexes = {
        _normalize_code(code): _SEXES.get(description.strip().casefold())
        for code, description in descriptions.items()
    }
    return {code: sex for code, sex in sexes.items() if sex}


def parse_sexes(cells: Sequence[str], column: str, codes: Mapping[str, Sex]) -> list[Sex | None]:
    """Return each cell's sex or None. Raise `DataError` if over a quarter are codes that `codes` lacks."""
    descriptions = {**_SEXES, **codes}
    known_cells = [cell for cell in cells if not is_unknown(cell)]
    valid_codes = {*descriptions, "o", "other", "u", "x"}
    invalid_cells = [cell for cell in known_cells if _normalize_code(cell) not in valid_codes]
    if len(invalid_cells) > len(known_cells) / 4:
        raise DataError(
            f"'{column}' codes sex as {_format_examples(invalid_cells)}. Define the codes with --sex-codes, as in "
            "--sex-codes 1=M,2=F, or give its Levels in the table's JSON sidecar."
        )
    return [descriptions.get(_normalize_code(cell)) for cell in cells]
