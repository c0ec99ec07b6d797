"""The records that describe a cohort."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from attune.cohort.ids import normalize_id
from attune.cohort.tables.value_parsers import Sex

# declared: by a table row, a BIDS entity, a DICOM header or `--path-pattern`.
# inferred: from a file or directory name, in a cohort without a table.
# unmatched: the cohort's table has no row for the id.
IdSource = Literal["declared", "inferred", "unmatched"]


@dataclass(frozen=True)
class Scan:
    """One scan of one participant. Unknown values are None.

    Ids have the BIDS form (`sub-007`, `ses-1`) and `label` is in upper case, whatever their source's spelling.
    """

    participant_id: str
    session_id: str | None = None
    path: Path | None = None
    age: float | None = None
    sex: Sex | None = None
    label: str | None = None
    # The table's other known values, by lower-case column name. Excludes the diagnosis.
    columns: Mapping[str, str] = field(default_factory=dict)
    # The files of one DICOM volume, whose `path` is then the first of them.
    dicom_files: tuple[Path, ...] = ()
    # The BIDS entities of the file name other than `sub` and `ses`, in order, such as {"run": "10"}.
    entities: Mapping[str, str] = field(default_factory=dict)
    # Which series or variant was selected, and why. None if the scan had no alternative.
    selection: str | None = None
    id_source: IdSource = "declared"
    # The participant's label in a derivative, set by `bids_export.assign_sessions`.
    bids_label: str | None = None
    # The device's name, from the table, the DICOM header or the JSON sidecar. It can identify a hospital.
    scanner: str | None = None
    # The DICOM study date, or the value of the table's date column if it has only one reading.
    date: datetime.date | None = None

    def get_column_value(self, column: str) -> str | float | None:
        """Return the age, the sex or an entry of `columns` by lower-case name, or None if it is unknown."""
        return {"age": self.age, "sex": self.sex}.get(column, self.columns.get(column))


@dataclass(frozen=True)
class Problem:
    """An input that was left out or needs review. `subject` names a file, a row or a participant."""

    code: str
    subject: str
    message: str
    # The scan that was left out, with its path and its most likely ids. None for a notice.
    scan: Scan | None = None


@dataclass(frozen=True)
class Cohort:
    """The scans found in DATA, joined with the participant table."""

    scans: tuple[Scan, ...]
    problems: tuple[Problem, ...] = ()
    # Whether the scans are brain-extracted and in MNI space: set by the option, or because Attune wrote them.
    preprocessed: bool = False
    table: Path | None = None
    # The table's column for each role that it fills: id, session, path, age, sex, label, scanner.
    roles: Mapping[str, str] = field(default_factory=dict)
    # Files and directories that need no action, such as the other series of a study whose T1 was selected.
    skipped: tuple[Problem, ...] = ()
    # Whether `simulate` wrote the scans, or the scans that `preprocess` made them from.
    simulated: bool = False


def count_participants(scans: Iterable[Scan]) -> int:
    """Return a lower bound of the number of participants in `scans`.

    An id that matches no row of the table is not counted. An inferred id can include a visit, as `P01_a`
    does, so inferred ids are counted by the first word in which they differ.
    """
    ids_by_source: dict[IdSource, set[str]] = {"declared": set(), "inferred": set(), "unmatched": set()}
    for scan in scans:
        ids_by_source[scan.id_source].add(normalize_id(scan.participant_id))
    inferred_ids = ids_by_source["inferred"] - ids_by_source["declared"]
    word_lists = [re.findall(r"[^\W\d_]*\d+|[^\W\d_]+", inferred_id) for inferred_id in inferred_ids]
    prefix_counts = (
        len({tuple(words[:length]) for words in word_lists})
        for length in range(1, max(map(len, word_lists), default=0) + 1)
    )
    inferred_count = next((count for count in prefix_counts if count > 1), min(len(inferred_ids), 1))
    return len(ids_by_source["declared"]) + inferred_count


def format_problems(problems: Sequence[Problem], limit: int = 10) -> str:
    """Format the first `limit` problems, one per line, as the suffix of an error message."""
    lines = [f"\n  {problem.subject}: {problem.message}" for problem in problems[:limit]]
    return "".join(lines) + (f"\n  and {len(problems) - limit} more" if len(problems) > limit else "")
