"""Write prepared scans as a BIDS derivative."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path

import numpy as np

from attune.cohort.bids_export import assign_sessions, get_session_directory, write_tables
from attune.cohort.discovery import SIMULATOR_GENERATOR
from attune.cohort.records import Scan
from attune.errors import ArgumentError
from attune.imaging.dataset.cache import compute_digest
from attune.imaging.dataset.itk_transform import read_itk_affine, suppress_itk_warnings, write_itk_transform
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.dataset.resampling import make_mni_image
from attune.imaging.errors import ScanRejectedError
from attune.imaging.io.reader import open_image, read_voxels
from attune.imaging.io.sidecar import Provenance, Sidecar, get_sidecar_path
from attune.imaging.result import PreprocessingResult
from attune.progress import ProgressCallback, ProgressEvent
from attune.schema.recipe import Recipe
from attune.utils.atomic_io import create_file_atomically, write_atomically
from attune.utils.output_detection import mark_output_directory
from attune.utils.output_paths import check_writable
from attune.utils.parallel import map_in_parallel

_SPACE = "MNI152NLin2009aSym"
_TRANSFORM_SUFFIX = f"_from-T1w_to-{_SPACE}_mode-image_xfm.txt"
_DESCRIPTION_FILE = "dataset_description.json"
_ENTITY_ORDER = (
    "task",
    "acq",
    "ce",
    "rec",
    "dir",
    "run",
    "mod",
    "echo",
    "flip",
    "inv",
    "mt",
    "part",
    "chunk",
)
_REPLACED_ENTITIES = ("space", "res", "den", "desc")


def _get_image_suffix(desc: str) -> str:
    return f"_space-{_SPACE}_desc-{desc}_T1w.nii.gz"


def describe_source(data: Path, recipe: Recipe) -> dict[str, object]:
    """Return the `Attune` entry of a description, by which `find_existing_recipe` recognizes the derivative."""
    return {"version": 1, "source": compute_digest(bytes(data.resolve())), "recipe": recipe.model_dump()}


def find_existing_recipe(out: Path, data: Path, recipe: Recipe) -> Recipe | None:
    """Return the recipe of the derivative of `data` in `out`, or None if `out` is absent or empty.

    It equals `recipe` except for its version, so that an update keeps the grid of the existing images.

    Raises:
        ArgumentError: `out` has other content.
    """
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        check_writable(out / _DESCRIPTION_FILE)
        return None
    with suppress(OSError, ValueError, LookupError, TypeError):
        description = json.loads((out / _DESCRIPTION_FILE).read_bytes())["Attune"]
        existing_recipe = recipe.replace(version=description["recipe"]["version"])
        if description == describe_source(data, existing_recipe):
            return existing_recipe
    raise ArgumentError(
        f"{out} exists, and was not created from {data} with these settings. Choose another --out."
    )


def _format_entities(entities: Mapping[str, str]) -> str:
    """Return the source's entities as file name parts, in BIDS order, without those that preprocessing changes."""
    keys = [key for key in entities if key not in _REPLACED_ENTITIES]
    keys.sort(key=lambda key: _ENTITY_ORDER.index(key) if key in _ENTITY_ORDER else len(_ENTITY_ORDER))
    return "".join(f"_{key}-{entities[key]}" for key in keys)


def _assign_file_stems(scans: Sequence[Scan]) -> list[Path]:
    """Return a distinct path prefix for each scan. Only scans whose names would collide get a new run number."""

    def make_stem(scan: Scan, **entities: str) -> Path:
        directory = get_session_directory(scan)
        return (
            directory / "anat" / ("_".join(directory.parts) + _format_entities({**scan.entities, **entities}))
        )

    stems = list(map(make_stem, scans))
    stem_counts = Counter(str(stem).casefold() for stem in stems)  # the file system may ignore case
    used = {name for name, stem_count in stem_counts.items() if stem_count == 1}
    for index, scan in enumerate(scans):
        if stem_counts[str(stems[index]).casefold()] > 1:
            runs = chain([scan.entities.get("run", "1")], map(str, count(1)))
            candidates = (make_stem(scan, run=run) for run in runs)
            stems[index] = next(stem for stem in candidates if str(stem).casefold() not in used)
            used.add(str(stems[index]).casefold())
    return stems


def _add_itk_affine(scan: PreparedScan, *, preprocessed: bool) -> PreprocessingResult:
    """Return the scan's result with `itk_affine` set, if ITK locates the source's voxels differently."""
    result, source = scan.result, scan.scan
    if not result.native or not source.path or source.dicom_files:
        return result
    if preprocessed and get_sidecar_path(source.path).exists() and f"_space-{_SPACE}_" in source.path.name:
        return result  # `native` is the grid of the file that this derivative's image was made from
    affine = read_itk_affine(source.path)
    if affine is None or np.allclose(affine, result.native.affine, atol=1e-3):
        return result
    return result.replace(itk_affine=affine.tolist())


def _is_image_intact(path: Path, voxel_digest: str) -> bool:
    try:
        return compute_digest(read_voxels(open_image(path))[0].data.data) == voxel_digest
    except ScanRejectedError:
        return False


def _write_scan(
    job: tuple[Path, PreparedScan], recipe: Recipe, desc: str, *, preprocessed: bool
) -> list[Path]:
    stem, scan = job
    image, transform = (
        stem.with_name(stem.name + suffix) for suffix in (_get_image_suffix(desc), _TRANSFORM_SUFFIX)
    )
    sidecar, data = get_sidecar_path(image), scan.load_volume().astype(np.float32)
    result = _add_itk_affine(scan, preprocessed=preprocessed)
    provenance = Provenance(recipe=recipe, voxels=compute_digest(data.data), outcome=result)
    sidecar_bytes = (
        Sidecar(AttuneScanner=scan.scan.scanner, Attune=provenance).model_dump_json(indent=2).encode()
    )
    is_current = transform.exists() and sidecar.exists() and sidecar.read_bytes() == sidecar_bytes
    if not (is_current and _is_image_intact(image, provenance.voxels)):
        with create_file_atomically(image, durable=False) as temporary_path:
            make_mni_image(data, recipe).to_filename(temporary_path)
        write_itk_transform(transform, result)
        write_atomically(sidecar, sidecar_bytes)
    return [image, sidecar, transform]


def write_derivative(
    out: Path,
    prepared: PreparedCohort,
    roles: Mapping[str, str],
    description: Mapping[str, object],
    progress: ProgressCallback,
    *,
    desc: str = "preproc",
) -> list[Path]:
    """Create or update the derivative in `out`, and return each scan's image path relative to `out`.

    Args:
        out: The root of the derivative.
        prepared: The scans to write.
        roles: The source table's column for the label and for the scanner, where it has one.
        description: The `Name` and further entries of `dataset_description.json`.
        progress: Called after each scan is written.
        desc: The `desc` entity of the images' names.
    """
    scans = assign_sessions([item.scan for item in prepared.scans])
    sessions = write_tables(out, scans, roles.get("label"), roles.get("scanner"))
    current_paths, images = {*sessions, *(path.with_suffix(".json") for path in sessions)}, []
    jobs = [(out / stem, scan) for stem, scan in zip(_assign_file_stems(scans), prepared.scans, strict=True)]
    with (
        suppress_itk_warnings(),
        map_in_parallel(
            partial(_write_scan, recipe=prepared.recipe, desc=desc, preprocessed=prepared.preprocessed), jobs
        ) as results,
    ):
        for done, files in enumerate(results, 1):
            current_paths.update(files)
            images.append(files[0].relative_to(out))
            progress(ProgressEvent("Writing scans", done, len(jobs)))
    # Delete the files of scans that were withdrawn or rejected since the last run, so that nothing trains on them.
    managed_suffixes = (
        _get_image_suffix(desc),
        get_sidecar_path(Path(_get_image_suffix(desc))).name,
        _TRANSFORM_SUFFIX,
        "_sessions.tsv",
        "_sessions.json",
    )
    for path in list(out.glob("sub-*/**/sub-*")):
        if path.name.endswith(managed_suffixes) and path not in current_paths:
            path.unlink()
    description = {
        **description,
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [
            {"Name": "Attune", "Version": version("attune-mri")},
            *[SIMULATOR_GENERATOR] * prepared.simulated,
        ],
    }
    write_atomically(out / _DESCRIPTION_FILE, json.dumps(description, indent=2))
    write_atomically(out / ".bidsignore", "quality.html\n*_xfm.txt\n")
    mark_output_directory(out)
    return images
