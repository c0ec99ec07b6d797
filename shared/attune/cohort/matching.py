"""Give each scan the values of its own participant and visit."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property

from attune.cohort import ids
from attune.cohort.dates import parse_dates
from attune.cohort.identity import IdentifiedScan
from attune.cohort.options import DataOptions
from attune.cohort.participants import Participants, find_conflicts, get_known_sex, merge_rows
from attune.cohort.records import Problem, Scan
from attune.cohort.sources import Exclusion, create_exclusion_problem
from attune.cohort.table_selection import CohortTables
from attune.cohort.tables.column_detection import is_baseline_column, is_sex_column
from attune.cohort.visits import VisitMatcher, is_baseline_visit

# One row cannot give the age or the diagnosis of scans that are further apart than this.
_MAX_SHARED_ROW_DAYS = 366
_VISIT_FIELDS = ("age", "label")


def create_no_scan_problem(row: Scan) -> Problem:
    return Problem("no_scan", f"{row.participant_id} {row.session_id or ''}".strip(), "The row has no scan.")


def _count_visits(scans: Sequence[IdentifiedScan]) -> int:
    """Count the visits of one participant. Scans without a session or a date differ unless they are runs."""
    if len(scans) == 1:
        return 1
    return len(
        {s.session_id or s.dates or re.sub(r"_(run|acq)-[^_]+", "", s.source.relative_path) for s in scans}
    )


def _find_known_fields(rows: Sequence[Scan]) -> set[str]:
    """Return the names of the fields and columns, other than the sex, for which some row has a value."""
    names = {name for row in rows for name in row.columns}
    return names | {name for name in _VISIT_FIELDS if any(getattr(row, name) for row in rows)}


def _remove_fields(row: Scan, names: Collection[str]) -> Scan:
    return replace(
        row,
        age=None if "age" in names else row.age,
        label=None if "label" in names else row.label,
        columns={name: value for name, value in row.columns.items() if name not in names},
    )


@dataclass(frozen=True)
class _Participant:
    """A summary of one participant's scans."""

    visit_count: int
    # The earliest reading of each scan's date, in ascending order.
    dates: Sequence[date]

    def is_baseline(self, scan: IdentifiedScan, session_id: str | None) -> bool:
        """Return whether `scan` is of the first visit, by its session's name or else by its date."""
        if session_id and not parse_dates(ids.normalize_id(session_id)):
            return is_baseline_visit(session_id)
        return not scan.dates or min(scan.dates) == self.dates[0]


@dataclass(frozen=True)
class _VisitTable:
    """One participant's part of a table of visits."""

    # None if the participant's sessions file is unreadable.
    table: Participants | None
    rows: Sequence[Scan]
    # The fields and columns that the table gives for each visit.
    varying_fields: set[str]
    has_conflict: bool


@dataclass
class _Values:
    """A scan's values, and those that were withheld because they can be of another visit."""

    row: Scan
    withheld_fields: set[str] = field(default_factory=set)
    reason: str | None = None

    def withhold(self, names: Collection[str], reason: str) -> None:
        if known_names := _find_known_fields([self.row]).intersection(names):
            self.row = _remove_fields(self.row, known_names)
            self.withheld_fields |= known_names
            self.reason = self.reason or reason


class _Matcher:
    def __init__(self, tables: CohortTables, options: DataOptions) -> None:
        self._tables = tables
        self.problems: list[Problem] = []
        self._matched_row_ids: set[int] = set()
        table = tables.participants
        # A column such as age_bl describes the first visit, unless the user names it for all of them.
        named_columns = {"age": options.age_column, "label": options.label_column}
        self._baseline_fields = {
            role
            for role, name in named_columns.items()
            if table and not name and is_baseline_column(table.roles.get(role, ""))
        }
        self._varying_fields = {"age"} if is_sex_column(tables.roles.get("label", "")) else set(_VISIT_FIELDS)
        self._root_visit_fields = _find_known_fields(tables.visits.rows) if tables.visits else set()

    @cached_property
    def _unpadded_index(self) -> ids.IdIndex:
        rows = self._tables.participants.rows if self._tables.participants else ()
        return ids.IdIndex(ids.normalize_id(row.participant_id).lstrip("0") for row in rows)

    def _report_no_row(self, scan: IdentifiedScan) -> None:
        message = f"The table has no row for {scan.participant_id}, so its values are unknown."
        if match := self._unpadded_index.find_prefix(ids.normalize_id(scan.participant_id).lstrip("0")):
            message += f" It has an id like {match[0]}: were leading zeros lost? Store ids as text."
        self.problems.append(Problem("no_row", str(scan.source.path), message))

    def _find_visit(
        self, table: Participants, rows: Sequence[Scan], scan: IdentifiedScan, participant: _Participant
    ) -> Scan | None:
        visit_rows = VisitMatcher(table).find_rows(scan, rows, is_only_visit=participant.visit_count == 1)
        if len(visit_rows) > 1 and find_conflicts(visit_rows, _VISIT_FIELDS):
            return None
        self._matched_row_ids.update(map(id, visit_rows))
        return merge_rows(visit_rows) if visit_rows else None

    def _read_participant_table(self, scan: IdentifiedScan, participant: _Participant) -> _Values | None:
        table = self._tables.participants
        if not table or not (rows := table.rows_by_id.get(scan.participant_id)):
            return None
        row = self._find_visit(table, rows, scan, participant)
        if not row:
            row = Scan(scan.participant_id, sex=get_known_sex(rows), id_source=rows[0].id_source)
            return _Values(row, _find_known_fields(rows), f"No row of {table.path.name} names this visit")
        values = _Values(row)
        if table.is_derivative:
            return values
        if self._baseline_fields and not participant.is_baseline(scan, row.session_id or scan.session_id):
            values.withhold(self._baseline_fields, f"{table.path.name} describes the baseline visit")
        span_days = (participant.dates[-1] - participant.dates[0]).days if participant.dates else 0
        if span_days > _MAX_SHARED_ROW_DAYS and not VisitMatcher(table).is_visit_row(row):
            reason = f"{table.path.name} has one row for scans that are more than a year apart"
            values.withhold(self._varying_fields, reason)
        return values

    def _find_visit_table(self, scan: IdentifiedScan) -> _VisitTable | None:
        by_directory = self._tables.visits_by_directory
        for directory in scan.source.path.parents if by_directory else ():
            if table := by_directory.get(directory):
                return _VisitTable(
                    table, table.rows, _find_known_fields(table.rows), bool(table.conflicting_ids)
                )
            if directory in by_directory:
                return _VisitTable(None, [], self._varying_fields, has_conflict=False)
        if table := self._tables.visits:
            row_id = table.index.find_exact(scan.participant_id) or ""
            rows = table.rows_by_id.get(row_id, [])
            return _VisitTable(table, rows, self._root_visit_fields, row_id in table.conflicting_ids)
        return None

    def _apply_visit_table(
        self, values: _Values, visits: _VisitTable, scan: IdentifiedScan, participant: _Participant
    ) -> None:
        """Replace the participant's values with those of the scan's visit."""
        visit = self._find_visit(visits.table, visits.rows, scan, participant) if visits.table else None
        if participant.visit_count > 1 or len(visits.rows) > bool(visit):
            names = visits.varying_fields - (set(_VISIT_FIELDS) - self._varying_fields)
            # By convention the participant table describes the baseline, unless it repeats a later visit.
            is_unlisted_baseline = (
                not visit
                and is_baseline_visit(scan.session_id or "")
                and not any(is_baseline_visit(row.session_id or "") for row in visits.rows)
            )
            if is_unlisted_baseline:
                names -= {
                    name
                    for name in _VISIT_FIELDS
                    if getattr(values.row, name) not in [None, *(getattr(row, name) for row in visits.rows)]
                }
            reason = "The table of visits has no value for this visit"
            values.withhold(names, reason)
            if not visit and visits.rows and names:
                values.withheld_fields |= names
                values.reason = values.reason or reason
        row, visit = values.row, visit or Scan(scan.participant_id)
        values.row = replace(
            row,
            session_id=visit.session_id or row.session_id,
            age=visit.age or row.age,
            sex=get_known_sex([visit, row, *visits.rows]),
            label=visit.label or row.label,
            date=visit.date or row.date,
            columns={**row.columns, **visit.columns},
        )

    def match_scan(self, scan: IdentifiedScan, participant: _Participant) -> Scan | None:
        """Return `scan` with its values, or None if it is left out."""
        table, visits = self._tables.participants, self._find_visit_table(scan)
        if (table and scan.participant_id in table.conflicting_ids) or (visits and visits.has_conflict):
            exclusion = Exclusion(
                "conflict", f"The rows of {scan.participant_id} disagree, so it is left out."
            )
            self.problems.append(create_exclusion_problem(scan.create_scan(), exclusion))
            return None
        values = self._read_participant_table(scan, participant)
        if not values and visits and visits.rows:
            values = _Values(Scan(scan.participant_id))
        if not values:
            if not table:
                return scan.create_scan()
            self._report_no_row(scan)
            return replace(scan.create_scan(), id_source="unmatched")
        if visits:
            self._apply_visit_table(values, visits, scan, participant)
        if values.reason and (lost_fields := values.withheld_fields - _find_known_fields([values.row])):
            listing = " or ".join(sorted(lost_fields.intersection(_VISIT_FIELDS) or lost_fields)[:5])
            message = f"{values.reason}, so it gets no {listing}."
            self.problems.append(Problem("no_session", str(scan.source.path), message))
        row, session_id = values.row, _choose_session_id(scan, values.row)
        return scan.source.create_scan(
            row if row.session_id == session_id else replace(row, session_id=session_id)
        )

    def report_unmatched_rows(self) -> None:
        rows = self._tables.participants.rows if self._tables.participants else ()
        self.problems += (create_no_scan_problem(row) for row in rows if id(row) not in self._matched_row_ids)


def _choose_session_id(scan: IdentifiedScan, row: Scan) -> str | None:
    if not row.session_id:
        return scan.session_id
    if scan.dates and "/" in row.session_id:
        return scan.session_id or f"ses-{min(scan.dates):%Y%m%d}"
    return row.session_id


def match_scans(
    scans: Sequence[IdentifiedScan], tables: CohortTables, options: DataOptions, *, incremental: bool
) -> tuple[list[Scan], list[Problem]]:
    """Join scans with their tables. A scan gets its own visit's values, or none and a problem.

    Args:
        scans: The scans that are not excluded.
        tables: The cohort's tables.
        options: The options that the tables were read with.
        incremental: Whether a scan's session must be independent of the other scans.

    Returns:
        The scans in order, without those whose rows conflict, and the problems.
    """
    scans_by_participant = defaultdict(list)
    for scan in scans:
        scans_by_participant[scan.participant_id].append(scan)
    participants = {
        participant_id: _Participant(_count_visits(group), sorted(min(s.dates) for s in group if s.dates))
        for participant_id, group in scans_by_participant.items()
    }
    matcher, matched = _Matcher(tables, options), []
    for scan in scans:
        if result := matcher.match_scan(scan, participants[scan.participant_id]):
            matched.append(replace(result, session_id=scan.session_id) if incremental else result)
    matcher.report_unmatched_rows()
    return matched, matcher.problems
