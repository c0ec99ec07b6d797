"""Reads the site's own data for a job, and distinguishes unavailable data from unusable data."""

import os
from pathlib import Path

from attune.cohort.loader import load_cohort
from attune.errors import DataError, DataUnavailableError
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.dataset.records import PreparedCohort
from attune.progress import ProgressCallback
from attune.schema.recipe import Recipe
from attune_site.config import SiteConfig

# Problem codes that a transient fault, such as an interrupted network share, can cause.
_READ_ERROR_CODES = frozenset({"missing", "unreadable", "failed"})


def open_site_cohort(
    config: SiteConfig, recipe: Recipe, cache: Path, progress: ProgressCallback
) -> PreparedCohort:
    """Load and preprocess `config.data`, without diagnoses.

    Raises:
        DataUnavailableError: The data is missing, empty or unreadable, as when a share is not mounted.
        DataError: The data is readable but unusable.
    """

    def read_cohort() -> PreparedCohort:
        options = config.data_options
        try:
            return open_cohort(
                config.data,
                recipe,
                options,
                labels=False,
                cache=cache,
                device=config.device,
                progress=progress,
            )
        except (DataError, OSError):
            _check_data_available(config)
            raise

    cohort = read_cohort()
    if any(problem.code in _READ_ERROR_CODES for problem in cohort.problems):
        # An outage during the first pass must not shrink the cohort. The other scans are cached by now.
        cohort = read_cohort()
    return cohort


def _check_data_available(config: SiteConfig) -> None:
    data = config.data
    try:
        # An unmounted share leaves an empty mount point.
        is_empty = data.is_dir() and not any(data.iterdir())
        cohort = None if is_empty else load_cohort(data, config.data_options, labels=False, allow_empty=True)
    except OSError as error:
        raise DataUnavailableError(f"Cannot read {data}: {error.strerror}.") from None
    if cohort is None:
        raise DataUnavailableError(f"{data} is empty. Check that it is mounted.")
    scans = [*cohort.scans, *(problem.scan for problem in cohort.problems if problem.scan)]
    paths = [scan.path for scan in scans if scan.path]
    if paths and not any(os.access(path, os.R_OK) for path in paths):
        raise DataUnavailableError(f"No scan in {data} can be opened, for example {paths[0]}.")
