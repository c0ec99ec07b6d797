"""Explanation of a cohort: maps, regional scores and pages in a local directory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from attune.bundle.serialization import Bundle
from attune.explain.atlas import Atlas, load_bundle_atlas
from attune.explain.evidence import compute_evidence
from attune.explain.explainer import Explainer, Explanation, get_output_names, make_file_labels
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.dataset.resampling import make_mni_image
from attune.imaging.native import to_native
from attune.imaging.volume import Volume, Voxels
from attune.progress import ProgressEvent
from attune.reports.explanation import ExplanationPages, Visit
from attune.reports.overlays import Orientation
from attune.schema.manifest import Manifest
from attune.training.runtime import Runtime
from attune.utils.atomic_io import create_directory_atomically
from attune.utils.csv_writer import write_csv
from attune.workflows.predict import Predictions, predict
from attune.workflows.scanner_routing import match_scanners, select_scanner
from attune.workflows.subgroup_routing import route_scans

INDEX_FILE_NAME, REGIONS_FILE_NAME = "index.html", "regions.csv"
# Levels between zero and the peak of a map in native space.
_QUANTIZATION_LEVELS = 2000
_REGION_COLUMNS = (
    "participant_id",
    "session_id",
    "class",
    "region",
    "name",
    "score",
    "attention",
    "scan",
    "control_class",
)


def iterate_explanations(
    model: Bundle, cohort: PreparedCohort, runtime: Runtime
) -> Iterator[tuple[int, Explanation]]:
    """Yield each scan's index and explanation, from the scanner's and subgroup's model that `predict` uses."""
    cohort.check_recipe(model.manifest.recipe)
    fits, (scanner_indices, _) = model.manifest.scanners, match_scanners(model, cohort, runtime)
    for scanner_index in np.unique(scanner_indices):
        rows = np.flatnonzero(scanner_indices == scanner_index)
        scanner_model = select_scanner(model, fits[scanner_index].name if fits else None)
        for routed_model, indices in route_scans(scanner_model, cohort.subset(rows)):
            explainer = Explainer(routed_model, runtime)
            for index in rows[indices].tolist():
                yield index, explainer.explain_scan(cohort.scans[index])


@dataclass(frozen=True)
class NativeEvidence:
    """A scan's evidence in the coordinates of its source file, as levels for `blend_overlay`.

    `legend` explains the colors in sentences, and `positive` and `negative` name the ends of the scale.
    """

    levels: Volume
    legend: str
    positive: str
    negative: str


def compute_native_evidence(
    model: Bundle, scan: PreparedScan, scanner: str | None, runtime: Runtime
) -> NativeEvidence:
    """Return the map that the page of `scan` shows first. `scanner` is its `PredictionRow.scanner_fit`."""
    recipe = model.manifest.recipe
    ((_, explanation),) = iterate_explanations(
        select_scanner(model, scanner), PreparedCohort(recipe, (scan,)), runtime
    )
    (evidence,) = compute_evidence(explanation, model.manifest)
    from_mni, legend = np.linalg.inv(scan.result.to_mni or np.eye(4)), evidence.legend
    return NativeEvidence(
        Volume(evidence.levels, from_mni @ recipe.affine), legend.text, legend.positive, legend.negative
    )


def _make_file_stems(cohort: PreparedCohort) -> list[str]:
    scans = [prepared.scan for prepared in cohort.scans]
    return make_file_labels("_".join(filter(None, (scan.participant_id, scan.session_id))) for scan in scans)


def _quantize_image(image: nib.Nifti1Image) -> nib.Nifti1Image:
    """Convert to scaled integers, which compress to a fifth of the size. Zero is preserved exactly."""
    data = np.asarray(image.dataobj)
    step = float(np.abs(data).max()) / _QUANTIZATION_LEVELS or 1.0
    quantized = nib.Nifti1Image(
        np.rint(data / step).astype(np.int16), image.affine, image.header, dtype=np.int16
    )
    quantized.header.set_slope_inter(step, 0)
    return quantized


def write_maps(directory: Path, explanation: Explanation, manifest: Manifest) -> None:
    """Write each map of each output to the new `directory`, in MNI space and on the scan's native grid."""

    def write_map(label: str, kind: str, volume: Voxels) -> None:
        native = _quantize_image(to_native(volume, explanation.scan, manifest.recipe))
        for space, image in {"MNI": make_mni_image(volume, manifest.recipe), "native": native}.items():
            image.to_filename(directory / f"{directory.name}_space-{space}_label-{label}_{kind}.nii.gz")

    directory.mkdir()
    # Resampling and compression take most of the time, and both release the GIL.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        futures = [
            pool.submit(write_map, label, kind, volume)
            for kind, maps in explanation.maps.items()
            for label, volume in zip(make_file_labels(get_output_names(manifest)), maps, strict=True)
        ]
    for future in futures:
        future.result()


def _make_region_rows(
    explanation: Explanation, stem: str, manifest: Manifest, atlas: Atlas
) -> Iterator[list[object]]:
    scan, control_class = explanation.scan.scan, manifest.get_control_class()
    scores = {kind: atlas.compute_scores(maps) for kind, maps in explanation.maps.items()}
    for class_index, name in enumerate(get_output_names(manifest)):
        for region_index, region in enumerate(atlas.regions):
            values = [
                float(f"{scores[kind][class_index, region_index]:.6g}") if kind in scores else None
                for kind in ("shap", "attention")
            ]
            yield [
                scan.participant_id,
                scan.session_id,
                name,
                region.number,
                region.name,
                *values,
                stem,
                control_class,
            ]


def explain(
    model: Bundle,
    cohort: PreparedCohort,
    output_directory: Path,
    runtime: Runtime,
    *,
    atlas: Atlas | None = None,
    orientation: Orientation = "radiological",
) -> Predictions:
    """Write the predictions, maps, regional scores and pages of every scan, and list the scans left out.

    Args:
        model: The model to explain.
        cohort: Scans prepared with the model's recipe.
        output_directory: A new or empty directory. It is filled completely or not at all.
        runtime: The device and progress callback.
        atlas: The regions to score. The default is the model's. Without any, regions.csv is omitted.
        orientation: The orientation of the pages' images.

    Returns:
        The predictions that are explained.

    Raises:
        ArgumentError: `output_directory` is not empty.
        DataError: `cohort` has another recipe than the model.
        DivergenceError: The model's scores are not finite.
    """
    atlas, stems = atlas or load_bundle_atlas(model), _make_file_stems(cohort)

    def write_scans() -> Iterator[list[object]]:
        """Yield the rows of regions.csv as each scan is written, so that they are never all in memory."""
        runtime.progress(ProgressEvent("explain", 0, len(cohort)))
        for count, (index, explanation) in enumerate(iterate_explanations(model, cohort, runtime), 1):
            write_maps(staged / stems[index], explanation, model.manifest)
            pages.write_scan_page(index, explanation)
            if atlas:
                yield from _make_region_rows(explanation, stems[index], model.manifest, atlas)
            runtime.progress(ProgressEvent("explain", count, len(cohort)))

    with create_directory_atomically(output_directory) as staged:
        predictions = predict(model, cohort, runtime)
        predictions.save(staged / "predictions.csv")
        visits = [
            Visit(scan, row, f"{stem}/{stem}.html")
            for scan, row, stem in zip(predictions.scans, predictions.rows, stems, strict=False)
        ]
        pages = ExplanationPages(staged, model, visits, atlas, orientation)
        write_csv(staged / REGIONS_FILE_NAME, _REGION_COLUMNS, write_scans())
        if not atlas:
            (staged / REGIONS_FILE_NAME).unlink()
        pages.write_index_page(INDEX_FILE_NAME, predictions.rows[len(cohort) :], predictions.warnings)
    return predictions
