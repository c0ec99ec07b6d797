"""One row for each received study and model, as CSV or as a sortable page."""

import html
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from attune.cohort.ids import normalize_id
from attune.errors import ArgumentError, AttuneError, StorageError
from attune.utils.csv_writer import write_csv
from attune.utils.output_detection import FileKind, detect_file_kind
from attune.utils.output_paths import check_output_file
from attune_site.pacs.study_store import StudyRecord, StudyStore
from attune_site.state_directory import SiteDirectory
from attune_site.storage.output_index import OutputIndex

_KINDS_BY_SUFFIX = {".csv": FileKind.WORKLIST, ".tsv": FileKind.WORKLIST, ".html": FileKind.PAGE}


@dataclass(frozen=True)
class WorklistRow:
    """The field names are the CSV's columns and the keys of `--json`."""

    accession_number: str
    study_uid: str
    patient_id: str
    study_date: str
    scanner: str | None = None
    model: str | None = None
    model_id: str | None = None
    # A `PredictionStatus`. Without a result: `waiting`, `expired` or `damaged`.
    status: str = "waiting"
    prediction: str | None = None
    probability: float | None = None
    estimate: float | None = None
    estimate_low: float | None = None
    estimate_high: float | None = None
    reason: str | None = None
    delivery: str | None = None
    received: str = ""

    @property
    def summary(self) -> str:
        if self.estimate is not None:
            return f"{self.estimate:.3g} ({self.estimate_low:.3g} to {self.estimate_high:.3g})"
        return f"{self.prediction} ({self.probability:.2f})" if self.prediction else ""


def _make_rows(study: StudyRecord, *, is_queued: bool) -> Iterator[WorklistRow]:
    study_date = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", study.study_date)
    identifiers = study.accession_number, study.study_uid, study.patient_id, study_date
    received = study.received.isoformat(timespec="seconds")
    if not study.results:
        yield WorklistRow(*identifiers, status="waiting" if is_queued else "expired", received=received)
    latest_results = {result.model_name: result for result in study.results}
    for result in study.results:
        if result.is_rejected and result is not latest_results[result.model_name]:
            continue
        yield WorklistRow(
            *identifiers,
            scanner=result.scanner,
            model=result.model_name,
            model_id=result.model_id,
            status=result.status.value,
            prediction=result.prediction,
            probability=result.probabilities.get(result.prediction or ""),
            estimate=result.estimate,
            estimate_low=result.estimate_low,
            estimate_high=result.estimate_high,
            reason=result.reason,
            delivery=result.delivery,
            received=received,
        )


def build_worklist(store: StudyStore) -> list[WorklistRow]:
    """Return the rows, the latest arrival first. A rejection that has been replaced has none."""
    queue, rows = store.list_queue("scoring"), list[WorklistRow]()
    for key in store.list_keys():
        try:
            if study := store.load_study(key):
                rows += _make_rows(study, is_queued=key in queue)
        except StorageError as error:
            rows.append(WorklistRow("", "", "", "", status="damaged", reason=str(error)))
    return sorted(rows, key=lambda row: row.received, reverse=True)


def export_worklist(home: SiteDirectory, path: Path, rows: list[WorklistRow]) -> None:
    """Write a page or a table, as the suffix of `path` says. Only an earlier output is replaced."""
    if (kind := _KINDS_BY_SUFFIX.get(path.suffix.lower())) is None:
        raise ArgumentError(f"--out must end in .csv, .tsv or .html, got {path}.")
    check_output_file(path, kind)
    OutputIndex(home).add_path(path)
    if kind is FileKind.PAGE:
        from attune.reports.html import write_page

        write_page(path, "worklist.html", rows=rows)
    else:
        write_csv(path, [field.name for field in fields(WorklistRow)], map(astuple, rows))


def erase_from_exports(home: SiteDirectory, participant_id: str) -> list[Path]:
    """Export each worklist that may list the participant again. Call it after `erase_participant`.

    Returns:
        The files that could not be replaced.
    """
    failed_paths, erased_id = [], normalize_id(participant_id)
    for path in OutputIndex(home).list_paths():
        if (kind := detect_file_kind(path)) not in _KINDS_BY_SUFFIX.values():
            continue
        try:
            text = path.read_text("utf-8", "replace")
            is_worklist = kind is FileKind.WORKLIST or "<title>PACS worklist" in text
            if is_worklist and erased_id in html.unescape(text).casefold():
                export_worklist(home, path, build_worklist(StudyStore(home)))
        except (AttuneError, OSError):
            failed_paths.append(path)
    return failed_paths
