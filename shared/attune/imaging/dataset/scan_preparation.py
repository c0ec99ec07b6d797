"""Read and preprocess one scan, and store the result in the cache."""

import numpy as np
from numpy.typing import NDArray

from attune.cohort.records import Scan
from attune.imaging.dataset.cache import VolumeCache, compute_digest, compute_file_stamp
from attune.imaging.errors import ScanRejectedError
from attune.imaging.io.reader import read_scan
from attune.imaging.io.sidecar import Provenance, read_provenance
from attune.imaging.preprocessing.pipeline import run_pipeline
from attune.imaging.qc import checks as qc_checks
from attune.imaging.result import PreprocessingResult
from attune.imaging.volume import Volume
from attune.schema.recipe import Recipe


def _process_volume(
    volume: Volume, provenance: Provenance | None, recipe: Recipe, *, preprocessed: bool, device: str
) -> tuple[PreprocessingResult, NDArray[np.float16] | None]:
    """Call `run_pipeline`, unless `volume` is an unmodified image of a derivative with this recipe."""
    if not provenance or not provenance.recipe.is_equivalent(recipe):
        return run_pipeline(volume, recipe, preprocessed=preprocessed, device=device)
    result = provenance.outcome
    if result.version == 1 and recipe.voxel_size <= qc_checks.GRID.voxel_size:  # may be a FLAIR scan
        rechecked = run_pipeline(volume, recipe, preprocessed=True)[0]
        result = rechecked if rechecked.code == "not_t1" else result
    return result, volume.data.astype(np.float16)


def prepare_scan(
    scan: Scan, recipe: Recipe, cache: VolumeCache, *, preprocessed: bool, device: str
) -> PreprocessingResult:
    file_stamp = compute_file_stamp(scan)  # before reading, so that a concurrent write invalidates the entry
    try:
        volume, non_finite_count, native_grid = read_scan(scan)
    except ScanRejectedError as rejection:  # not cached: read errors can be transient, as on a network share
        return PreprocessingResult(code=rejection.code, message=str(rejection))
    voxel_digest = compute_digest(volume.data.data)
    provenance = read_provenance(scan.path, voxel_digest) if preprocessed and scan.path else None
    affine_bytes = (volume.affine.round(4) + 0).tobytes()  # adding 0 turns -0.0 into 0.0
    content_key = compute_digest(
        f"{voxel_digest}{volume.data.shape}{provenance is None}".encode(), affine_bytes
    )
    result = cache.get(content_key)
    if result is None:
        try:
            result, data = _process_volume(
                volume, provenance, recipe, preprocessed=preprocessed, device=device
            )
        except (ArithmeticError, LookupError, MemoryError, RuntimeError, ValueError) as error:
            return PreprocessingResult(code="failed", message=f"Preprocessing failed: {error!r:.300}")
        result = result.replace(volume=None if data is None else cache.put_volume(data))
        cache.put(content_key, result)
    if provenance:  # a derivative's image keeps the identity and transform of its source scan
        result = provenance.outcome.replace(
            code=result.code, message=result.message, volume=result.volume, quality=result.quality
        )
    else:
        result = result.replace(digest=voxel_digest, native=native_grid, non_finite_voxels=non_finite_count)
    if file_stamp:
        cache.put(file_stamp, result)
    return result
