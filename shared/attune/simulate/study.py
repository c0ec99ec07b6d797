"""Write a simulated study: a source and three hospitals, each a BIDS directory."""

import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import nibabel as nib
import numpy as np

from attune.cohort.discovery import SIMULATOR_GENERATOR
from attune.errors import DataError
from attune.imaging.dataset.cache import compute_digest
from attune.imaging.dataset.resampling import make_mni_image
from attune.imaging.io.sidecar import Provenance, Sidecar, get_sidecar_path
from attune.progress import ProgressCallback, ProgressEvent, ignore_progress
from attune.schema.recipe import Recipe
from attune.simulate.anatomy import Brain, load_real_brains, load_template_brain
from attune.simulate.cohort_generator import Hospital, SimulatedScan, generate_cohort
from attune.simulate.diseases import DISEASES, Disease
from attune.simulate.scanners import Scanner
from attune.simulate.settings import StudySettings
from attune.utils.atomic_io import create_directory_atomically
from attune.utils.csv_writer import write_csv

_MIN_BRAIN_COUNT = 32
# Each site differs from the source as a real cohort differs from London's: north as Novosibirsk's, and east as
# Barcelona's. West differs in the opposite direction. `python -m benchmarks.simulator` compares them.
SOURCE_SCANNER = Scanner(blur=(0.6, 0.6, 0.6), noise=0.015, shading=0.05)
_NORTH_SCANNER = Scanner(
    blur=(1.25, 1.25, 1.25),
    noise=0.015,
    shading=0.15,
    distortion=2.2,
    gray_level=0.78,
    mask_margin=-1.0,
    mask_variation=0.5,
    head_scale=(1.03, 0.96, 0.98),
)
_EAST_SCANNER = Scanner(
    blur=(1.0, 1.0, 1.4),
    noise=0.02,
    shading=0.15,
    distortion=2.2,
    gray_level=0.72,
    mask_margin=-2.0,
    mask_variation=1.0,
    head_scale=(0.99, 0.93, 0.99),
)
_WEST_SCANNER = Scanner(
    blur=(1.2, 1.2, 0.8),
    noise=0.03,
    shading=0.15,
    distortion=2.2,
    gray_level=1.06,
    mask_margin=1.0,
    mask_variation=0.5,
    head_scale=(1.0, 1.04, 1.03),
)
# Bias correction works on 6 mm voxels, so a study on a grid that coarse skips preprocessing.
_MIN_COARSE_VOXEL_MM = 6.0
# The fraction of a scanner's shading that preprocessing leaves.
_RESIDUAL_SHADING = 0.3


def make_hospitals(settings: StudySettings) -> list[Hospital]:
    """Return three sites whose scanners and patients all differ from the source's."""
    scan_count, seed = settings.site_scans, 10 * settings.seed
    return [
        Hospital("north", scan_count, replace(_NORTH_SCANNER, seed=seed + 1), 0.5),
        Hospital("east", scan_count, replace(_EAST_SCANNER, seed=seed + 2), 0.2),
        Hospital("west", scan_count, replace(_WEST_SCANNER, seed=seed + 3), 0.65, (45, 85)),
    ]


def generate_study_cohort(
    hospital: Hospital, disease: Disease, brains: Sequence[Brain], grid: Recipe, rng: np.random.Generator
) -> Generator[SimulatedScan, None, None]:
    """Yield preprocessed scans or, on a coarse grid, a cheap approximation of them."""
    if grid.voxel_size < _MIN_COARSE_VOXEL_MM:
        from attune.simulate.acquisition import generate_preprocessed_cohort  # imports ITK

        return generate_preprocessed_cohort(hospital, disease, brains, grid, rng)
    scanner = replace(hospital.scanner, shading=_RESIDUAL_SHADING * hospital.scanner.shading)
    return generate_cohort(replace(hospital, scanner=scanner), disease, brains, grid, rng)


def split_brains(brains: Sequence[Brain], rng: np.random.Generator) -> tuple[list[Brain], ...]:
    """Return disjoint sets: half for the source, a quarter for adaptation and a quarter for testing."""
    if len(brains) < _MIN_BRAIN_COUNT:
        raise DataError(f"anatomy must have at least {_MIN_BRAIN_COUNT} usable brains, got {len(brains)}.")
    parts = np.split(rng.permutation(len(brains)), [len(brains) // 2, 3 * len(brains) // 4])
    return tuple([brains[index] for index in part] for part in parts)


def _write_image(path: Path, simulated: SimulatedScan, grid: Recipe) -> None:
    """A preprocessed scan gets the sidecar of a derivative, which records its transform and so its head size."""
    if simulated.result is None:
        image = nib.Nifti1Image((simulated.volume * 1000).round().astype(np.int16), grid.affine)
        image.set_sform(grid.affine, "mni")
        image.to_filename(path)
        return
    make_mni_image(simulated.volume, grid).to_filename(path)
    digest = compute_digest(simulated.volume.data)
    provenance = Provenance(recipe=grid, voxels=digest, outcome=simulated.result.replace(digest=digest))
    get_sidecar_path(path).write_text(Sidecar(Attune=provenance).model_dump_json())


def write_cohort(
    directory: Path, scans: Iterable[SimulatedScan], grid: Recipe, *, labels: bool = True
) -> None:
    rows = []
    for simulated in scans:
        scan = simulated.scan
        parts = [part for part in (scan.participant_id, scan.session_id) if part]
        path = directory.joinpath(*parts, "anat", "_".join([*parts, "T1w.nii.gz"]))
        path.parent.mkdir(parents=True)
        _write_image(path, simulated, grid)
        row = {
            "participant_id": scan.participant_id,
            "session_id": scan.session_id,
            "age": scan.age,
            "sex": scan.sex,
        }
        rows.append(row | ({"diagnosis": scan.label} if labels else {}))
    header = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    write_csv(directory / "participants.tsv", header, ([row[name] for name in header] for row in rows))
    description = {
        "Name": "Simulated scans",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [SIMULATOR_GENERATOR],
    }
    (directory / "dataset_description.json").write_text(json.dumps(description, indent=2))


def write_study(
    output_directory: Path,
    settings: StudySettings | None = None,
    *,
    anatomy: Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Path]:
    """Write the labeled `source`, and for each site an unlabeled `NAME` and a labeled `NAME-test`.

    `attune.api.simulate_study` documents the arguments. Returns each cohort's directory by name.
    """
    settings = settings or StudySettings()
    grid, disease = Recipe(voxel_size=settings.voxel_size), DISEASES[settings.disease]
    rng = np.random.default_rng(settings.seed)
    with create_directory_atomically(output_directory) as staged:
        source_brains, site_brains, test_brains = (
            split_brains(load_real_brains(anatomy), rng) if anatomy else [[load_template_brain()]] * 3
        )
        plan = [(Hospital("source", settings.source_scans, SOURCE_SCANNER), source_brains, True)]
        for site in make_hospitals(settings):
            test = replace(
                site, name=f"{site.name}-test", scan_count=settings.test_scans, patient_fraction=None
            )
            plan += [(site, site_brains, False), (test, test_brains, True)]
        total, done = sum(hospital.scan_count for hospital, _, _ in plan), count(1)

        def report_progress(scan: SimulatedScan) -> SimulatedScan:
            progress(ProgressEvent("simulate", next(done), total))
            return scan

        progress(ProgressEvent("simulate", 0, total))
        for hospital, brains, labels in plan:
            with closing(generate_study_cohort(hospital, disease, brains, grid, rng)) as scans:
                write_cohort(staged / hospital.name, map(report_progress, scans), grid, labels=labels)
    return {hospital.name: output_directory / hospital.name for hospital, _, _ in plan}
