"""Find the rows of a scan's own visit in a table, by image id, session or date."""

import re
from collections.abc import Sequence
from datetime import date

from attune.cohort import ids
from attune.cohort.dates import parse_date_cell, parse_dates
from attune.cohort.identity import ID_MARKER, IdentifiedScan
from attune.cohort.participants import Participants
from attune.cohort.records import Scan
from attune.cohort.tables.column_detection import split_words

# A participant's only row can be dated by a clinical assessment near the scan.
_MAX_VISIT_SPAN_DAYS = 90
_VISIT_LABELS = frozenset({"visit", "v", "session", "ses", "sess", "timepoint", "tp", "wave", "mr"})
_VISIT_SYNONYMS = {
    "baseline": "bl",
    "screening": "sc",
    "month": "m",
    "months": "m",
    "mo": "m",
    "year": "y",
    "followup": "fu",
}
_BASELINE_VISITS = (("bl",), ("sc",), ("pre",), ("0",), ("1",), ("m", "0"), ("d", "0"), ("y", "0"))
_IMAGE_ID = re.compile(r"(?<![^\W_])i\d{4,}(?![^\W_])")


def _normalize_visit(session_id: str, participant_id: str = "") -> tuple[str, ...]:
    """Return a key that `ses-01`, `visit1`, `V1` and `OAS2_0001_MR1` share."""
    text = ids.normalize_id(session_id)
    if participant_id:
        text = re.sub(rf"^{re.escape(ids.normalize_id(participant_id))}[\W_]", "", text)
    words = sorted((word for word in split_words(text) if word not in _VISIT_LABELS), key=str.isdigit)
    return tuple(_VISIT_SYNONYMS.get(word) or word.lstrip("0") or "0" for word in words) or (text,)


def is_baseline_visit(session_id: str) -> bool:
    return _normalize_visit(session_id) in _BASELINE_VISITS


def _contains_word(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", text))


def _get_path_text(scan: IdentifiedScan) -> str:
    return scan.source.relative_path.casefold()


def _names_session(scan: IdentifiedScan, session_id: str) -> bool:
    """Return whether the session is a word of the scan's path, outside the participant id."""
    session = ids.normalize_id(session_id)
    if not session.isdigit():
        has_id = _contains_word(session, ids.normalize_id(scan.participant_id))
        return _contains_word(_get_path_text(scan) if has_id else scan.visit_text, session)
    # Elsewhere in a name, a number is more likely a series, a run or part of a date.
    numbers = re.findall(rf"(?:^|/)(\d+)(?=/|$)|{ID_MARKER}[-_ ](\d+)(?=$|[/_ ])", scan.visit_text)
    return not scan.session_id and session.lstrip("0") in {"".join(pair).lstrip("0") for pair in numbers}


class VisitMatcher:
    def __init__(self, table: Participants) -> None:
        self._table = table

    def is_visit_row(self, row: Scan) -> bool:
        """Return whether `row` describes one visit rather than the participant."""
        return bool(row.session_id or self._table.image_id_column in row.columns or self._get_dates(row))

    def _get_dates(self, row: Scan) -> frozenset[date]:
        session = ids.normalize_id(row.session_id or "")
        return parse_dates(session) or parse_date_cell(row.columns.get(self._table.date_column, ""))

    def _has_image(self, scan: IdentifiedScan, row: Scan) -> bool:
        image_id, text = row.columns.get(self._table.image_id_column, "").casefold(), _get_path_text(scan)
        if image_id.isdigit() and _contains_word(text, f"i{image_id}"):
            return True
        is_distinctive = len(image_id) > 3 and image_id != ids.normalize_id(row.participant_id)
        return is_distinctive and _contains_word(text, image_id)

    def _match_session(self, scan: IdentifiedScan, rows: Sequence[Scan]) -> list[Scan]:
        sessions = {row.session_id for row in rows if row.session_id}
        matches: set[str | None] = set()
        if scan.session_id:
            key = _normalize_visit(scan.session_id, scan.participant_id)
            matches = {ids.IdIndex(sessions).find_exact(scan.session_id)} - {None}
            matches = matches or {s for s in sessions if _normalize_visit(s, scan.participant_id) == key}
        if not matches and not scan.is_session_declared:
            matches = {session for session in sessions if _names_session(scan, session)}
        return [row for row in rows if row.session_id in matches] if len(matches) == 1 else []

    def _contradicts(self, scan: IdentifiedScan, row: Scan) -> bool:
        """Return whether the scan and the row, which do not match, state different visits."""
        if self._table.image_id_column in row.columns and _IMAGE_ID.search(_get_path_text(scan)):
            return True
        if scan.dates and (row_dates := self._get_dates(row)):
            return all(abs(a - b).days > _MAX_VISIT_SPAN_DAYS for a in scan.dates for b in row_dates)
        is_named_by_date = not scan.is_session_declared and parse_dates(
            ids.normalize_id(scan.session_id or "")
        )
        return bool(row.session_id and scan.session_id and not is_named_by_date)

    def find_rows(self, scan: IdentifiedScan, rows: Sequence[Scan], *, is_only_visit: bool) -> list[Scan]:
        """Return the rows of the scan's visit, or none if the table does not show which they are.

        Args:
            scan: The scan.
            rows: All rows of its participant.
            is_only_visit: Whether all scans of the participant are of one visit.
        """
        if not any(map(self.is_visit_row, rows)):
            return list(rows)
        if image_rows := [row for row in rows if self._has_image(scan, row)]:
            return image_rows
        session_rows = self._match_session(scan, rows)
        date_rows = [row for row in session_rows or rows if scan.dates & self._get_dates(row)]
        if date_rows or session_rows:
            return date_rows or session_rows
        return list(rows) if is_only_visit and len(rows) == 1 and not self._contradicts(scan, rows[0]) else []
