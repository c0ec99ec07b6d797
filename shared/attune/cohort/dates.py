"""Calendar dates in paths and table cells."""

import re
from contextlib import suppress
from datetime import date, timedelta

_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR = r"(?:19|20)\d\d"
MONTH_NAME_EXPRESSION = rf"(?:{'|'.join(_MONTH_NAMES)})[a-z]{{0,6}}"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"

# A regular expression without groups, to be compiled with `re.IGNORECASE`.
DATE_EXPRESSION = "|".join(
    [
        rf"{_YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])",
        *(
            rf"{_YEAR}{gap}(?:1[0-2]|0?[1-9]){gap}{_DAY}|{_DAY}{gap}{_DAY}{gap}{_YEAR}"
            for gap in ("[-./]", "_")
        ),
        rf"{_YEAR}[-_ ]?{MONTH_NAME_EXPRESSION}[-_ ]?{_DAY}|{_DAY}[-_ ]?{MONTH_NAME_EXPRESSION}[-_ ]?{_YEAR}",
    ]
)
_DATE = re.compile(rf"(?:{DATE_EXPRESSION})(?=$|\D|\d{{4}})", re.IGNORECASE)


def parse_dates(text: str) -> frozenset[date]:
    """Return each date that the start of `text` can mean: two for `01/02/2020`, none if it is not a date."""
    match = _DATE.match(text) if text else None
    if not match:
        return frozenset()
    digits = match[0]
    fields = (
        [digits[:4], digits[4:6], digits[6:]] if digits.isdigit() else re.findall(r"\d+|[a-zA-Z]+", digits)
    )
    has_month_name = fields[1].isalpha()
    if has_month_name:
        fields[1] = str(_MONTH_NAMES.index(fields[1][:3].lower()) + 1)
    first, second, third = map(int, fields)
    readings = [(first, second, third), (third, second, first)]
    dates = set()
    is_month_first_possible = not has_month_name and "." not in digits
    for year, month, day in [*readings, (third, first, second)] if is_month_first_possible else readings:
        with suppress(ValueError):
            dates.add(date(year, month, day))
    return frozenset(dates)


def parse_date_cell(cell: str) -> frozenset[date]:
    """Parse a cell of a date column, which can also hold a spreadsheet's serial day number."""
    if match := re.fullmatch(r"([2-5]\d{4})(?:[.,]\d+)?", cell):
        return frozenset({date(1899, 12, 30) + timedelta(days=int(match[1]))})
    return parse_dates(cell)
