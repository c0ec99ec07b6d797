"""Select the participant table and the tables of visits among the tables in a directory."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from attune.cohort import ids
from attune.cohort.layout import find_path_ids
from attune.cohort.options import DataOptions
from attune.cohort.participants import Participants, read_participants
from attune.cohort.records import Problem
from attune.cohort.sources import ScanSource
from attune.cohort.tables.column_detection import (
    find_candidate_columns,
    has_column,
    is_baseline_column,
    split_words,
)
from attune.cohort.tables.file_reader import TEXT_SUFFIXES
from attune.cohort.tables.header_detection import NoHeaderError, Table, read_table
from attune.errors import DataError, DataUnavailableError

# Tables are looked for in DATA and in its direct subdirectories.
_MAX_DEPTH = 2
_VALUE_ROLES = ("age", "sex", "label")
_VISIT_ROLES = ("age", "label", "scanner")
_BIDS_SCAN_TABLE = re.compile(r"sub-.*\.tsv|samples\.tsv")
_PREVIEW_BYTES = 2048


@dataclass
class CohortTables:
    participants: Participants | None = None
    # A table of all participants' visits beside `participants`, such as sessions.tsv.
    visits: Participants | None = None
    # The BIDS sessions file of each participant directory, or None if it is unreadable.
    visits_by_directory: dict[Path, Participants | None] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @property
    def roles(self) -> dict[str, str]:
        """The column of each role. A table of visits takes precedence for all but the ids and the sex."""
        roles = dict(self.participants.roles) if self.participants else {}
        for table in filter(None, (self.visits, *self.visits_by_directory.values())):
            roles = table.roles | roles | {r: name for r, name in table.roles.items() if r in _VISIT_ROLES}
        return roles


def _get_named_columns(options: DataOptions) -> dict[str, str | None]:
    return {
        "age": options.age_column,
        "sex": options.sex_column,
        "label": options.label_column,
        "scanner": options.scanner_column,
    }


def _read_with_options(path: Path, options: DataOptions) -> Table:
    return read_table(path, id_column=options.id_column, sheet=options.sheet)


def _names_value_column(header: Sequence[str], options: DataOptions) -> bool:
    named_columns = filter(None, _get_named_columns(options).values())
    return any(find_candidate_columns(role, header) for role in _VALUE_ROLES) or any(
        has_column(header, name) for name in named_columns
    )


def _is_broken_participant_table(path: Path, error: Exception, options: DataOptions) -> bool:
    """Return whether an unreadable table mentions an age or a sex, so that ignoring it would lose values."""
    if isinstance(error, NoHeaderError):
        cells = error.first_cells
    elif path.suffix.lower() in TEXT_SUFFIXES and isinstance(error, DataError):
        with path.open("rb") as stream:
            cells = re.findall(r"[\w/ ]+", stream.read(_PREVIEW_BYTES).replace(b"\0", b"").decode("latin-1"))
    else:
        return False
    return _names_value_column([cell for cell in cells if len(split_words(cell)) <= 3], options)


def _describes_sources(table: Table, sources: Sequence[ScanSource], options: DataOptions) -> bool:
    """Return whether an id or a path in `table` belongs to a scan."""

    def get_cells(names: Sequence[str]) -> list[str]:
        return [
            cell for name in names for row in table.rows.values() if (cell := row[table.header.index(name)])
        ]

    id_columns = [
        name for name in table.header if options.id_column and has_column([name], options.id_column)
    ]
    index = ids.IdIndex(get_cells(id_columns or find_candidate_columns("id", table.header)))
    paths = (cell.replace("\\", "/") for cell in get_cells(find_candidate_columns("path", table.header)))
    has_values = _names_value_column(table.header, options)
    return (has_values and any((table.path.parent / path).exists() for path in paths)) or any(
        index.find_exact(source.patient_id) or any(p.row_id for p in find_path_ids(source.names, index))
        for source in sources
    )


class _TableSelector:
    def __init__(self, root: Path, sources: Sequence[ScanSource], options: DataOptions) -> None:
        self._root, self._sources, self._options = root, sources, options
        self.problems: list[Problem] = []

    def _read_candidates(
        self, paths: Sequence[Path], *, is_required: bool
    ) -> list[tuple[tuple[bool, bool], Table]]:
        """Return each readable table with its relevance: whether it describes a scan, and has values."""
        candidates = []
        for path in paths:
            try:
                table = _read_with_options(path, self._options)
            except (DataError, OSError) as error:
                if (
                    is_required
                    and len(paths) == 1
                    and _is_broken_participant_table(path, error, self._options)
                ):
                    raise
                self.problems.append(Problem("not_a_table", str(path), str(error)))
                continue
            describes_sources = _describes_sources(table, self._sources, self._options)
            candidates.append(((describes_sources, _names_value_column(table.header, self._options)), table))
        return candidates

    def _report_unused(self, tables: Sequence[Table]) -> None:
        message = "The table is not used. To use it, name it with --table."
        self.problems += (Problem("unused_table", str(table.path), message) for table in tables)

    def _raise_several_tables(self, paths: Sequence[Path]) -> None:
        names = ", ".join(str(path.relative_to(self._root)) for path in paths[:10])
        raise DataError(f"{self._root} has several tables: {names}. Choose one with --table.")

    def select_participant_table(self, paths: Sequence[Path]) -> Table | None:
        """Return `participants.*`, or else the only table of the highest relevance and the lowest depth."""
        if standard_paths := [path for path in paths if path.stem.lower() == "participants"]:
            min_depth = min(len(path.parts) for path in standard_paths)
            standard_paths = [path for path in standard_paths if len(path.parts) == min_depth]
            if len(standard_paths) > 1:
                self._raise_several_tables(standard_paths)
            return _read_with_options(standard_paths[0], self._options)
        candidates: list[tuple[tuple[bool, bool], Table]] = []
        for depth in sorted({len(path.parts) for path in paths}):
            level = [path for path in paths if len(path.parts) == depth and path.suffix.lower() != ".txt"]
            candidates += self._read_candidates(level, is_required=not candidates)
            if any(all(relevance) for relevance, _ in candidates):
                break
        best = max((relevance for relevance, _ in candidates), default=(False, False))
        # With no scans on disk, a table of paths without values can still be the cohort.
        is_relevant = any(best) or not self._sources
        selected = [table for relevance, table in candidates if is_relevant and relevance == best]
        if len(selected) > 1 and all(best):
            self._raise_several_tables([table.path for table in selected])
        table = selected[0] if len(selected) == 1 else None
        self._report_unused([other for _, other in candidates if other is not table])
        return table

    def select_visit_table(self, paths: Sequence[Path], participant_table: Table) -> Table | None:
        """Return `sessions.tsv`, or else the only table of visits beside a standard table that has none."""
        siblings = [
            p for p in paths if p.parent == participant_table.path.parent and p != participant_table.path
        ]
        if standard_path := next((path for path in siblings if path.name == "sessions.tsv"), None):
            return read_table(standard_path)
        is_standard = participant_table.path.stem.lower() == "participants" and not self._options.table
        if not is_standard or self._has_sessions(participant_table):
            return None
        readable = self._read_candidates(
            [p for p in siblings if p.suffix.lower() != ".txt"], is_required=False
        )
        tables = [table for relevance, table in readable if all(relevance) and self._has_sessions(table)]
        if len(tables) > 1:
            self._raise_several_tables([participant_table.path, *(table.path for table in tables)])
        return tables[0] if tables else None

    def _has_sessions(self, table: Table) -> bool:
        if self._options.session_column:
            return has_column(table.header, self._options.session_column)
        return bool(find_candidate_columns("session", table.header))


def _choose_visit_label_column(table: Table, participant_label_column: str | None) -> str | None:
    """Return the label column of a table of visits, or None to detect it."""
    if not participant_label_column:
        return None
    if has_column(table.header, participant_label_column):
        return participant_label_column
    candidates = find_candidate_columns("label", table.header)
    if candidates and not is_baseline_column(participant_label_column):
        raise DataError(
            f"Several columns could be the label: {participant_label_column}, and {', '.join(candidates)} in "
            f"{table.path}. Choose one with --label-column."
        )
    return None


def _prepare_visit_parser(
    table: Table, options: DataOptions, participant_label_column: str | None, *, labels: bool
) -> Callable[[str | None], Participants]:
    """Return a function that parses `table`, given its participant. Options for other tables are dropped."""

    def keep_if_present(name: str | None) -> str | None:
        return name if name and has_column(table.header, name) else None

    label_column = options.label_column
    if labels and not label_column:
        label_column = _choose_visit_label_column(table, participant_label_column)
    visit_options = options.replace(
        id_column=keep_if_present(options.id_column),
        session_column=keep_if_present(options.session_column),
        age_column=keep_if_present(options.age_column),
        sex_column=keep_if_present(options.sex_column),
        scanner_column=keep_if_present(options.scanner_column),
        label_column=label_column,
    )
    named_columns = {"label": label_column, "scanner": options.scanner_column}
    ignored_roles = [role for role, name in named_columns.items() if name and not keep_if_present(name)]
    return lambda participant_id: read_participants(
        table, visit_options, labels=labels, table_participant_id=participant_id, ignored_roles=ignored_roles
    )


def _read_session_files(paths: Sequence[Path], problems: list[Problem]) -> Mapping[Path, Table | None]:
    tables: dict[Path, Table | None] = {}
    for path in paths:
        if path.name.endswith("_sessions.tsv") and path.name == f"{path.absolute().parent.name}_sessions.tsv":
            try:
                tables[path.parent] = read_table(path, id_column="session_id")
            except (DataError, OSError) as error:
                tables[path.parent] = None
                problems.append(Problem("not_a_table", str(path), str(error)))
    return tables


def _resolve_table_option(root: Path, table_option: str) -> Path:
    table_path = Path(table_option).expanduser()
    path = root / table_path if (root / table_path).is_file() else table_path
    if not path.is_file():
        raise DataUnavailableError(f"There is no table {path}.")
    return path


def load_tables(
    root: Path, paths: Sequence[Path], sources: Sequence[ScanSource], options: DataOptions, *, labels: bool
) -> CohortTables:
    """Select and parse the cohort's tables. A table that has nothing to do with the cohort is listed.

    Args:
        root: The cohort's directory.
        paths: The files below `root` that have a table's suffix.
        sources: The scans, which show whether a table is relevant.
        options: The user's choice of table and columns.
        labels: Whether to read the diagnosis.

    Raises:
        DataError: Several tables qualify, or the participant table cannot be read.
    """
    selector = _TableSelector(root, sources, options)
    tables = CohortTables(problems=selector.problems)
    max_part_count = len(root.parts) + _MAX_DEPTH
    top_paths = [
        p for p in paths if len(p.parts) <= max_part_count and not _BIDS_SCAN_TABLE.fullmatch(p.name)
    ]
    if options.table:
        table: Table | None = _read_with_options(_resolve_table_option(root, options.table), options)
    else:
        table = selector.select_participant_table(top_paths)
    visit_table = selector.select_visit_table(top_paths, table) if table else None
    session_tables = _read_session_files(paths, tables.problems)
    if table:
        # A named column can be in a table of visits instead.
        visit_headers = {name for t in (visit_table, *session_tables.values()) if t for name in t.header}
        ignored_roles = [
            role
            for role, name in (_get_named_columns(options) | {"session": options.session_column}).items()
            if name and not has_column(table.header, name) and has_column(list(visit_headers), name)
        ]
        tables.participants = read_participants(table, options, labels=labels, ignored_roles=ignored_roles)
    label_column = tables.participants.roles.get("label") if tables.participants else None
    if visit_table:
        tables.visits = _prepare_visit_parser(visit_table, options, label_column, labels=labels)(None)
    session_options = options.replace(session_column="session_id")
    for directory, session_table in session_tables.items():
        tables.visits_by_directory[directory] = None
        if session_table:
            parse = _prepare_visit_parser(session_table, session_options, label_column, labels=labels)
            try:
                tables.visits_by_directory[directory] = parse(directory.absolute().name)
            except DataError as error:
                tables.problems.append(Problem("not_a_table", str(session_table.path), str(error)))
    for parsed in filter(None, (tables.participants, tables.visits, *tables.visits_by_directory.values())):
        tables.problems += parsed.problems
    return tables
