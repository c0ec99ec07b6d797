"""Preprocess a cohort in parallel. Scans whose files are unchanged are read from the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from attune.cohort.loader import load_scans
from attune.cohort.options import DEFAULT_OPTIONS, DataOptions
from attune.cohort.records import Cohort, Problem, Scan, format_problems
from attune.errors import DataError
from attune.imaging.dataset.cache import VolumeCache, compute_file_stamp
from attune.imaging.dataset.records import PreparedCohort, PreparedScan, RejectedScan
from attune.imaging.qc.duplicates import assign_split_groups, find_duplicates
from attune.imaging.result import PreprocessingResult
from attune.progress import ProgressCallback, ProgressEvent, ignore_progress
from attune.schema.recipe import Recipe
from attune.utils.parallel import map_in_parallel
from attune.utils.text import format_count

_STAGE = "Preparing scans"


def _list_notices(scan: Scan, result: PreprocessingResult) -> Iterator[Problem]:
    if result.non_finite_voxels:
        voxels = format_count(result.non_finite_voxels, "voxel")
        message = f"NaN or infinite values in {voxels} are treated as background."
        yield Problem("non_finite", str(scan.path), message)
    if result.clipped_voxels:
        voxels = format_count(result.clipped_voxels, "voxel")
        message = f"Extreme values in {voxels} are clipped to the neighbors' level."
        yield Problem("clipped", str(scan.path), message)


def _assemble_cohort(
    cohort: Cohort, results: Sequence[PreprocessingResult], recipe: Recipe, cache: VolumeCache
) -> PreparedCohort:
    problems, passed, rejected = list(cohort.problems), [], []
    for scan, result in zip(cohort.scans, results, strict=True):
        volume_path = cache.get_volume_path(result.volume) if result.volume else None
        if result.code or not volume_path:
            problems.append(Problem(result.code or "unreadable", str(scan.path), result.message, scan))
            rejected.append(RejectedScan(scan, result, volume_path))
            continue
        passed.append(PreparedScan(scan, volume_path, result.digest, scan.participant_id, result))
        problems += _list_notices(scan, result)
    duplicates = list(find_duplicates([item.result for item in passed]))
    for index, first_index in duplicates:
        message = f"Probably the same scan as {passed[first_index].scan.path}. The two always share a split."
        problems.append(Problem("duplicate", str(passed[index].scan.path), message))
    if duplicates:
        groups = assign_split_groups([item.scan.participant_id for item in passed], duplicates)
        passed = [replace(item, split_group=group) for item, group in zip(passed, groups, strict=True)]
    return PreparedCohort(
        recipe,
        tuple(passed),
        tuple(problems),
        tuple(rejected),
        cohort.preprocessed,
        simulated=cohort.simulated,
    )


def prepare_cohort(
    cohort: Cohort,
    recipe: Recipe,
    *,
    cache: Path | None = None,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> PreparedCohort:
    """Preprocess each scan of a loaded cohort. See `open_cohort` for the arguments.

    Returns:
        The cohort, which may be empty. Scans that fail quality control are in its `rejected` and `problems`.
    """
    volume_cache = VolumeCache(cache, recipe, preprocessed=cohort.preprocessed)
    results = [volume_cache.get(key) if (key := compute_file_stamp(scan)) else None for scan in cohort.scans]
    if uncached := [index for index, result in enumerate(results) if result is None]:
        # A cohort that is in the cache needs neither nibabel nor SciPy's filters, which take 0.3 s to import.
        from attune.imaging.dataset.scan_preparation import prepare_scan

        prepare = partial(
            prepare_scan, recipe=recipe, cache=volume_cache, preprocessed=cohort.preprocessed, device=device
        )
        cached_count, scans = len(results) - len(uncached), [cohort.scans[index] for index in uncached]
        progress(ProgressEvent(_STAGE, cached_count, len(results)))
        is_raw = not cohort.preprocessed
        with map_in_parallel(prepare, scans, uses_torch=is_raw, uses_itk=is_raw) as new_results:
            for done, (index, result) in enumerate(zip(uncached, new_results, strict=True), cached_count + 1):
                results[index] = result
                progress(ProgressEvent(_STAGE, done, len(results)))
    return _assemble_cohort(cohort, [result for result in results if result], recipe, volume_cache)


def require_scans(prepared: PreparedCohort, data: Path) -> PreparedCohort:
    """Return `prepared`, or raise `DataError` with the rejection reasons if it is empty."""
    if not prepared.scans:
        reasons = prepared.problems[-len(prepared.rejected) :]
        raise DataError(f"No scan in {data} can be used.{format_problems(reasons, limit=5)}")
    return prepared


def open_cohort(
    data: Path,
    recipe: Recipe,
    options: DataOptions = DEFAULT_OPTIONS,
    *,
    labels: bool = True,
    cache: Path | None = None,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> PreparedCohort:
    """Load a cohort and preprocess its scans.

    Args:
        data: A directory of scans, a table with a path column, or one scan.
        recipe: The output grid and intensity normalization.
        options: How to read the table and select scans.
        labels: Whether to read diagnoses.
        cache: The cache directory. The default is `ATTUNE_CACHE`, or the user's cache directory.
        device: The device for brain extraction: `auto`, `cpu` or `cuda[:N]`.
        progress: Called after each scan that is not in the cache.

    Returns:
        A cohort with at least one scan.

    Raises:
        DataError: `data` cannot be read, or no scan passes quality control.
        DeviceError: A raw scan needs `device`, and it is unavailable.
    """
    cohort = load_scans(data, options, labels=labels)
    prepared = prepare_cohort(cohort, recipe, cache=cache, device=device, progress=progress)
    return replace(require_scans(prepared, data), label_column=options.label_column)
