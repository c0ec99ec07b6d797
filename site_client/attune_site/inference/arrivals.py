"""The scans in a watched directory, and their prediction rows."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from attune.bundle.serialization import Bundle
from attune.cohort.records import Cohort, Problem, Scan
from attune.errors import DataError, DivergenceError
from attune.imaging.dataset.cache import list_scan_files
from attune.imaging.dataset.records import PreparedCohort
from attune.training.runtime import Runtime
from attune.workflows.predict import Predictions, predict
from attune_site.inference.watch_state import FileStatus, compute_file_sha256


@dataclass(frozen=True)
class Arrival:
    """One scan, which ends in one row."""

    scan: Scan
    files: dict[Path, FileStatus]
    # Why discovery excluded the scan, if it did.
    problem: Problem | None

    @property
    def key(self) -> frozenset[tuple[Path, FileStatus]]:
        """Changes whenever one of the files does."""
        return frozenset(self.files.items())

    def compute_checksums(self) -> dict[Path, str | None]:
        return {path: compute_file_sha256(path) for path in self.files}

    def has_changed(self) -> bool:
        return any(FileStatus.from_path(path) != status for path, status in self.files.items())


def list_directory_files(directory: Path) -> dict[Path, FileStatus]:
    """Return the status of each accessible file in `directory`. Links are followed, each directory once."""
    files: dict[Path, FileStatus] = {}
    visited_directories = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories.sort()
        files |= _read_statuses([Path(parent, name) for name in names])
    return files


def _read_statuses(paths: Sequence[Path]) -> dict[Path, FileStatus]:
    return {path: status for path in paths if (status := FileStatus.from_path(path))}


def list_arrivals(cohort: Cohort) -> list[Arrival]:
    """Return the scans of `cohort` and those that it excludes. A table row whose file is absent has not arrived."""
    candidates: list[tuple[Scan, Problem | None]] = [(scan, None) for scan in cohort.scans]
    candidates += [(problem.scan, problem) for problem in cohort.problems if problem.scan]
    arrivals: dict[frozenset[Path], Arrival] = {}
    for scan, problem in candidates:
        if files := _read_statuses(list(list_scan_files(scan))):
            arrivals.setdefault(frozenset(files), Arrival(scan, files, problem))
    return list(arrivals.values())


def score_scans(
    model: Bundle, cohort: PreparedCohort, runtime: Runtime
) -> Iterator[tuple[PreparedCohort, Predictions | Problem]]:
    """Yield subsets that cover `cohort`, each with its predictions, or with the reason why it has none."""
    if not cohort.scans:
        return
    try:
        yield cohort, predict(model, replace(cohort, problems=(), rejected=()), runtime)
    except (DataError, DivergenceError) as error:
        if len(cohort) == 1:
            yield cohort, Problem("failed", str(cohort.scans[0].scan.path), str(error))
            return
        for index in range(len(cohort)):  # One scan must not block the others.
            yield from score_scans(model, cohort.subset([index]), runtime)
