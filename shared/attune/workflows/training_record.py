"""The private record of the cohort that a model was trained on.

A bundle stores only `cohort_id`, a single hash over the whole cohort, which cannot be tested against one scan
or id. The list of scans stays in the trainer's cache, and can be rebuilt from the unchanged cohort.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from attune.cohort.ids import normalize_id
from attune.errors import StorageError
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.qc.duplicates import find_duplicates
from attune.imaging.result import PreprocessingResult
from attune.schema.json_store import load_record, save_record
from attune.schema.names import normalize_name
from attune.schema.record import Record
from attune.utils.atomic_io import get_cache_directory
from attune.utils.hashing import compute_sha256

# Two visits of one participant are assumed to be at most this far apart.
_MAX_AGE_DIFFERENCE_YEARS = 10
# Without a shared scan, two cohorts share their ids if this many ids occur in both and nearly all agree.
_MIN_SHARED_IDS = 10
_MIN_AGREEING_FRACTION = 0.9


class RecordedScan(Record):
    digest: str
    participant_id: str
    split_group: str
    label: str
    age: float | None
    sex: str | None
    fingerprint: tuple[float, ...]


class TrainingRecord(Record):
    """The labeled scans of a training cohort, including its validation split, in their original order."""

    version: Literal[1] = 1
    scans: tuple[RecordedScan, ...]

    @property
    def cohort_id(self) -> str:
        keys = sorted((scan.digest, scan.split_group, scan.label) for scan in self.scans)
        return compute_sha256(json.dumps(keys).encode())

    def match_scans(self, cohort: PreparedCohort) -> list[int | None]:
        """Return the index of each scan in the record. A rescaled or converted copy also matches."""
        indices = {scan.digest: index for index, scan in enumerate(self.scans)}
        matches = [indices.get(prepared.digest) for prepared in cohort.scans]
        results = [PreprocessingResult(fingerprint=scan.fingerprint) for scan in self.scans]
        results += [prepared.result for prepared in cohort.scans]
        if None in matches and all(result.fingerprint for result in results):
            for index, original_index in find_duplicates(results):
                if original_index < len(self.scans) <= index and matches[index - len(self.scans)] is None:
                    matches[index - len(self.scans)] = original_index
        return matches

    def match_participants(self, cohort: PreparedCohort) -> list[int | None]:
        """Extend `match_scans` to other visits of the recorded participants.

        Unrelated cohorts reuse ids such as sub-001, so an id counts only if age and sex agree and the two
        cohorts demonstrably share their ids.
        """
        scan_matches = self.match_scans(cohort)
        indices = {normalize_id(scan.participant_id): index for index, scan in enumerate(self.scans)}
        id_matches = [indices.get(normalize_id(prepared.scan.participant_id)) for prepared in cohort.scans]
        pairs = [
            None if index is None else (prepared, self.scans[index])
            for prepared, index in zip(cohort.scans, id_matches, strict=True)
        ]
        has_shared_scan = any(
            pair and index is not None and self.scans[index].participant_id == pair[1].participant_id
            for pair, index in zip(pairs, scan_matches, strict=True)
        )
        if not (has_shared_scan or _do_demographics_match([pair for pair in pairs if pair])):
            return scan_matches
        return [
            id_match if scan_match is None and pair and _is_compatible(*pair) else scan_match
            for scan_match, id_match, pair in zip(scan_matches, id_matches, pairs, strict=True)
        ]


def _is_compatible(prepared: PreparedScan, recorded: RecordedScan) -> bool:
    """Return whether the known ages and sexes allow both scans to be of one person."""
    age, sex = prepared.scan.age, prepared.scan.sex
    if sex and recorded.sex and sex != recorded.sex:
        return False
    return age is None or recorded.age is None or abs(age - recorded.age) <= _MAX_AGE_DIFFERENCE_YEARS


def _do_demographics_match(pairs: Sequence[tuple[PreparedScan, RecordedScan]]) -> bool:
    agreement = {
        recorded.participant_id: _is_compatible(prepared, recorded)
        for prepared, recorded in pairs
        if None not in (prepared.scan.age, prepared.scan.sex, recorded.age, recorded.sex)
    }
    return len(agreement) >= _MIN_SHARED_IDS and sum(agreement.values()) >= _MIN_AGREEING_FRACTION * len(
        agreement
    )


def _make_record(cohort: PreparedCohort) -> TrainingRecord:
    scans = (
        RecordedScan(
            digest=prepared.digest,
            participant_id=prepared.scan.participant_id,
            split_group=prepared.split_group,
            label=normalize_name(str(prepared.scan.label)),
            age=prepared.scan.age,
            sex=prepared.scan.sex,
            fingerprint=prepared.result.fingerprint,
        )
        for prepared in cohort.scans
    )
    return TrainingRecord(scans=tuple(scans))


def _get_record_path(cohort_id: str) -> Path:
    return get_cache_directory() / "training-cohorts" / f"{cohort_id}.json"


def _load_record(cohort_id: str) -> TrainingRecord | None:
    with suppress(OSError, StorageError):
        if (record := load_record(TrainingRecord, _get_record_path(cohort_id))).cohort_id == cohort_id:
            return record
    return None


def _count_demographics(record: TrainingRecord) -> int:
    return sum((scan.age is not None) + (scan.sex is not None) for scan in record.scans)


def save_training_record(cohort: PreparedCohort) -> str:
    """Record the labeled `cohort` in the cache, if that is writable, and return its `cohort_id`."""
    record = _make_record(cohort)
    # `cohort_id` does not cover age and sex, and the models that share it need whichever are known.
    earlier_record = _load_record(record.cohort_id)
    if earlier_record is None or _count_demographics(record) >= _count_demographics(earlier_record):
        with suppress(OSError, StorageError):
            save_record(record, _get_record_path(record.cohort_id))
    return record.cohort_id


def find_training_record(cohort_id: str | None, cohort: PreparedCohort) -> TrainingRecord | None:
    """Return the record of `cohort_id`: from the labeled `cohort` if that is the same, else from the cache."""
    if cohort_id is None:
        return None
    if (record := _make_record(cohort)).cohort_id == cohort_id:
        return record
    return _load_record(cohort_id)
