"""Write a cohort's values as BIDS tables that read back as the same cohort."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from attune.cohort import ids
from attune.cohort.participants import get_known_sex
from attune.cohort.records import Scan, count_participants
from attune.cohort.tables.column_detection import is_age_column
from attune.cohort.tables.header_detection import read_table
from attune.cohort.tables.value_parsers import is_unknown
from attune.errors import DataError, StorageError
from attune.utils.atomic_io import write_atomically
from attune.utils.csv_writer import write_csv

# Leaves room for the other entities within a file name's 255 bytes.
_MAX_LABEL_BYTES = 64
_FIELD_BY_ROLE = {"id": "participant_id"}


def _to_label(text: str) -> str:
    return ids.to_bids_label(text).encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")


def _assign_labels(id_list: Iterable[str]) -> dict[str, str]:
    """Map each id to a BIDS label. An empty or shared label gets a hash of the id, unless it is the id."""
    ids_by_label = defaultdict(set)
    for text in id_list:
        ids_by_label[_to_label(text).casefold()].add(text)
    labels = {}
    for shared_label, texts in ids_by_label.items():
        exact_ids = sorted(text for text in texts if ids.normalize_id(text) == shared_label)
        for text in texts:
            is_unique = shared_label and (len(texts) == 1 or exact_ids[:1] == [text])
            digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
            labels[text] = _to_label(text) + ("" if is_unique else f"x{digest[:8]}")
    return labels


def _get_values(scan: Scan) -> tuple[object, ...]:
    return scan.age, scan.label, tuple(sorted(scan.columns.items()))


def _assign_participant_sessions(scans: Sequence[Scan]) -> list[str | None]:
    labels = _assign_labels(scan.session_id for scan in scans if scan.session_id)
    values_by_session: dict[str | None, list[tuple[object, ...]]] = defaultdict(list)
    for scan in scans:
        if _get_values(scan) not in values_by_session[scan.session_id]:
            values_by_session[scan.session_id].append(_get_values(scan))
    has_varying_values = len(set(map(_get_values, scans))) > 1
    session_ids = []
    for scan in scans:
        label, values = labels.get(scan.session_id or "", ""), values_by_session[scan.session_id]
        if len(values) > 1 or (has_varying_values and not label):
            label += f"scan{values.index(_get_values(scan)) + 1}"
        session_ids.append(f"ses-{label}" if label else None)
    return session_ids


def assign_sessions(scans: Sequence[Scan]) -> list[Scan]:
    """Give each participant a unique BIDS label, and each set of values its own session.

    BIDS stores values per session, so scans that share a session but differ in values are separated.
    """
    labels = _assign_labels(scan.participant_id for scan in scans)
    indices_by_participant = defaultdict(list)
    for index, scan in enumerate(scans):
        indices_by_participant[scan.participant_id].append(index)
    assigned = list(scans)
    for participant_id, indices in indices_by_participant.items():
        session_ids = _assign_participant_sessions([scans[index] for index in indices])
        for index, session_id in zip(indices, session_ids, strict=True):
            assigned[index] = replace(scans[index], session_id=session_id, bids_label=labels[participant_id])
    return assigned


def get_session_directory(scan: Scan) -> Path:
    """Return `sub-007` or `sub-007/ses-1` for a scan from `assign_sessions`."""
    session = f"ses-{ids.to_bids_label(scan.session_id)}" if scan.session_id else ""
    return Path(f"sub-{scan.bids_label or _to_label(scan.participant_id)}", session)


def _format_cell(value: object) -> object:
    """Convert a negative number to `Decimal`, so that it is not escaped as a formula."""
    if isinstance(value, str) and re.fullmatch(r"-\d+(\.\d+)?", value):
        return Decimal(value)
    return "n/a" if value is None else value


@dataclass
class _OutputTable:
    path: Path
    key_column: str
    keys: list[str]
    # The cells of each further column, by key.
    columns: dict[str, Mapping[str, object]]
    sidecar: dict[str, object]

    def keep_user_columns(self, *, source_has_ages: bool) -> bool:
        """Copy the columns that a user added to the existing file, and return whether there are any."""
        if not self.path.exists():
            return False
        sidecar_path = self.path.with_suffix(".json")
        try:
            table = read_table(self.path, id_column=self.key_column)
            metadata, key_index = table.read_metadata(), table.header.index(self.key_column)
            old_sidecar = json.loads(sidecar_path.read_bytes()) if sidecar_path.exists() else {}
        except (DataError, ValueError) as error:
            raise StorageError(f"{self.path} cannot be updated: {error} Repair or delete it.") from error
        names_by_key = {name.casefold(): name for name in self.columns}
        is_extended = False
        for index, name in enumerate(table.header):
            if index == key_index or not name:
                continue
            cells = {row[key_index]: row[index] for row in table.rows.values() if row[index]}
            source_name = names_by_key.get(name.casefold())
            if name in metadata and metadata[name].is_written_by_attune:
                # The age column is written even if the source has no ages, and a user can then fill it in.
                if metadata[name].role == "age" and not source_has_ages:
                    self.columns[name] = cells
                continue
            if source_name:
                self._check_agreement(name, cells, self.columns[source_name])
                continue
            self.columns[name], is_extended = cells, True
            if name in old_sidecar:
                self.sidecar[name] = old_sidecar[name]
        return is_extended

    def _check_agreement(self, name: str, cells: Mapping[str, str], new_cells: Mapping[str, object]) -> None:
        if any(
            not is_unknown(cell) and cell.casefold() != str(new_cells[key]).casefold()
            for key, cell in cells.items()
            if key in new_cells
        ):
            raise StorageError(
                f"The column '{name}' of {self.path} differs from the source's column of that name, and would be "
                "overwritten. Rename or delete it there."
            )

    def write(self) -> None:
        rows = (
            [key, *(_format_cell(cells.get(key)) for cells in self.columns.values())] for key in self.keys
        )
        write_csv(self.path, [self.key_column, *self.columns], rows)
        write_atomically(self.path.with_suffix(".json"), json.dumps(self.sidecar, indent=2))


def _create_table(
    path: Path,
    key_column: str,
    rows: Mapping[str, Scan],
    roles: Mapping[str, str],
    scanner_column: str | None,
) -> _OutputTable:
    table = _OutputTable(path, key_column, list(rows), {}, {})
    for role, name in roles.items():
        table.columns[name] = {key: getattr(row, _FIELD_BY_ROLE.get(role, role)) for key, row in rows.items()}
        table.sidecar[name] = {"AttuneRole": role} | ({"Units": "years"} if is_age_column(name) else {})
    reserved_names = (key_column, *map(str.lower, roles.values()))
    for name in dict.fromkeys(name for row in rows.values() for name in row.columns):
        if name not in reserved_names:
            table.columns[name] = {key: row.columns.get(name) for key, row in rows.items()}
            is_scanner = name == (scanner_column or "").lower()
            table.sidecar[name] = {"AttuneRole": "scanner"} if is_scanner else {"AttuneCopied": True}
    return table


def _get_constant_values(scans: Sequence[Scan]) -> Scan:
    """Return a row with the values that every scan of one participant has."""
    first = scans[0]
    return replace(
        first,
        age=first.age if all(scan.age == first.age for scan in scans) else None,
        sex=get_known_sex(scans),
        label=first.label if all(scan.label == first.label for scan in scans) else None,
        columns={n: v for n, v in first.columns.items() if all(scan.columns.get(n) == v for scan in scans)},
    )


def write_tables(
    directory: Path, scans: Sequence[Scan], label_column: str | None, scanner_column: str | None = None
) -> list[Path]:
    """Write participants.tsv, and a sessions file for each participant whose values vary.

    Columns that a user added to existing tables are kept.

    Args:
        directory: The root of the derivative.
        scans: The result of `assign_sessions`.
        label_column: The name of the source's label column.
        scanner_column: The name of the source's scanner column.

    Returns:
        The paths of the sessions files.

    Raises:
        StorageError: An existing table cannot be read, or a user's column would be overwritten. Nothing has
            been written then.
    """
    scans_by_label = defaultdict(list)
    for scan in scans:
        scans_by_label[get_session_directory(scan).parts[0]].append(scan)
    roles = {role: role for role in ("age", "sex") if role != (label_column or "").lower()}
    if not any(scan.sex for scan in scans):
        roles.pop("sex", None)
    if any(scan.label for scan in scans):
        roles["label"] = label_column or "diagnosis"
    participant_rows = {label: _get_constant_values(group) for label, group in scans_by_label.items()}
    source_has_ages = any(scan.age for scan in scans)
    id_roles = {}
    if any(label != row.participant_id for label, row in participant_rows.items()):
        id_roles["id"] = "source_id"
    if count_participants(scans) < len(participant_rows):  # BIDS labels must not make uncertain ids count.
        id_roles["id_source"] = "id_source"
    table = _create_table(
        directory / "participants.tsv", "participant_id", participant_rows, id_roles | roles, scanner_column
    )
    table.keep_user_columns(source_has_ages=source_has_ages)
    tables = [table]
    for label, group in scans_by_label.items():
        visits = {get_session_directory(scan).name: scan for scan in group if scan.session_id}
        table = _create_table(
            directory / label / f"{label}_sessions.tsv", "session_id", visits, roles, scanner_column
        )
        if visits and (
            table.keep_user_columns(source_has_ages=source_has_ages) or len(set(map(_get_values, group))) > 1
        ):
            tables.append(table)
    for table in tables:
        table.write()
    return [table.path for table in tables[1:]]
