"""Opening a cohort as a given model requires."""

from pathlib import Path

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.dataset.records import PreparedCohort
from attune.progress import ProgressCallback, ignore_progress


def open_cohort_for_model(
    model: Bundle,
    data: Path,
    options: DataOptions,
    *,
    labels: bool,
    cache: Path | None = None,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> PreparedCohort:
    """Read `data` and prepare its scans with the model's recipe.

    Args:
        model: Supplies the recipe, and the label column unless `options` names one.
        data: A directory of scans, a table of paths or a single scan.
        options: How to read `data`.
        labels: Whether to read diagnoses.
        cache: The directory of prepared scans. None selects the user's cache.
        progress: Called as scans are prepared.
        device: The device that extracts the brain from raw scans.

    Returns:
        The prepared cohort.

    Raises:
        DataError: `data` cannot be read, or has no usable scan.
    """
    if labels and not options.label_column:
        options = options.replace(label_column=model.manifest.label_column)
    return open_cohort(
        data, model.manifest.recipe, options, labels=labels, cache=cache, progress=progress, device=device
    )
