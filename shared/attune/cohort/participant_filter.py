"""Excludes participants from every cohort that is loaded in a context, as a site does after an erasure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from attune.cohort.records import Cohort, Problem

_IS_EXCLUDED: ContextVar[Callable[[str], bool] | None] = ContextVar("is_excluded", default=None)


@contextmanager
def exclude_participants(is_excluded: Callable[[str], bool]) -> Iterator[None]:
    """Make `load_cohort` drop each scan whose participant id satisfies `is_excluded`, in this thread."""
    token = _IS_EXCLUDED.set(is_excluded)
    try:
        yield
    finally:
        _IS_EXCLUDED.reset(token)


def apply_participant_filter(cohort: Cohort) -> Cohort:
    """Replace the excluded participants' scans and problems with one notice that contains no id."""
    if (is_excluded := _IS_EXCLUDED.get()) is None:
        return cohort
    scans = tuple(scan for scan in cohort.scans if not is_excluded(scan.participant_id))
    problems = tuple(
        problem
        for problem in cohort.problems
        if not (problem.scan and is_excluded(problem.scan.participant_id))
    )
    if count := len(cohort.scans) - len(scans):
        message = f"Scans left out: {count}. Remove them from the data."
        problems = (Problem("erased", "Erased participants", message), *problems)
    return replace(cohort, scans=scans, problems=problems)
