"""Write a scan's transform to MNI space in the convention of ITK and ANTs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nibabel.affines import from_matvec

from attune.imaging.result import PreprocessingResult
from attune.imaging.volume import Affine
from attune.utils.atomic_io import create_file_atomically

_RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])


@contextmanager
def suppress_itk_warnings() -> Iterator[None]:
    """Keep ITK from printing a warning for each sform that it does not use. The setting is process-wide."""
    previous = sitk.ProcessObject.GetGlobalWarningDisplay()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        yield
    finally:
        sitk.ProcessObject.SetGlobalWarningDisplay(previous)


def read_itk_affine(path: Path) -> Affine | None:
    """Return the voxel-to-RAS affine that ITK assigns to a NIfTI file, or None if ITK cannot read it.

    ITK chooses between the sform and the qform by other rules than nibabel does.
    """
    if not str(path).isprintable():  # SimpleITK accepts only valid UTF-8
        return None
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NiftiImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        return None
    direction = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1))[:3, :3]
    return np.asarray(_RAS_TO_LPS @ from_matvec(direction * reader.GetSpacing()[:3], reader.GetOrigin()[:3]))


def write_itk_transform(path: Path, result: PreprocessingResult) -> None:
    """Write the transform from MNI coordinates to the source file's coordinates as ITK reads them, both LPS."""
    from_mni = np.linalg.inv(result.to_mni or np.eye(4))
    if result.itk_affine and result.native:
        from_mni = np.array(result.itk_affine) @ np.linalg.inv(result.native.affine) @ from_mni
    matrix = _RAS_TO_LPS @ from_mni @ _RAS_TO_LPS
    transform = sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
    with create_file_atomically(path, durable=False) as temporary_path:
        sitk.WriteTransform(transform, str(temporary_path))
