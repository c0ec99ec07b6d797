"""Durable state of the studies that arrived over DICOM. Several threads and processes can use it at once.

    pacs/studies/KEY/study.json       the study's identifiers and results
    pacs/studies/KEY/images/          received instances
    pacs/studies/KEY/outbox/RESULT/   result instances that the PACS has not acknowledged
    pacs/queues/QUEUE/KEY             an empty file for each study with work to do
    pacs/retrievals/KEY/              instances that `attune-site pacs gather` has requested

Each KEY and instance file name is a hash, so no header text becomes part of a path. A study enters a queue
before its files change, so a crash can cause repeated work but no lost work.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import AwareDatetime

from attune.cohort.dicom import DicomHeaderReader
from attune.cohort.ids import normalize_id
from attune.schema.json_store import load_record, save_record
from attune.schema.record import Record
from attune.schema.results import PredictionStatus
from attune.utils.atomic_io import sync_to_disk
from attune.utils.permissions import create_directory
from attune.utils.staging import remove_stale_staging
from attune_site.state_directory import SiteDirectory

Queue = Literal["scoring", "delivery"]
# A retrieval directory that has been unchanged for this long belongs to a command that was killed.
_RETRIEVAL_TIMEOUT_SECONDS = 300


class StudyResult(Record):
    """One model's result for one study. See `PredictionRow` for the prediction's fields."""

    model_name: str
    model_id: str
    time: AwareDatetime
    status: PredictionStatus
    reason: str | None = None
    scanner: str | None = None
    prediction: str | None = None
    # Empty unless there is a `prediction`.
    probabilities: dict[str, float] = {}  # noqa: RUF012
    estimate: float | None = None
    estimate_low: float | None = None
    estimate_high: float | None = None
    # `failed`: no report could be built from the study's headers.
    delivery: Literal["queued", "delivered", "failed"] = "queued"

    @property
    def is_rejected(self) -> bool:
        return self.status is PredictionStatus.REJECTED

    @property
    def key(self) -> str:
        """Unique within a study: a model gives at most one rejection and one score."""
        return f"{self.model_id}-{'rejected' if self.is_rejected else 'scored'}"


class StudyRecord(Record):
    version: Literal[1] = 1
    study_uid: str
    patient_id: str
    accession_number: str
    study_date: str
    received: AwareDatetime
    # Oldest first.
    results: tuple[StudyResult, ...] = ()
    # By model id: how often scoring has started without returning.
    attempt_counts: dict[str, int] = {}  # noqa: RUF012

    @property
    def key(self) -> str:
        """Includes `patient_id`, so that two patients with one StudyInstanceUID are never mixed."""
        return compute_key(self.study_uid, self.patient_id)

    def has_result(self, model_name: str) -> bool:
        return any(result.model_name == model_name for result in self.results)


def compute_key(*identifiers: str) -> str:
    return hashlib.sha256(ascii(identifiers).encode()).hexdigest()[:32]


def create_durable_directory(directory: Path) -> None:
    """Create a private `directory` and its parents, so that they survive a power failure."""
    if not directory.is_dir():
        create_durable_directory(directory.parent)
        create_directory(directory, private=True)
        sync_to_disk(directory.parent)


def _list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory`, which may not exist, except staging directories."""
    return sorted(directory.glob("[!.]*"))


def _get_age_seconds(path: Path) -> float | None:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return None


class StudyStore:
    def __init__(self, home: SiteDirectory) -> None:
        self.root = home.root / "pacs"
        self._lock = FileLock(home.root / "pacs.lock", mode=0o600)

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        with self._lock.acquire(poll_interval=0.005):
            yield

    def get_study_directory(self, key: str) -> Path:
        return self.root / "studies" / key

    def get_image_directory(self, key: str) -> Path:
        return self.get_study_directory(key) / "images"

    def get_cache_directory(self, key: str) -> Path:
        return self.get_study_directory(key) / "cache"

    def get_outbox_directory(self, key: str, result: StudyResult) -> Path:
        return self.get_study_directory(key) / "outbox" / result.key

    def get_retrieval_directory(self, study_uid: str) -> Path:
        return self.root / "retrievals" / compute_key(study_uid)

    def _get_record_file(self, key: str) -> Path:
        return self.get_study_directory(key) / "study.json"

    def _get_queue_file(self, queue: Queue, key: str) -> Path:
        return self.root / "queues" / queue / key

    def list_keys(self) -> list[str]:
        return [directory.name for directory in _list_entries(self.root / "studies")]

    def load_study(self, key: str) -> StudyRecord | None:
        """Return None if the study has been erased. Raises `StorageError` if its record is damaged."""
        try:
            return load_record(StudyRecord, self._get_record_file(key))
        except FileNotFoundError:
            return None

    def update_study(self, key: str, update: Callable[[StudyRecord], StudyRecord]) -> None:
        """Replace the study's record with `update(record)`, unless the study has been erased."""
        with self._acquire_lock():
            if study := self.load_study(key):
                save_record(update(study), self._get_record_file(key))

    def add_instance(self, study: StudyRecord, instance_uid: str, file: Path) -> None:
        """Move the synced `file` into the study, and queue the study. Both are durable on return."""
        directory = self.get_image_directory(study.key)
        with self._acquire_lock():
            if not self._get_record_file(study.key).exists():
                create_durable_directory(directory.parent)
                save_record(study, self._get_record_file(study.key))
            self._enqueue("scoring", study.key)
            create_durable_directory(directory)
            file.replace(directory / f"{compute_key(instance_uid)}.dcm")
        sync_to_disk(directory)

    def is_retrieving(self, study_uid: str) -> bool:
        age_seconds = _get_age_seconds(self.get_retrieval_directory(study_uid))
        return age_seconds is not None and age_seconds < _RETRIEVAL_TIMEOUT_SECONDS

    def add_retrieved_instance(self, study_uid: str, instance_uid: str, file: Path) -> None:
        """Like `add_instance`, for an instance that belongs to a cohort and is not scored."""
        directory = self.get_retrieval_directory(study_uid)
        create_durable_directory(directory)
        file.replace(directory / f"{compute_key(instance_uid)}.dcm")
        sync_to_disk(directory)

    def add_result(self, key: str, result: StudyResult) -> None:
        """Record `result`, whose instances are complete in its outbox directory, and queue its delivery."""
        with self._acquire_lock():
            self._enqueue("delivery", key)
            self.update_study(key, lambda study: study.replace(results=(*study.results, result)))

    def list_undelivered_results(self, key: str) -> list[StudyResult]:
        # Without the lock, the record could be read between the two steps of `add_result`.
        with self._acquire_lock():
            study = self.load_study(key)
        return [result for result in study.results if result.delivery == "queued"] if study else []

    def mark_delivered(self, key: str, result: StudyResult) -> None:
        def update_delivery(study: StudyRecord) -> StudyRecord:
            delivered = result.replace(delivery="delivered")
            return study.replace(results=tuple(delivered if r == result else r for r in study.results))

        self.update_study(key, update_delivery)
        shutil.rmtree(self.get_outbox_directory(key, result), ignore_errors=True)

    def _enqueue(self, queue: Queue, key: str) -> None:
        file = self._get_queue_file(queue, key)
        create_durable_directory(file.parent)
        is_new = not file.exists()
        file.touch(0o600)
        # The kernel's own timestamps are too coarse to tell two changes apart.
        os.utime(file, ns=(time.time_ns(),) * 2)
        if is_new:
            sync_to_disk(file.parent)

    def list_queue(self, queue: Queue) -> dict[str, float]:
        """Return the Unix time of each queued study's latest change, by key, oldest first."""
        entries = []
        for file in _list_entries(self.root / "queues" / queue):
            with suppress(FileNotFoundError):
                entries.append((file.stat().st_mtime, file.name))
        return {key: change_time for change_time, key in sorted(entries)}

    def dequeue(self, queue: Queue, key: str, change_time: float) -> None:
        """Remove the study from `queue`, unless it has changed since `list_queue` returned `change_time`."""
        file = self._get_queue_file(queue, key)
        with self._acquire_lock(), suppress(FileNotFoundError):
            if file.stat().st_mtime == change_time:
                file.unlink()

    def remove_expired_images(self, retention_seconds: float) -> None:
        """Delete the images of each study without a new instance in `retention_seconds`. Results stay."""
        for key in self.list_keys():
            with self._acquire_lock():
                if (_get_age_seconds(self.get_image_directory(key)) or 0) > retention_seconds:
                    self._get_queue_file("scoring", key).unlink(missing_ok=True)
                    shutil.rmtree(self.get_cache_directory(key), ignore_errors=True)
                    if not self._get_queue_file("delivery", key).exists():  # left by an interrupted attempt
                        shutil.rmtree(self.get_study_directory(key) / "outbox", ignore_errors=True)
                    shutil.rmtree(self.get_image_directory(key))
        for directory in _list_entries(self.root / "retrievals"):
            if (_get_age_seconds(directory) or 0) > retention_seconds:
                shutil.rmtree(directory)

    def erase_participant(self, participant_id: str) -> list[str]:
        """See the function `erase_participant`."""
        erased_id, erased_keys = normalize_id(participant_id), []
        for key in self.list_keys():
            directory = self.get_study_directory(key)
            with self._acquire_lock():
                study = self.load_study(key)
                if study and normalize_id(study.patient_id) != erased_id:
                    continue
                # The record goes first. A directory without one is a remnant, and every erasure removes it.
                self._get_record_file(key).unlink(missing_ok=True)
                self._get_queue_file("scoring", key).unlink(missing_ok=True)
                self._get_queue_file("delivery", key).unlink(missing_ok=True)
                shutil.rmtree(directory)
            if study:
                erased_keys.append(key)
        for directory in _list_entries(self.root / "retrievals"):
            if _may_contain_patient(directory, erased_id):
                shutil.rmtree(directory)
        remove_stale_staging(self.root)
        return erased_keys


def _may_contain_patient(directory: Path, normalized_id: str) -> bool:
    reader = DicomHeaderReader()
    try:
        return any(normalize_id(reader.read(f)[0].patient_id) == normalized_id for f in directory.iterdir())
    except Exception:  # pydicom has no common exception type for a corrupt file.
        return True


def erase_participant(home: SiteDirectory, participant_id: str) -> list[str]:
    """Delete the images, results and records of every study whose PatientID is `participant_id`.

    Returns:
        The keys of the deleted studies.

    Raises:
        StorageError: A study's record is damaged, so its patient is unknown.
    """
    return StudyStore(home).erase_participant(participant_id)
