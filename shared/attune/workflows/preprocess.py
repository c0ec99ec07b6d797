"""Service functions of the `check` and `preprocess` commands."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from attune.cohort.loader import load_cohort, load_scans
from attune.cohort.options import DEFAULT_OPTIONS, DataOptions
from attune.cohort.records import Cohort, Problem
from attune.cohort.responses import ProblemResponse
from attune.imaging.dataset.builder import prepare_cohort, require_scans
from attune.imaging.dataset.records import PreparedCohort
from attune.imaging.errors import ScanRejectedError
from attune.imaging.io.reader import open_image
from attune.imaging.result import QualityMetrics
from attune.progress import ProgressCallback, ignore_progress
from attune.schema.recipe import Recipe
from attune.schema.record import Record
from attune.utils.atomic_io import create_directory_atomically

_DEFAULT_RECIPE = Recipe()
_REPORT_FILE = "quality.html"


@dataclass(frozen=True)
class Derivative:
    """The output of `preprocess`.

    Attributes:
        cohort: The scans that were written, and the problems of the rest.
        images: The image path of each scan in `cohort`.
        report: The path of the quality report.
    """

    cohort: PreparedCohort
    images: list[Path]
    report: Path


class WrittenScan(Record):
    participant_id: str
    session_id: str | None
    source: Path | None
    path: Path
    quality: QualityMetrics | None


class PreprocessResponse(Record):
    """The output of `preprocess --json`."""

    out: Path
    report: Path
    scans: list[WrittenScan]
    problems: list[ProblemResponse]


def build_preprocess_response(out: Path, derivative: Derivative) -> PreprocessResponse:
    scans = [
        WrittenScan(
            participant_id=item.scan.participant_id,
            session_id=item.scan.session_id,
            source=item.scan.path,
            path=image,
            quality=item.result.quality,
        )
        for item, image in zip(derivative.cohort.scans, derivative.images, strict=True)
    ]
    problems = list(map(ProblemResponse.from_problem, derivative.cohort.problems))
    return PreprocessResponse(out=out, report=derivative.report, scans=scans, problems=problems)


def check_headers(data: Path, options: DataOptions = DEFAULT_OPTIONS, *, labels: bool = True) -> Cohort:
    """Call `load_cohort`, and move scans with invalid image headers to `problems`. No voxel is read."""
    cohort = load_cohort(data, options, labels=labels)
    scans, problems = [], list(cohort.problems)
    for scan in cohort.scans:
        try:
            if scan.path and not scan.dicom_files:
                open_image(scan.path)
            scans.append(scan)
        except ScanRejectedError as rejection:
            problems.append(Problem(rejection.code, str(scan.path), str(rejection), scan))
    return replace(cohort, scans=tuple(scans), problems=tuple(problems))


def preprocess(
    data: Path,
    out: Path,
    recipe: Recipe = _DEFAULT_RECIPE,
    options: DataOptions = DEFAULT_OPTIONS,
    *,
    cache: Path | None = None,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> Derivative:
    """Write the scans that pass quality control as a BIDS derivative, or update an existing one.

    Args:
        data: A directory of scans, a table with a path column, or one scan.
        out: A new or empty directory, or an earlier derivative of `data` with the same recipe.
        recipe: The output grid and intensity normalization.
        options: How to read the table and select scans.
        cache: The cache directory. The default is `ATTUNE_CACHE`, or the user's cache directory.
        device: The device for brain extraction: `auto`, `cpu` or `cuda[:N]`.
        progress: Called after each scan is preprocessed, and after each is written.

    Returns:
        The cohort and the paths that were written.

    Raises:
        ArgumentError: `out` has other content.
        DataError: `data` cannot be read, or no scan passes quality control.
    """
    from attune.imaging.dataset import derivative  # imports ITK, which `check_headers` does not need
    from attune.reports.quality import write_quality_page

    cohort = load_scans(data, options)
    existing_recipe = derivative.find_existing_recipe(out, data, recipe)
    prepared = prepare_cohort(
        cohort, existing_recipe or recipe, cache=cache, device=device, progress=progress
    )
    require_scans(prepared, data)
    description = {
        "Name": "T1 brains, bias-corrected and aligned to MNI space",
        "Attune": derivative.describe_source(data, prepared.recipe),
    }
    with nullcontext(out) if existing_recipe else create_directory_atomically(out) as directory:
        images = derivative.write_derivative(directory, prepared, cohort.roles, description, progress)
        write_quality_page(directory / _REPORT_FILE, prepared)
    return Derivative(prepared, [out / image for image in images], out / _REPORT_FILE)
