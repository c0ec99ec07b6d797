"""Erases one participant from everything that the site has derived from their scans."""

import os
from collections.abc import Sequence
from pathlib import Path

from attune.cohort.ids import normalize_id
from attune.errors import ArgumentError, StorageError
from attune.schema.record import Record
from attune.service.control_rpc import DaemonNotRunningError
from attune.utils.output_detection import FileKind, detect_file_kind, is_attune_output
from attune.utils.staging import remove_stale_staging
from attune.utils.text import escape_control_characters
from attune_site.config import load_site_config
from attune_site.control import api
from attune_site.erasure.cache_erasure import erase_from_cache
from attune_site.erasure.output_erasure import OutputEraser
from attune_site.inference.drift_monitor import DriftMonitor
from attune_site.inference.watch_state import STATE_FILE_NAME
from attune_site.jobs.job_erasure import erase_from_job
from attune_site.jobs.state_store import JobStateStore
from attune_site.pacs import study_store, worklist
from attune_site.privacy.ledger import PrivacyLedger
from attune_site.privacy.tombstones import add_tombstone, lock_scan_data
from attune_site.state_directory import SiteDirectory
from attune_site.storage.output_index import OutputIndex

ERASURE_EVENT = "participant erased"


class ErasureCounts(Record):
    """What an erasure removed. It has no id and no path, and is written to the audit log."""

    # Includes the files of other scans that are not in the site's own data.
    cache_files: int
    monitored_scans: int
    table_rows: int
    pages: int
    pacs_studies: int
    # The round whose job was ended because its update includes the participant.
    ended_round: int | None


class ErasureResponse(ErasureCounts):
    """The output of `attune-site erase --json`."""

    # Outputs that still contain the id, or could not be changed.
    remaining_files: tuple[str, ...]
    # Outputs that were moved or deleted, or whose file system is not mounted.
    missing_outputs: tuple[str, ...]


def _is_result(path: Path) -> bool:
    """Other outputs of Attune, such as a derivative, can be source data."""
    is_explanation = is_attune_output(path) and (path / "predictions.csv").exists()
    return (
        is_explanation or (path / STATE_FILE_NAME).exists() or detect_file_kind(path) is FileKind.PREDICTIONS
    )


def _erase_from_job(home: SiteDirectory, pseudonym: str) -> int | None:
    """A running daemon owns the job state."""
    try:
        request = api.JobErasureRequest(pseudonym=pseudonym)
        return home.get_control_client().call(api.ERASE_FROM_JOB, request).ended_round
    except DaemonNotRunningError:
        return erase_from_job(home, JobStateStore(home), pseudonym)


def _erase_from_outputs(
    home: SiteDirectory, eraser: OutputEraser, extra_outputs: Sequence[Path]
) -> list[Path]:
    """Return the outputs that are missing."""
    index = OutputIndex(home)
    paths = list(dict.fromkeys([*index.list_paths(), *(path.resolve() for path in extra_outputs)]))
    for path in paths:
        try:
            if _is_result(path):
                eraser.erase_output(path)
        except (OSError, StorageError):
            eraser.remaining_files.append(path)
    missing_paths = [path for path in paths if not os.path.exists(path)]  # noqa: PTH110 (never raises)
    # An output whose parent is empty or missing may be on a share that is not mounted, so it stays in the index.
    index.remove_paths(path for path in missing_paths if any(path.parent.glob("*")))
    return missing_paths


def erase_participant(
    home: SiteDirectory, participant_id: str, extra_outputs: Sequence[Path] = ()
) -> ErasureResponse:
    """Record a tombstone, then erase the participant. After an interruption, call it again.

    It waits for running computations. It does not change the source data, or the models that were fitted.

    Args:
        home: The site's state directory.
        participant_id: The id in the table or the DICOM PatientID, with or without `sub-`.
        extra_outputs: Results that were moved, or that version 0.1.0 wrote.

    Raises:
        ArgumentError: `participant_id` is empty, or one of `extra_outputs` is not a result of Attune.
    """
    if not normalize_id(participant_id):
        raise ArgumentError(f"PARTICIPANT must be an id such as sub-007, got {participant_id!r}.")
    for path in extra_outputs:
        if not _is_result(path):
            raise ArgumentError(f"--results must be an output of predict, explain or watch, got {path}.")
    config = load_site_config(home)
    with lock_scan_data(home, exclusive=True):
        tombstones = add_tombstone(home, participant_id)
        eraser = OutputEraser(participant_id, pseudonym := tombstones.hash_id(participant_id))
        ended_round = _erase_from_job(home, pseudonym)
        PrivacyLedger(home).discard_releases(lambda charge: charge.kind == "evaluation")
        missing_paths = _erase_from_outputs(home, eraser, extra_outputs)
        counts = ErasureCounts(
            cache_files=erase_from_cache(home.cache_directory, config, tombstones),
            monitored_scans=DriftMonitor(home).remove_participant(pseudonym),
            table_rows=eraser.row_count,
            pages=eraser.page_count,
            pacs_studies=len(study_store.erase_participant(home, participant_id)),
            ended_round=ended_round,
        )
        eraser.remaining_files += worklist.erase_from_exports(home, participant_id)
        for directory in (home.root, *home.root.glob("*/")):
            remove_stale_staging(directory)
        home.open_audit_log().append(ERASURE_EVENT, **dict(counts))
    return ErasureResponse(
        **dict(counts),
        remaining_files=tuple(map(escape_control_characters, eraser.remaining_files)),
        missing_outputs=tuple(map(escape_control_characters, missing_paths)),
    )
