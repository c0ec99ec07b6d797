"""Write scanner-corrected images as a BIDS derivative."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from attune.bundle.serialization import Bundle
from attune.cohort.records import Problem
from attune.cohort.responses import ProblemResponse
from attune.errors import ArgumentError, DataError, ModelError
from attune.imaging.dataset.derivative import write_derivative
from attune.imaging.dataset.records import PreparedCohort
from attune.imaging.volume import Voxels
from attune.models.network import load_weights
from attune.models.scanner_correction import ScannerCorrection
from attune.progress import ProgressCallback, ProgressEvent, ignore_progress
from attune.schema.record import Record
from attune.training.runtime import Runtime, create_runtime
from attune.utils.atomic_io import create_directory_atomically, get_cache_directory
from attune.utils.staging import create_staging_directory
from attune.workflows.image_combat import apply_combat
from attune.workflows.scanner_routing import match_scanners, select_scanner


class Harmonization(Record):
    """How the images of a derivative were corrected. It is stored in `dataset_description.json`."""

    method: str
    # `pooled`, `reference`, or the id of the model to whose source the images are mapped.
    target: str
    preserved: tuple[str, ...] = ()


class HarmonizedScan(Record):
    participant_id: str
    session_id: str | None
    scanner: str | None
    source: Path | None
    path: Path


class HarmonizeResult(Record):
    """The result of `harmonize`, and the output of its `--json`."""

    out: Path
    harmonization: Harmonization
    scans: list[HarmonizedScan]
    problems: list[ProblemResponse]


def load_corrections(model: Bundle) -> list[ScannerCorrection]:
    """Return the correction of each of the model's scanners, or raise `ModelError` if it has none."""
    names: list[str | None] = [fit.name for fit in model.manifest.scanners]
    corrections = []
    for name in names or [None]:
        corrections.append(ScannerCorrection(model.manifest.recipe))
        load_weights(corrections[-1], select_scanner(model, name).get_weights("encoder.scanner"))
    if not all(correction.fitted for correction in corrections):
        raise ModelError(
            f"Model {model.id} has no image correction: only an adapted model of a built-in neural preset, such "
            "as compact, has one. Omit --model, and give the source cohort as --reference."
        )
    return corrections


def _apply_model(
    model: Bundle, cohort: PreparedCohort, runtime: Runtime
) -> tuple[PreparedCohort, Iterator[Voxels]]:
    """Return the scans whose scanner the model covers, and their corrected volumes."""
    corrections = [correction.to(runtime.device) for correction in load_corrections(model)]
    cohort.check_recipe(model.manifest.recipe)
    indices, is_known = match_scanners(model, cohort, runtime)
    if not is_known.any():
        raise DataError(
            f"Model {model.id} was adapted to none of the cohort's scanners. Adapt it to them first."
        )
    message = "The model was not adapted to its scanner, so it is left out."
    problems = [
        Problem("unknown_scanner", str(item.scan.path), message, item.scan)
        for item in cohort.subset(np.flatnonzero(~is_known).tolist()).scans
    ]

    def correct_volume(row: int) -> Voxels:
        volume = torch.tensor(cohort.scans[row].load_volume(), device=runtime.device).float()
        return np.asarray(corrections[indices[row]](volume[None, None])[0, 0].clamp_min(0).cpu())

    rows = np.flatnonzero(is_known).tolist()
    return replace(cohort.subset(rows), problems=(*cohort.problems, *problems)), map(correct_volume, rows)


def harmonize(
    cohort: PreparedCohort,
    out: Path | str,
    *,
    reference: PreparedCohort | None = None,
    model: Bundle | None = None,
    preserve: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> HarmonizeResult:
    """Remove the scanners' effects from the images, and write them as a BIDS derivative in MNI space.

    By default ComBat maps each scanner of `cohort` to the pooled data, and preserves the effects of age and sex.

    Args:
        cohort: The scans to correct.
        out: A new or empty directory.
        reference: A cohort that ComBat maps each scanner to, instead of the pooled data. It is not written.
        model: An adapted model whose fitted scanner correction is applied, instead of ComBat.
        preserve: Further columns whose effects ComBat preserves. `diagnosis` names the label.
        progress: Called as scans are corrected and written.
        device: `auto`, `cpu`, `cuda` or `cuda:N`, for `model`.

    Returns:
        The method, the path of each image, and the problems.

    Raises:
        AttuneError: `out` is not empty, the recipes differ, a scanner has too few participants, a column cannot
            be preserved, or `model` has no correction.
    """
    out, runtime = Path(out), create_runtime(device, progress)
    if model and (reference or preserve):
        raise ArgumentError("--reference and --preserve apply to ComBat. Omit them, or omit --model.")
    if reference and not reference.recipe.is_equivalent(cohort.recipe):
        raise DataError(f"The reference's recipe must be ({cohort.recipe}), got ({reference.recipe}).")
    with (
        create_directory_atomically(out) as directory,
        create_staging_directory(get_cache_directory()) as volume_directory,
    ):
        if model:
            cohort, volumes = _apply_model(model, cohort, runtime)
            harmonization = Harmonization(method="scanner_correction", target=model.id)
        else:
            combat = apply_combat(cohort, reference, preserve)
            cohort, volumes = replace(cohort, problems=(*cohort.problems, *combat.problems)), combat.volumes
            target = "reference" if reference else "pooled"
            harmonization = Harmonization(method="combat", target=target, preserved=tuple(combat.preserved))
        corrected = []
        for done, (item, volume) in enumerate(zip(cohort.scans, volumes, strict=True), 1):
            corrected.append(replace(item, volume_path=volume_directory / f"{done}.npy"))
            np.save(corrected[-1].volume_path, volume.astype(np.float16))
            progress(ProgressEvent("Correcting scans", done, len(cohort)))
        images = write_derivative(
            directory,
            replace(cohort, scans=tuple(corrected)),
            {"label": cohort.label_column} if cohort.label_column else {},
            {
                "Name": "T1 brains in MNI space, corrected for the scanner",
                "Attune": harmonization.model_dump(),
            },
            progress,
            desc="harmonized",
        )
    scans = [
        HarmonizedScan(
            participant_id=item.scan.participant_id,
            session_id=item.scan.session_id,
            scanner=item.scan.scanner,
            source=item.scan.path,
            path=out / image,
        )
        for item, image in zip(cohort.scans, images, strict=True)
    ]
    problems = list(map(ProblemResponse.from_problem, cohort.problems))
    return HarmonizeResult(out=out, harmonization=harmonization, scans=scans, problems=problems)
