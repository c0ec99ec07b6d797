"""The order of one participant's visits."""

import re
from typing import Any

from attune.cohort.records import Scan
from attune.cohort.visits import is_baseline_visit


def _compare_values(first: Any, second: Any) -> int:
    return 0 if first is None or second is None else int(first > second) - int(first < second)


def _compare_sessions(first: str, second: str) -> int:
    """Compare names that differ only in their numbers, as `m06` and `m12` do, or else a baseline with another."""
    first_parts, second_parts = re.split(r"([0-9]+)", first), re.split(r"([0-9]+)", second)
    if first_parts[::2] == second_parts[::2]:
        return _compare_values(list(map(int, first_parts[1::2])), list(map(int, second_parts[1::2])))
    return is_baseline_visit(second) - is_baseline_visit(first)


def compare_visits(first: Scan, second: Scan) -> int:
    """Return −1 if `first` is earlier, 1 if it is later, and 0 if date, age and session do not tell."""
    if first.date and second.date:
        return _compare_values(first.date, second.date)
    has_sessions = first.session_id and second.session_id
    return _compare_values(first.age, second.age) or (
        _compare_sessions(str(first.session_id), str(second.session_id)) if has_sessions else 0
    )
