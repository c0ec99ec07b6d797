import io
import stat

import numpy as np
import pydicom
import pytest
from nibabel.affines import from_matvec
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.uid import JPEG2000Lossless

from attune.cohort.records import Scan
from attune.imaging.errors import ScanRejectedError
from attune.imaging.io import reader
from attune.imaging.volume import Volume
from tests.support.scan_files import write_dicom

DATA = np.random.default_rng(0).integers(1, 1000, (32, 32, 20)).astype(np.float32)
# An axial stack of 20 slices of 5 mm.
VOLUME = Volume(DATA, from_matvec(np.diag([2.0, 2, 5]), [-30, -30, -50]))


def make_scan(files):
    return Scan("sub-1", path=files[0], dicom_files=tuple(files))


def assert_converts_to_volume(files):
    volume = reader.read_scan(make_scan(files))[0]
    np.testing.assert_array_equal(volume.data, DATA)
    np.testing.assert_allclose(volume.affine, VOLUME.affine, atol=0.01)


def test_thick_slices_keep_their_spacing(tmp_path):
    assert_converts_to_volume(write_dicom(VOLUME, tmp_path, SliceThickness=4, SpacingBetweenSlices=5))


def test_first_echo_is_selected(tmp_path):
    files = []
    for echo in (3, 1, 2):
        volume = Volume(DATA // echo, VOLUME.affine)
        files += write_dicom(
            volume, tmp_path, SeriesInstanceUID="1.2.4", EchoNumbers=echo, EchoTime=1.5 * echo
        )
    assert_converts_to_volume(files)


def test_overlay_is_ignored(tmp_path):
    files = write_dicom(VOLUME, tmp_path)
    for path in files:
        dataset = pydicom.dcmread(path)
        for element, representation, value in [
            (0x0010, "US", 32),
            (0x0011, "US", 32),
            (0x0040, "CS", "G"),
            (0x0050, "SS", [1, 1]),
            (0x0100, "US", 1),
            (0x0102, "US", 0),
            (0x3000, "OW", b"\x0f" * 128),
        ]:
            dataset.add_new((0x6000, element), representation, value)
        dataset.save_as(path)
    assert_converts_to_volume(files)


def test_mp2rage_uniform_image_is_converted(tmp_path):
    image_type = ["DERIVED", "PRIMARY", "M", "ND", "UNI"]
    assert_converts_to_volume(write_dicom(VOLUME, tmp_path, ImageType=image_type, Manufacturer="SIEMENS"))


def test_files_without_preamble_are_converted(tmp_path):
    files = write_dicom(VOLUME, tmp_path)
    for path in files:
        pydicom.dcmwrite(path, pydicom.Dataset(pydicom.dcmread(path)), implicit_vr=True, little_endian=True)
    assert_converts_to_volume(files)


def test_jpeg_2000_is_decoded(tmp_path):
    files = write_dicom(VOLUME, tmp_path)
    for path in files:
        dataset, buffer = pydicom.dcmread(path), io.BytesIO()
        Image.fromarray(dataset.pixel_array.astype(np.uint16)).save(buffer, "JPEG2000", no_jp2=True)
        dataset.file_meta.TransferSyntaxUID = JPEG2000Lossless
        dataset.PixelRepresentation, dataset.PixelData = 0, encapsulate([buffer.getvalue()])
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
        dataset.save_as(path)
    assert_converts_to_volume(files)


def test_rejection_includes_dcm2niix_error_text(tmp_path):
    files = write_dicom(VOLUME, tmp_path)
    for path in files:
        dataset = pydicom.dcmread(path)
        del dataset.PixelData
        dataset.save_as(path)
    with pytest.raises(ScanRejectedError, match="No valid DICOM images") as caught:
        reader.read_scan(make_scan(files))
    assert caught.value.code == "unreadable"


def test_converted_file_is_private_and_removed(tmp_path, monkeypatch):
    scratch_directory = tmp_path / "scratch"
    scratch_directory.mkdir()
    monkeypatch.setattr(reader, "get_scratch_directory", lambda: scratch_directory)
    with reader.open_scan(make_scan(write_dicom(VOLUME, tmp_path / "series"))) as image:
        (directory,) = scratch_directory.iterdir()
        assert image.get_filename().startswith(str(directory))
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert not list(scratch_directory.iterdir())
