"""The result of preprocessing one scan. Field names are JSON keys in the cache and in derivative sidecars."""

from typing import Literal

from attune.imaging.errors import RejectionCode
from attune.schema.record import Record

Matrix = tuple[tuple[float, ...], ...]


class Grid(Record):
    shape: tuple[int, int, int]
    affine: Matrix


class QualityMetrics(Record):
    # Dice coefficient of the brain mask and the template's brain mask.
    dice: float
    # Correlation of local contrast with the template's, inside the eroded brain mask.
    similarity: float
    # Ratio of white matter to gray matter intensity, away from fluid: above 1 in a T1 scan.
    contrast: float
    # Fraction of the template's eroded brain mask that has no signal.
    missing: float
    # Largest fraction of the template's brain that lies beyond one face of the field of view.
    outside: float


class PreprocessingResult(Record):
    # Version 1 measured `quality.contrast` next to fluid as well, which a FLAIR scan can pass.
    version: Literal[1, 2] = 2
    # None if the scan passed quality control.
    code: RejectionCode | None = None
    message: str = ""
    # Checksum of the cached volume, which is also its file name. A rejected scan may have one, for the quality report.
    volume: str | None = None
    # Hash of the source voxels.
    digest: str = ""
    # Count sketch of the volume, for duplicate detection.
    fingerprint: tuple[float, ...] = ()
    # Row-major transform from scanner to MNI coordinates in mm. None if the input was in MNI space.
    to_mni: Matrix | None = None
    # Voxel grid of the source file.
    native: Grid | None = None
    quality: QualityMetrics | None = None
    non_finite_voxels: int = 0
    clipped_voxels: int = 0
    # The affine that ITK reads from the source file, if it is not that of `native`. Set only in derivatives.
    itk_affine: Matrix | None = None
