"""Parse a label column of numbers, such as a cognitive score or the age."""

import re
from collections.abc import Sequence

from attune.cohort.tables import value_parsers
from attune.errors import DataError

# With more distinct numbers than this, a column is a measurement and not a set of class codes.
_MAX_CODE_COUNT = 10
# With more distinct negative integers than this, they are values and not codes for a missing value.
_MAX_NEGATIVE_CODE_COUNT = 3
_NUMBER = re.compile(r"[+-]?(?:\d{1,30}(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d{1,2})?", re.IGNORECASE)
_AGE_WITH_UNIT = re.compile(r"[\d.,]+ ?[a-z]*", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_POSITIVE_CODES = (88, 99, 888, 999, 8888, 9999)
_NEGATIVE_CODES = (-99, -999, -9999)
_MISSING_NUMBER = re.compile(r"N\.?A|NAN|NULL")


def _parse_number(cell: str) -> float | None:
    text = cell.replace("\N{MINUS SIGN}", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _format_number(value: float | None) -> str | None:
    return None if value is None else f"{value + 0.0:.10g}"


def _find_missing_codes(values: set[float]) -> set[float]:
    """Return the usual codes for a missing value that cannot be on the scale of the other `values`."""
    negatives = {value for value in values if value < 0}.difference(_NEGATIVE_CODES)
    is_signed = len(negatives) > _MAX_NEGATIVE_CODE_COUNT or not all(map(float.is_integer, negatives))
    limit = 1.5 * max(values.difference(_POSITIVE_CODES))
    codes: set[float] = {*_NEGATIVE_CODES, *(code for code in _POSITIVE_CODES if code > limit)}
    return codes if is_signed else codes | negatives


def is_mostly_ages(cells: Sequence[str]) -> bool:
    """Return whether most known cells are single ages, and not classes such as `20-25` or `young`."""
    known_cells = [cell for cell in cells if not value_parsers.is_unknown(cell)]
    return sum(bool(_AGE_WITH_UNIT.fullmatch(cell)) for cell in known_cells) > len(known_cells) / 2


def parse_age_labels(cells: Sequence[str], column: str, unit: str | None) -> list[str | None]:
    """Return each age in years, as text."""
    ages = value_parsers.parse_ages(cells, column, unit)
    return [_format_number(age and round(age, 4)) for age in ages]


def parse_label_column(cells: Sequence[str], column: str) -> list[str | None]:
    """Parse a column of class names, of class codes or of measurements. A measurement has a decimal point.

    Raises:
        DataError: The commas in measurements could be thousands separators.
    """
    numbers = {cell: number for cell in set(cells) if (number := _parse_number(cell)) is not None}
    text_count = sum(cell not in numbers and not value_parsers.is_unknown(cell) for cell in cells)
    values = set(numbers.values())
    if len(values) <= _MAX_CODE_COUNT or text_count > len(cells) / 4:
        labels = value_parsers.parse_labels(cells)
        if text_count or not values:
            return labels
        return [None if _MISSING_NUMBER.fullmatch(label or "") else label for label in labels]
    comma_cells = sorted(cell for cell in numbers if "," in cell)
    if comma_cells and all(map(_THOUSANDS.fullmatch, comma_cells)):
        raise DataError(
            f"'{column}' holds '{comma_cells[0]}', whose comma could separate thousands or decimals. "
            "Write the numbers with a decimal point and no thousands separator."
        )
    codes = _find_missing_codes(values)
    return [None if numbers.get(cell) in codes else _format_number(numbers.get(cell)) for cell in cells]
