import gzip
import resource
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from attune.cohort.loader import load_cohort
from attune.cohort.records import Scan
from attune.imaging.errors import ScanRejectedError
from attune.imaging.io.reader import read_scan
from attune.imaging.volume import Volume
from benchmarks.preprocess_heads import save_volume, write_oversized_header
from tests.support.scan_files import AXIS_ORDERS, FORMATS, reorder_axes, write_dicom

DATA = np.random.default_rng(0).integers(1, 1000, (30, 32, 34)).astype(np.float32)
VOLUME = Volume(DATA, from_matvec(np.diag([2.0, 2, 2]), [-30, -30, -30]))


def read_volume(path):
    return read_scan(Scan("sub-1", path=path))[0]


def get_rejection(source):
    with pytest.raises(ScanRejectedError) as caught:
        read_scan(source if isinstance(source, Scan) else Scan("sub-1", path=source))
    return caught.value


def write_with_forms(path, sform, qform):
    image = nib.Nifti1Image(DATA, None)
    image.set_sform(sform, int(sform is not None))
    image.set_qform(qform, int(qform is not None))
    image.to_filename(path)
    return path


@pytest.mark.parametrize("file_format", FORMATS)
@settings(max_examples=12)
@given(
    order=st.sampled_from(AXIS_ORDERS),
    angles=st.tuples(*[st.integers(-20, 20)] * 3),
    sizes=st.tuples(*[st.sampled_from([0.7, 1.0, 2.5])] * 3),
    origin=st.tuples(*[st.integers(-900, 900)] * 3),
)
def test_read_scan_is_invariant_to_format_and_axis_order(
    tmp_path_factory, file_format, order, angles, sizes, origin
):
    directory = tmp_path_factory.mktemp("scan")
    affine = from_matvec(Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * sizes, origin)
    FORMATS[file_format](reorder_axes(Volume(DATA, affine), order), directory)
    (scan,) = load_cohort(directory).scans
    volume = read_scan(scan)[0]
    assert scan.participant_id == "sub-007"
    np.testing.assert_allclose(volume.data, DATA, atol=0.02)
    corners = [[0, 0, 0], [29, 0, 0], [0, 31, 0], [0, 0, 33]]
    np.testing.assert_allclose(apply_affine(volume.affine, corners), apply_affine(affine, corners), atol=0.02)


def test_sform_takes_precedence_over_qform(tmp_path):
    other = from_matvec(np.eye(3), [5, 5, 5])
    assert np.allclose(
        read_volume(write_with_forms(tmp_path / "a.nii", VOLUME.affine, other)).affine, VOLUME.affine
    )
    assert np.allclose(read_volume(write_with_forms(tmp_path / "b.nii", None, other)).affine, other)


@pytest.mark.parametrize(
    "forms", [(None, None), (np.eye(4), np.diag([-1, 1, 1, 1])), (np.diag([-1, 1, 1, 1]), np.eye(4))]
)
def test_unknown_handedness_is_rejected(tmp_path, forms):
    assert "left and right are unknown" in str(get_rejection(write_with_forms(tmp_path / "a.nii", *forms)))


def test_analyze_format_is_rejected(tmp_path):
    nib.AnalyzeImage(DATA, np.eye(4)).to_filename(tmp_path / "a.hdr")
    assert get_rejection(tmp_path / "a.hdr").code == "no_orientation"


def test_non_finite_voxels_become_background(tmp_path):
    data = DATA.copy()
    data[3, 4, 5:8] = np.nan, np.inf, -np.inf
    volume, count, _ = read_scan(
        Scan("sub-1", path=save_volume(Volume(data, VOLUME.affine), tmp_path / "a.nii"))
    )
    assert count == 3
    assert not volume.data[3, 4, 5:8].any()


@pytest.mark.parametrize("shape", [(30, 32, 34, 5), (30, 32), (30, 32, 1)])
def test_time_series_and_single_slice_are_rejected(tmp_path, shape):
    assert (
        get_rejection(save_volume(Volume(np.ones(shape, np.float32), np.eye(4)), tmp_path / "a.nii")).code
        == "not_3d"
    )


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("byte_count", [0, 100, 5000, -5])
def test_truncated_file_is_unreadable(tmp_path, name, byte_count):
    path = save_volume(VOLUME, tmp_path / name)
    path.write_bytes(path.read_bytes()[:byte_count])
    assert get_rejection(path).code == "unreadable"


def test_flipped_bit_fails_gzip_checksum(tmp_path):
    compressed = bytearray(
        gzip.compress(save_volume(VOLUME, tmp_path / "a.nii").read_bytes(), compresslevel=0)
    )
    compressed[9000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(compressed)
    assert get_rejection(tmp_path / "a.nii.gz").code == "unreadable"


def test_missing_dicom_slice_is_rejected(tmp_path):
    write_dicom(VOLUME, tmp_path)[17].unlink()
    assert "Slices are missing" in str(get_rejection(load_cohort(tmp_path).scans[0]))


def test_truncated_dicom_slice_is_rejected(tmp_path):
    truncated = write_dicom(VOLUME, tmp_path)[17]
    truncated.write_bytes(truncated.read_bytes()[:-500])
    assert get_rejection(load_cohort(tmp_path).scans[0]).code == "unreadable"


def test_oversized_headers_are_rejected_within_resource_limits(tmp_path):
    write_oversized_header(tmp_path / "cube.nii")
    write_oversized_header(tmp_path / "elongated.nii", (30_000, 10, 10))
    write_dicom(VOLUME, tmp_path / "dicom", Rows=60_000, Columns=60_000)
    (tmp_path / "compressed.nii.gz").write_bytes(gzip.compress((tmp_path / "cube.nii").read_bytes()))

    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    command = [sys.executable, "-m", "attune_server", "preprocess", tmp_path, "--out", tmp_path / "out"]
    run = subprocess.run(
        [*command, "--preprocessed"], preexec_fn=set_resource_limits, capture_output=True, text=True
    )
    assert run.returncode == 1
    assert run.stderr.count("the limit is 800³") == 4


@pytest.mark.parametrize("has_qform", [True, False])
@pytest.mark.parametrize("spacing", [(2, 2, 2), (1, 1, 5)])
def test_sform_without_voxel_size_uses_pixdim(tmp_path, spacing, has_qform):
    affine = from_matvec(np.diag(spacing), [-80, -90, -70])
    image = nib.Nifti1Image(np.ones(np.array([180, 200, 150]) // spacing, np.uint8), None)
    image.header.set_qform(affine, int(has_qform))
    image.header.set_sform(from_matvec(np.eye(3), affine[:3, 3]), 1)
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "a.nii").affine, affine)


@pytest.mark.parametrize("pixdim", [1, 1.7, 4])
def test_plausible_sform_takes_precedence_over_stale_pixdim(tmp_path, pixdim):
    image = nib.Nifti1Image(np.ones((91, 109, 91), np.uint8), None)
    image.header.set_qform(np.diag([pixdim] * 3 + [1]), 1)
    image.header.set_sform(VOLUME.affine, 2)
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "a.nii").affine, VOLUME.affine)
