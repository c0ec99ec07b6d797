"""Read NIfTI, MGH and DICOM scans into RAS axis order, after validating their headers."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.openers import ImageOpener
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import array_from_file

from attune.cohort.dicom import read_series_shape
from attune.cohort.records import Scan
from attune.imaging.errors import ScanRejectedError
from attune.imaging.io.dicom_conversion import convert_series
from attune.imaging.result import Grid
from attune.imaging.volume import Affine, Volume, get_voxel_spacing
from attune.utils.host_resources import get_scratch_directory
from attune.utils.staging import create_staging_directory

MAX_VOXEL_COUNT = 800**3
MAX_AXIS_LENGTH = 2048
_MAX_GZIP_RATIO = 1032
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI unit code: meters and micrometers
_MAX_SPACING_RATIO = 1.3
# A head scan's field of view is within a factor of 2 of this along each axis.
_TYPICAL_EXTENT_MM = 210.0

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # it logs each header field that it repairs


@contextmanager
def _reject_read_errors() -> Iterator[None]:
    try:
        yield
    except ScanRejectedError:
        raise
    except Exception as error:  # nibabel, gzip and zlib share no exception type for a corrupt file
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ScanRejectedError("unreadable", f"The file is corrupt or unreadable ({cause}).") from error


def _check_orientation(image: Any) -> None:
    def make_error(cause: str) -> ScanRejectedError:
        message = f"{cause}, so left and right are unknown. Convert it again."
        return ScanRejectedError("no_orientation", message)

    if isinstance(image, nib.Nifti1Pair):
        has_sform, has_qform = image.header["sform_code"], image.header["qform_code"]
        if not has_sform and not has_qform:
            raise make_error("Neither sform nor qform is set")
        if has_sform and has_qform and np.linalg.det(image.get_sform()) * image.header["pixdim"][0] < 0:
            raise make_error("The sform and qform have opposite handedness")
    elif not isinstance(image, nib.MGHImage):
        raise make_error("The Analyze format stores no orientation")
    if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine[:3, :3]) < 3:
        raise make_error("The voxel-to-world matrix is singular or not finite")


def _format_shape(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_VOXEL_COUNT or max(shape) > MAX_AXIS_LENGTH:
        raise ScanRejectedError(
            "too_large",
            f"The header declares {_format_shape(shape)} voxels; "
            f"the limit is 800³ in total and {MAX_AXIS_LENGTH} per axis.",
        )


def _load_image(path: Path) -> Any:
    # `nib.load` opens a file twice to identify its format, which is a quarter of the cost of `check`.
    if path.name.endswith((".nii", ".nii.gz")):
        with suppress(HeaderDataError):
            return nib.Nifti1Image.from_filename(path)
    return nib.load(path)


def open_image(path: Path) -> Any:
    """Return a nibabel image with a validated header. No voxel is read.

    Raises:
        ScanRejectedError: The header is unreadable, or does not describe one oriented 3D volume.
    """
    with _reject_read_errors():
        image = _load_image(path)
        shape = tuple(map(int, image.shape))
        _check_size(shape[:3])
        if len(shape) < 3 or min(shape[:3]) < 8 or math.prod(shape[3:]) != 1:
            raise ScanRejectedError("not_3d", f"Expected one 3D volume, got {_format_shape(shape)} voxels.")
        if image.get_data_dtype().kind not in "iuf":
            raise ScanRejectedError("not_t1", "Expected real-valued voxels, got RGB or complex values.")
        _check_orientation(image)
        data_path = Path(image.dataobj.file_like)
        max_ratio = _MAX_GZIP_RATIO if data_path.suffix.lower() in (".gz", ".mgz") else 1
        required_bytes = image.dataobj.offset + math.prod(shape) * image.get_data_dtype().itemsize
        if required_bytes > data_path.stat().st_size * max_ratio:
            message = f"The file is truncated: too short for {_format_shape(shape)} voxels."
            raise ScanRejectedError("unreadable", message)
        return image


def _select_nifti_affine(image: Any) -> Affine:
    """Return nibabel's affine (the sform, else the qform), unless the sform lacks the voxel size.

    Some tools write a pure rotation as the sform. `pixdim` then differs from the sform's spacing by more than a
    registration would scale it, and gives a field of view that is closer to the size of a head.
    """
    affine = np.array(image.affine, dtype=np.float64)
    spacing, pixdim = get_voxel_spacing(affine), np.abs(image.header["pixdim"][1:4])
    if not (pixdim > 0).all() or np.abs(np.log(spacing / pixdim)).max() < np.log(_MAX_SPACING_RATIO):
        return affine
    sform_error, pixdim_error = np.abs(
        np.log(np.array([spacing, pixdim]) * image.shape[:3] / _TYPICAL_EXTENT_MM)
    )
    if pixdim_error.max() > np.log(2) or pixdim_error.sum() >= sform_error.sum():
        return affine
    if image.header["qform_code"]:
        return np.array(image.get_qform(), dtype=np.float64)
    affine[:3, :3] *= pixdim / spacing
    return affine


def get_world_affine(image: Any) -> Affine:
    """Return the voxel-to-world affine in mm. The header's unit applies only if mm would be implausible."""
    if not isinstance(image, nib.Nifti1Pair):
        return np.array(image.affine, dtype=np.float64)
    affine = _select_nifti_affine(image)
    if not 0.05 < get_voxel_spacing(affine).mean() < 20:
        affine[:3] *= _MM_PER_UNIT.get(int(image.header["xyzt_units"]) % 8, 1.0)
    return affine


@contextmanager
def open_scan(scan: Scan) -> Iterator[Any]:
    """Yield the scan as a nibabel image. A converted DICOM series is deleted on exit."""
    if scan.path is None:
        raise ScanRejectedError("unreadable", "The row has no scan.")
    if not scan.dicom_files:
        yield open_image(scan.path)
        return
    with create_staging_directory(get_scratch_directory()) as directory:
        with _reject_read_errors():
            _check_size(read_series_shape(scan.dicom_files))
            converted_path = convert_series(scan.dicom_files, directory)
        yield open_image(converted_path)


def read_voxels(image: Any) -> tuple[Volume, int]:
    """Return the volume in the axis order nearest to RAS, and the count of non-finite voxels, which become 0."""
    proxy = image.dataobj
    with _reject_read_errors(), ImageOpener(proxy.file_like) as stream:
        stored = array_from_file(proxy.shape, proxy.dtype, stream.fobj, proxy.offset, mmap=False)
        stream.read(2**20)  # gzip verifies its CRC only at the end of the file
        affine = get_world_affine(image)
    orientation = io_orientation(affine)
    with np.errstate(over="ignore", invalid="ignore"):
        data = apply_orientation(stored.reshape(proxy.shape[:3]), orientation).astype(np.float32, order="C")
        if (proxy.slope, proxy.inter) != (1, 0):
            data = data * np.float32(proxy.slope) + np.float32(proxy.inter)
    if non_finite_count := int(data.size - np.count_nonzero(is_finite := np.isfinite(data))):
        data[~is_finite] = 0
    return Volume(data, affine @ inv_ornt_aff(orientation, proxy.shape[:3])), non_finite_count


def get_native_grid(image: Any) -> Grid:
    return Grid(shape=image.shape[:3], affine=get_world_affine(image).tolist())


def read_scan(scan: Scan) -> tuple[Volume, int, Grid]:
    """Return the volume, its count of non-finite voxels, and the source file's grid."""
    with open_scan(scan) as image:
        return *read_voxels(image), get_native_grid(image)
