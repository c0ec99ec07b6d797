"""Parse a table into one row for each participant and visit."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from attune.cohort import ids
from attune.cohort.dates import parse_date_cell
from attune.cohort.discovery import get_image_stem
from attune.cohort.identity import identify_scans
from attune.cohort.options import DataOptions
from attune.cohort.records import IdSource, Problem, Scan
from attune.cohort.sources import ScanSource
from attune.cohort.tables import numeric_labels, value_parsers
from attune.cohort.tables.column_detection import (
    detect_column_roles,
    find_date_column,
    find_image_id_column,
    has_column,
    is_age_column,
    is_sex_column,
    looks_like_diagnosis,
    split_words,
)
from attune.cohort.tables.header_detection import ColumnMetadata, Table
from attune.cohort.tables.value_parsers import Sex
from attune.errors import DataError

# The id cell of a separator line, a row of units or a summary row.
_NON_PARTICIPANT_ID = re.compile(
    r"[\W_]*|#?n/a|((grand |sub)?totals?|sum|mean|median|average|count):?", re.IGNORECASE
)
_UNCERTAIN_ID_SOURCES: dict[str, IdSource] = {"inferred": "inferred", "unmatched": "unmatched"}

# Cells by column name, keyed by row number.
_Rows = Mapping[int, Mapping[str, str]]


@dataclass(frozen=True)
class Participants:
    """A parsed table."""

    path: Path
    # One entry for each participant, visit and path, in the table's order.
    rows: list[Scan]
    # Participants whose rows contradict each other. They have no entry in `rows`.
    conflicting_ids: set[str]
    problems: list[Problem]
    roles: dict[str, str]
    # The keys in `Scan.columns` of the image id and of the scan's date, or "" if there is no such column.
    image_id_column: str
    date_column: str
    # Other names of each participant: BIDS labels in a derivative, and image ids.
    aliases: dict[str, str]
    # Whether `preprocess` wrote the table.
    is_derivative: bool

    @cached_property
    def index(self) -> ids.IdIndex:
        return ids.IdIndex([*(row.participant_id for row in self.rows), *self.conflicting_ids], self.aliases)

    @cached_property
    def rows_by_id(self) -> Mapping[str, list[Scan]]:
        rows_by_id = defaultdict(list)
        for row in self.rows:
            rows_by_id[row.participant_id].append(row)
        return dict(rows_by_id)

    @property
    def has_values(self) -> bool:
        return not self.roles.keys().isdisjoint(("age", "sex", "label"))


def find_conflicts(rows: Sequence[Scan], fields: Iterable[str]) -> dict[str, set[object]]:
    known_values = {name: {getattr(row, name) for row in rows} - {None} for name in fields}
    return {name: values for name, values in known_values.items() if len(values) > 1}


def _format_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def get_known_sex(rows: Iterable[Scan]) -> Sex | None:
    return next((row.sex for row in rows if row.sex), None)


def merge_rows(rows: Sequence[Scan]) -> Scan:
    """Merge rows of one visit: each value is the only one that is known, or None if they conflict."""
    if len(rows) == 1:
        return rows[0]
    ages, labels = {row.age for row in rows} - {None}, {row.label for row in rows} - {None}
    columns = {name: value for row in rows for name, value in row.columns.items()}
    return replace(
        rows[0],
        age=ages.pop() if len(ages) == 1 else None,
        sex=get_known_sex(rows),
        label=labels.pop() if len(labels) == 1 else None,
        columns={n: v for n, v in columns.items() if all(row.columns.get(n, v) == v for row in rows)},
    )


def _parse_sex_column(
    cells: list[str], column: str, metadata: ColumnMetadata, options: DataOptions
) -> list[Sex | None]:
    option_codes = value_parsers.select_sex_codes(value_parsers.parse_legend(options.sex_codes or ""))
    if options.sex_codes and not option_codes:
        raise DataError(f"--sex-codes must have the form 1=M,2=F, got '{options.sex_codes}'.")
    table_codes = value_parsers.select_sex_codes(
        value_parsers.parse_legend(column) | metadata.get_level_descriptions()
    )
    return value_parsers.parse_sexes(cells, column, option_codes or table_codes)


def _infer_ids(paths: Sequence[str], root: Path) -> list[tuple[str, IdSource]]:
    """Infer the participant of each row of a table that has paths but no id column."""
    sources = []
    for path in map(PurePosixPath, paths):
        names = (*path.parts[:-1], get_image_stem(path.name) or path.name)
        sources.append(ScanSource(root / path, str(path), names))
    return [(scan.participant_id, scan.id_source) for scan in identify_scans(sources, root, ids.IdIndex([]))]


class _TableParser:
    def __init__(
        self, table: Table, options: DataOptions, *, labels: bool, ignored_roles: Collection[str]
    ) -> None:
        self._table, self._options = table, options
        self._metadata = defaultdict(lambda: ColumnMetadata.model_validate({}), table.read_metadata())
        # `preprocess` declares the roles in its tables. They supersede the options, which describe its source.
        self.declared_columns = {
            metadata.role: name
            for name, metadata in self._metadata.items()
            if metadata.role and name in table.header
        }
        named_columns = {
            "id": options.id_column,
            "session": None if self.declared_columns else options.session_column,
            "age": options.age_column,
            "sex": options.sex_column,
            **self.declared_columns,
            "label": options.label_column or self.declared_columns.get("label"),
            "scanner": options.scanner_column or self.declared_columns.get("scanner"),
        }
        self.roles = detect_column_roles(
            table.header, named_columns, labels=labels, ignored_roles=ignored_roles
        )
        hidden_names = (options.label_column, *self.declared_columns.values(), "participant_id")
        hidden_words = [split_words(name) for name in hidden_names if name]
        self.extra_columns = [
            name
            for name in table.header
            if name and name not in self.roles.values() and split_words(name) not in hidden_words
            if labels or not looks_like_diagnosis(name)
        ]
        # The scanner is matched to a visit as any other column is, and can also be a task or a subgroup.
        self.extra_columns += filter(None, [self.roles.get("scanner")])
        self.problems: list[Problem] = []
        self.aliases: dict[str, str] = {}

    def _select_rows(self, key_column: str | None) -> _Rows:
        """Return the non-empty rows that have an id, so that a sum of ages is not parsed as an age."""
        used_columns = (*self.roles.values(), *self.extra_columns)
        rows = {}
        for number, cells in self._table.rows.items():
            row = dict(zip(self._table.header, cells, strict=True))
            if not any(row[name] for name in used_columns):
                continue
            if key_column and _NON_PARTICIPANT_ID.fullmatch(row[key_column]):
                location = f"{self._table.path.name}, row {number}"
                self.problems.append(
                    Problem("no_id", location, "The row has no participant id, and is left out.")
                )
            else:
                rows[number] = row
        return rows

    def _find_age_unit(self, column: str) -> str | None:
        unit = None if self.declared_columns else self._options.age_unit
        return unit or value_parsers.find_time_unit(self._metadata[column].units, column)

    def _parse_labels(self, cells: list[str], column: str) -> Sequence[str | None]:
        if is_sex_column(column):
            return _parse_sex_column(cells, column, self._metadata[column], self._options)
        is_age = is_age_column(column) or has_column([column], self._options.age_column or "")
        if is_age and numeric_labels.is_mostly_ages(cells):
            return numeric_labels.parse_age_labels(cells, column, self._find_age_unit(column))
        return numeric_labels.parse_label_column(cells, column)

    def _parse_values(self, rows: _Rows) -> list[tuple[float | None, Sex | None, str | None]]:
        """Return each row's age, sex and label."""
        cells = {role: [row[name] for row in rows.values()] for role, name in self.roles.items()}
        unknown_values = [None] * len(rows)
        ages: Sequence[float | None] = unknown_values
        sexes: Sequence[Sex | None] = unknown_values
        labels: Sequence[str | None] = unknown_values
        if column := self.roles.get("age"):
            ages = value_parsers.parse_ages(cells["age"], column, self._find_age_unit(column))
        if column := self.roles.get("sex"):
            sexes = _parse_sex_column(cells["sex"], column, self._metadata[column], self._options)
        if column := self.roles.get("label"):
            labels = self._parse_labels(cells["label"], column)
        return list(zip(ages, sexes, labels, strict=True))

    def parse_rows(self, table_participant_id: str | None) -> list[Scan]:
        roles, directory = self.roles, self._table.path.parent
        rows = self._select_rows(None if table_participant_id else roles.get("id") or roles.get("path"))
        paths = [row[roles["path"]].replace("\\", "/") if "path" in roles else "" for row in rows.values()]
        identities: list[tuple[str, IdSource]]
        if table_participant_id or "id" in roles:
            source_column = self.declared_columns.get("id_source", "")
            identities = [
                (
                    table_participant_id or ids.format_participant_id(row[roles["id"]]),
                    _UNCERTAIN_ID_SOURCES.get(row.get(source_column, ""), "declared"),
                )
                for row in rows.values()
            ]
        else:
            identities = _infer_ids(paths, directory)
        scans, date_column = [], find_date_column(self.extra_columns)
        for (number, row), path, (participant_id, id_source), (age, sex, label) in zip(
            rows.items(), paths, identities, self._parse_values(rows), strict=True
        ):
            for role, value in (("age", age), ("sex", sex), ("label", label)):
                if value is None and role in roles and not value_parsers.is_unknown(cell := row[roles[role]]):
                    location = f"{self._table.path.name}, row {number} ({participant_id})"
                    message = f"'{cell[:40]}' is not a valid {role}, and counts as unknown."
                    self.problems.append(Problem("bad_value", location, message))
            if "id" in self.declared_columns and "participant_id" in row:
                self.aliases[row["participant_id"]] = participant_id
            session = row[roles["session"]] if "session" in roles else ""
            session_id = None if value_parsers.is_unknown(session) else ids.format_session_id(session)
            scan_path = None if value_parsers.is_unknown(path) else directory / path
            columns = {n.lower(): row[n] for n in self.extra_columns if not value_parsers.is_unknown(row[n])}
            dates = parse_date_cell(row[date_column]) if date_column else ()
            date = min(dates) if len(dates) == 1 else None
            scans.append(
                Scan(
                    participant_id,
                    session_id,
                    scan_path,
                    age,
                    sex,
                    label,
                    columns,
                    id_source=id_source,
                    date=date,
                )
            )
        return scans


def _describe_conflicts(participant_id: str, conflicts: Mapping[str, set[object]]) -> Problem:
    detail = "; ".join(
        f"{name} {' and '.join(sorted(map(_format_value, values)))}" for name, values in conflicts.items()
    )
    advice = "" if "sex" in conflicts else " If the rows are different visits, set --session-column."
    return Problem("conflict", participant_id, f"Its rows disagree ({detail}), so it is left out.{advice}")


def _find_image_aliases(rows: Sequence[Scan], image_id_column: str) -> dict[str, str]:
    """Map each image id to its participant, unless it is a plain number or several participants have it."""
    participants_by_image = defaultdict(set)
    for row in rows:
        if re.fullmatch(r"(?=.*[^\W\d_]).*\d{3}.*", image_id := row.columns.get(image_id_column, "")):
            participants_by_image[image_id].add(row.participant_id)
    return {image_id: owners.pop() for image_id, owners in participants_by_image.items() if len(owners) == 1}


def read_participants(
    table: Table,
    options: DataOptions,
    *,
    labels: bool,
    table_participant_id: str | None = None,
    ignored_roles: Collection[str] = (),
) -> Participants:
    """Parse a participant table or a table of visits.

    Args:
        table: The table's cells.
        options: The names of columns, the age unit and the sex codes.
        labels: Whether to read the diagnosis.
        table_participant_id: The participant of a BIDS sessions file, which has no id column.
        ignored_roles: Roles that another table fills.

    Returns:
        One row for each participant and visit. Repeated rows are merged.

    Raises:
        DataError: A column is missing or ambiguous, or its values cannot be interpreted.
    """
    try:
        parser = _TableParser(table, options, labels=labels, ignored_roles=ignored_roles)
        scans = parser.parse_rows(table_participant_id)
    except DataError as error:
        raise DataError(f"{table.path}: {error}") from error
    is_derivative = bool(parser.declared_columns)
    visit_columns = [] if is_derivative else parser.extra_columns
    image_id_column, date_column = (
        find_image_id_column(visit_columns).lower(),
        find_date_column(visit_columns).lower(),
    )
    rows_by_participant = defaultdict(list)
    for scan in scans:
        rows_by_participant[ids.normalize_id(scan.participant_id)].append(scan)
    rows: list[Scan] = []
    conflicting_ids = set()
    for participant_rows in rows_by_participant.values():
        if len(participant_rows) == 1:
            rows += participant_rows
            continue
        participant_id = participant_rows[0].participant_id
        visits = defaultdict(list)
        for row in participant_rows:
            visit_values = (row.columns.get(image_id_column), row.columns.get(date_column))
            visits[ids.normalize_id(row.session_id or ""), row.path, visit_values].append(
                replace(row, participant_id=participant_id)
            )
        conflicts = find_conflicts(participant_rows, ["sex"])
        for visit_rows in visits.values():
            conflicts |= find_conflicts(visit_rows, ["age", "label"])
        if conflicts:
            parser.problems.append(_describe_conflicts(participant_id, conflicts))
            conflicting_ids.add(participant_id)
        else:
            rows += map(merge_rows, visits.values())
    aliases = parser.aliases | (_find_image_aliases(rows, image_id_column) if image_id_column else {})
    return Participants(
        table.path,
        rows,
        conflicting_ids,
        parser.problems,
        parser.roles,
        image_id_column,
        date_column,
        aliases,
        is_derivative,
    )
