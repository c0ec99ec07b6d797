"""A job's own copy of its cohort, which later changes to the data, the config or the cache do not affect."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from attune.cohort.records import Scan
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.result import PreprocessingResult
from attune.schema.recipe import Recipe
from attune.utils.hashing import compute_sha256
from attune.utils.permissions import create_directory
from attune_site.storage.job_directory import read_job_file, write_job_file

_INDEX_NAME = "index.json"


def save_snapshot(directory: Path, cohort: PreparedCohort, columns: Sequence[str]) -> str:
    """Replace `directory` with a snapshot of `cohort`, and return the checksum that covers all of it.

    Args:
        directory: The destination. Volumes are hard links to the cache where the file system allows.
        cohort: The prepared scans.
        columns: The table columns to keep, besides age and sex.
    """
    shutil.rmtree(directory, ignore_errors=True)
    create_directory(directory, private=True)
    entries = []
    for index, prepared in enumerate(cohort.scans):
        scan, volume_path = prepared.scan, directory / f"{index}.npy"
        content = prepared.volume_path.read_bytes()
        try:
            volume_path.hardlink_to(prepared.volume_path)
            with volume_path.open("rb") as file:
                os.fsync(file.fileno())  # the cache does not
        except OSError:
            write_job_file(volume_path, content)
        entries.append(
            {
                "scan": {
                    "participant_id": scan.participant_id,
                    "session_id": scan.session_id,
                    "age": scan.age,
                    "sex": scan.sex,
                    "columns": {name: value for name, value in scan.columns.items() if name in columns},
                    "scanner": scan.scanner,
                    "id_source": scan.id_source,
                },
                "path": str(scan.path),
                "digest": prepared.digest,
                "split_group": prepared.split_group,
                "result": prepared.result.model_dump(mode="json"),
                "checksum": compute_sha256(content),
            }
        )
    # Not a `Record`: pydantic rejects the surrogates in ids and paths from file names that are not UTF-8.
    document = {"version": 1, "preprocessed": cohort.preprocessed, "scans": entries}
    return write_job_file(directory / _INDEX_NAME, json.dumps(document).encode())


def read_participant_ids(directory: Path, checksum: str) -> list[str]:
    """Return the id of each scan. Raises `StorageError` if the index is missing or has changed."""
    document = json.loads(read_job_file(directory / _INDEX_NAME, checksum))
    return [entry["scan"]["participant_id"] for entry in document["scans"]]


def load_snapshot(directory: Path, checksum: str, recipe: Recipe) -> PreparedCohort:
    """Load and verify a snapshot. Raises `StorageError` if a file is missing or has changed."""
    document = json.loads(read_job_file(directory / _INDEX_NAME, checksum))
    scans = []
    for index, entry in enumerate(document["scans"]):
        volume_path = directory / f"{index}.npy"
        read_job_file(volume_path, entry["checksum"])
        scan, result = Scan(**entry["scan"], path=Path(entry["path"])), PreprocessingResult(**entry["result"])
        scans.append(PreparedScan(scan, volume_path, entry["digest"], entry["split_group"], result))
    return PreparedCohort(recipe, tuple(scans), preprocessed=document["preprocessed"])
