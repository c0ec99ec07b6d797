"""Gathers an adaptation cohort from the PACS, by C-FIND and C-MOVE."""

import errno
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from filelock import FileLock, Timeout
from pydicom import Dataset
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StudyRootQueryRetrieveInformationModelFind as FindModel,
)
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StudyRootQueryRetrieveInformationModelMove as MoveModel,
)

from attune.cohort.ids import is_placeholder_id
from attune.cohort.series_selection import select_series
from attune.errors import ArgumentError, ConfigError, StateError
from attune.progress import ProgressCallback, ProgressEvent
from attune.utils.atomic_io import sync_to_disk, write_atomically
from attune.utils.output_paths import check_directory_empty
from attune.utils.staging import create_staging_directory, remove_stale_staging
from attune.utils.text import format_count
from attune_site.config import SiteConfig
from attune_site.pacs.attribute_text import get_text
from attune_site.pacs.network import PacsError, open_association
from attune_site.pacs.receiver import Receiver
from attune_site.pacs.study_store import StudyStore, compute_key, create_durable_directory
from attune_site.privacy.tombstones import load_tombstones, lock_scan_data
from attune_site.state_directory import SiteDirectory

MAX_MATCHES = 50_000
# In the output directory. It has one file for each study without a usable series, with the reason's code.
_STATE_DIRECTORY_NAME = ".attune-gather"
_PENDING_STATUSES = (0xFF00, 0xFF01)
_UNKNOWN_DESTINATION_STATUS = 0xA801
# A PACS need not report progress during a C-MOVE.
_MOVE_TIMEOUT_SECONDS = 1800
_MAX_CONSECUTIVE_FAILURES = 10
_STAGE = "Retrieving studies"


class _IncompleteStudyError(Exception):
    """The message completes a sentence that starts with "C-MOVE"."""


@dataclass(frozen=True)
class StudyMatch:
    study_uid: str
    patient_id: str
    study_date: str

    @property
    def patient_key(self) -> str:
        return self.study_uid if is_placeholder_id(self.patient_id) else self.patient_id


@dataclass
class RetrievalSummary:
    """Counts of studies. The field names are the keys of `--json`."""

    matched: int
    retrieved: int = 0
    already_present: int = 0
    # By the code of the reason, such as `not_t1`.
    unusable: Counter[str] = field(default_factory=Counter)
    # The PACS sent them incompletely or not at all. The next run requests them again.
    failed: int = 0


def find_studies(config: SiteConfig, since: date, until: date, description: str | None) -> list[StudyMatch]:
    """Return the MR studies between the two dates whose description matches a DICOM wildcard, newest first.

    Raises:
        ConfigError: `pacs` is not set.
        ArgumentError: The dates are in the wrong order, or more than `MAX_MATCHES` studies match.
        PacsError: The query failed.
    """
    if not config.pacs:
        raise ConfigError('`pacs` is not set. Add pacs = "AE_TITLE@HOST:PORT" to config.toml.')
    if since > until:
        raise ArgumentError(f"--since must not be after --until, got {since} and {until}.")
    query, matches = Dataset(), {}
    query.QueryRetrieveLevel, query.ModalitiesInStudy = "STUDY", "MR"
    query.StudyInstanceUID = query.PatientID = ""
    query.StudyDate = f"{since:%Y%m%d}-{until:%Y%m%d}"
    if description:
        query.StudyDescription = description
        if not description.isascii():
            query.SpecificCharacterSet = "ISO_IR 192"
    with open_association(config, [FindModel]) as association:
        for status, match in association.send_c_find(query, FindModel):
            if status.get("Status") not in (0, *_PENDING_STATUSES):
                raise PacsError(
                    f"C-FIND {_describe_status(status)}. Allow {config.pacs_ae_title} to query the PACS, "
                    "or narrow --since and --until."
                )
            if match and (study_uid := get_text(match, "StudyInstanceUID")):
                patient_id, study_date = (get_text(match, name) for name in ("PatientID", "StudyDate"))
                matches[study_uid] = StudyMatch(study_uid, patient_id, study_date)
            if len(matches) > MAX_MATCHES:
                raise ArgumentError(f"More than {MAX_MATCHES} studies match. Narrow --since and --until.")
    return sorted(matches.values(), key=lambda match: (match.study_date, match.study_uid), reverse=True)


def _describe_status(status: Dataset) -> str:
    return f"failed with status 0x{status.Status:04X}" if "Status" in status else "was aborted or timed out"


def _move_study(config: SiteConfig, study_uid: str) -> None:
    query = Dataset()
    query.QueryRetrieveLevel, query.StudyInstanceUID = "STUDY", study_uid
    with open_association(config, [MoveModel]) as association:
        association.dimse_timeout = association.network_timeout = _MOVE_TIMEOUT_SECONDS
        *_, (status, _) = association.send_c_move(query, config.pacs_ae_title, MoveModel)
    if status.get("Status") == _UNKNOWN_DESTINATION_STATUS:
        raise PacsError(f"The PACS does not know {config.pacs_ae_title}. Register it as a move destination.")
    if status.get("Status") != 0:
        raise _IncompleteStudyError(_describe_status(status))


def _open_receiver(home: SiteDirectory, config: SiteConfig) -> "closing[Receiver] | nullcontext[None]":
    try:
        return closing(Receiver(home, config))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # the daemon receives
            return nullcontext()
        raise ConfigError(f"Cannot listen on pacs_listen = {config.pacs_listen!r}: {error}.") from None


@contextmanager
def _lock_output_directory(home: SiteDirectory, directory: Path) -> Iterator[None]:
    lock = FileLock(home.root / "gather.lock", mode=0o600)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise StateError("Another `attune-site pacs gather` is running. Wait until it ends.") from None
    try:
        if not (directory / _STATE_DIRECTORY_NAME).is_dir():
            check_directory_empty(directory)
            create_durable_directory(directory / _STATE_DIRECTORY_NAME)
        remove_stale_staging(directory)
        yield
    finally:
        lock.release()


def _keep_selected_series(source: Path, destination: Path, series: str | None) -> str | None:
    """Move the T1 series in `source` to the new `destination`. Without one, return the code of the reason."""
    scans = select_series(sorted(source.iterdir()), source, series, incremental=True)[0]
    if len(scans) != 1:
        return "conflict"
    if scans[0].exclusion:
        return scans[0].exclusion.code
    with create_staging_directory(destination.parent) as staging_directory:
        (staged := staging_directory / destination.name).mkdir(0o700)
        for file in scans[0].dicom_files:
            sync_to_disk(Path(shutil.move(file, staged)))
        sync_to_disk(staged)
        staged.rename(destination)
    return None


def _retrieve_study(home: SiteDirectory, config: SiteConfig, study_uid: str, directory: Path) -> str | None:
    """Add the study's T1 series to `directory`, or return the code of the reason why it has none.

    Raises:
        _IncompleteStudyError: The PACS did not send the whole study.
    """
    reason_file = directory / _STATE_DIRECTORY_NAME / compute_key(study_uid, config.series or "")
    if reason_file.exists():
        return reason_file.read_text()
    source = StudyStore(home).get_retrieval_directory(study_uid)
    shutil.rmtree(source, ignore_errors=True)
    create_durable_directory(source)
    try:
        _move_study(config, study_uid)
        with lock_scan_data(home, exclusive=False):
            if not any(source.glob("*")):
                raise _IncompleteStudyError("sent no image")
            reason = _keep_selected_series(source, directory / compute_key(study_uid), config.series)
    finally:
        shutil.rmtree(source, ignore_errors=True)
    if reason:
        write_atomically(reason_file, reason, private=True)
    return reason


def retrieve_cohort(
    home: SiteDirectory,
    config: SiteConfig,
    matches: Sequence[StudyMatch],
    directory: Path,
    participant_limit: int,
    progress: ProgressCallback,
) -> RetrievalSummary:
    """Fill `directory` with the T1 series of each patient's first usable study in `matches`.

    Args:
        home: The site's state directory.
        config: The site's config. Its `series` overrides the selection of the T1 series.
        matches: From `find_studies`.
        directory: A new or empty directory, or that of an earlier call, whose studies are not requested again.
        participant_limit: The number of patients of `matches` at which to stop.
        progress: Receives the number of patients that are present.

    Raises:
        PacsError: The PACS is unreachable, or several consecutive studies failed.
    """
    tombstones = load_tombstones(home)
    matches = [match for match in matches if not tombstones.contains(match.patient_id)]
    with _lock_output_directory(home, directory), _open_receiver(home, config):
        patients = {m.patient_key for m in matches if (directory / compute_key(m.study_uid)).is_dir()}
        summary = RetrievalSummary(len(matches), already_present=len(patients))
        total = min(participant_limit, len({match.patient_key for match in matches}))
        last_success_index = -1
        for index, match in enumerate(matches):
            try:
                if match.patient_key not in patients and len(patients) < participant_limit:
                    progress(ProgressEvent(_STAGE, len(patients), total))
                    if reason := _retrieve_study(home, config, match.study_uid, directory):
                        summary.unusable[reason] += 1
                    else:
                        patients.add(match.patient_key)
                last_success_index = index
            except _IncompleteStudyError as error:
                summary.failed += 1
                if (count := index - last_success_index) == min(_MAX_CONSECUTIVE_FAILURES, len(matches)):
                    raise PacsError(
                        f"C-MOVE {error}, for {format_count(count, 'study', 'consecutive studies')}. "
                        f"Check that the PACS sends to {config.pacs_ae_title} at {config.pacs_listen}, "
                        "and the daemon's log."
                    ) from None
        progress(ProgressEvent(_STAGE, len(patients), total))
    summary.retrieved = len(patients) - summary.already_present
    return summary
