import csv
import json
import os
import shutil
import stat

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from attune.cohort.discovery import SIMULATOR_GENERATOR
from attune.cohort.options import DataOptions
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.qc import checks as qc_checks
from attune.schema.recipe import Recipe
from attune.workflows.preprocess import preprocess
from benchmarks import preprocess_heads as heads
from tests.support.scan_files import write_dicom

GRID, PREPROCESSED = Recipe(), DataOptions(preprocessed=True)
IMAGE_SUFFIX = "_space-MNI152NLin2009aSym_desc-preproc_T1w.nii.gz"


def list_stems(derivative):
    return sorted(image.name.removesuffix(IMAGE_SUFFIX) for image in derivative.images)


def read_rows(path):
    with path.open(encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream, delimiter="\t"))


@pytest.mark.parametrize("sform_code", ["scanner", "aligned", "mni"])
def test_itk_reproduces_output_when_sform_and_qform_differ(tmp_path, make_brain, sform_code):
    image = nib.Nifti1Image(make_brain().data, None)
    rotation = Rotation.from_euler("x", 20, degrees=True).as_matrix()
    image.set_qform(from_matvec(rotation, [30, -40, 25]) @ GRID.affine, "scanner")
    image.set_sform(GRID.affine, sform_code)
    image.to_filename(source := tmp_path / "a.nii")
    preprocess(source, tmp_path / "first")
    for derivative in (tmp_path / "first", preprocess(tmp_path / "first", tmp_path / "second").report.parent):
        output = sitk.ReadImage(next(derivative.rglob("*.nii.gz")))
        transform = sitk.ReadTransform(str(next(derivative.rglob("*_xfm.txt"))))
        by_itk = sitk.Resample(sitk.ReadImage(source), output, transform)
        assert np.corrcoef(*(sitk.GetArrayFromImage(each).ravel() for each in (by_itk, output)))[0, 1] > 0.98


def test_source_entities_are_kept(tmp_path, make_brain):
    stems = ["sub-01_acq-fast_rec-norm", "sub-01_run-10", "sub-01_run-2", "sub-02_run-03"]
    for seed, stem in enumerate(stems):
        directory = tmp_path / "bids" / stem[:6] / "anat"
        directory.mkdir(parents=True, exist_ok=True)
        heads.save_volume(make_brain(seed), directory / f"{stem}_T1w.nii.gz")
    derivative = preprocess(tmp_path / "bids", tmp_path / "out", GRID, PREPROCESSED)
    assert list_stems(derivative) == stems
    for item, image in zip(derivative.cohort.scans, derivative.images, strict=True):
        assert item.scan.path.name.removesuffix("_T1w.nii.gz") == image.name.removesuffix(IMAGE_SUFFIX)
    assert list_stems(preprocess(tmp_path / "out", tmp_path / "again", GRID)) == stems


def test_colliding_names_get_unused_run_numbers(tmp_path, make_brain):
    names = ["a.nii", "b.nii", "sub-01_run-1_T1w.nii"]
    for seed, name in enumerate(names):
        heads.save_volume(make_brain(seed), tmp_path / name)
    (tmp_path / "table.csv").write_text("id,path\n" + "".join(f"01,{name}\n" for name in names))
    derivative = preprocess(tmp_path / "table.csv", tmp_path / "out", GRID, PREPROCESSED)
    assert list_stems(derivative) == ["sub-01_run-1", "sub-01_run-2", "sub-01_run-3"]


def test_id_without_bids_label_does_not_stop_cohort(tmp_path, make_brain):
    for seed, patient_id in enumerate(["P01", "***", "A-1", "A_1"]):
        directory = tmp_path / "export" / f"P0{seed + 1}"
        write_dicom(make_brain(seed), directory, PatientID=patient_id, StudyInstanceUID=f"1.2.{seed + 1}")
    derivative = preprocess(tmp_path / "export", tmp_path / "out", GRID, PREPROCESSED)
    assert len({image.parents[1] for image in derivative.images}) == 4
    assert open_cohort(tmp_path / "out", GRID).participant_count == 4


def test_update_keeps_added_table_column(tmp_path, aligned_directory):
    preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED)
    table = tmp_path / "out" / "participants.tsv"
    lines = zip(table.read_text().splitlines(), ["mmse", "21", "30", "28"], strict=True)
    table.write_text("".join(f"{line}\t{value}\n" for line, value in lines))
    preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED)
    assert [row["mmse"] for row in read_rows(table)] == ["21", "30", "28"]


def test_update_restores_zeroed_image(tmp_path, aligned_directory):
    image = preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED).images[0]
    expected = image.read_bytes()
    image.write_bytes(bytes(len(expected)))
    preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED)
    assert image.read_bytes() == expected


def test_derivative_and_cache_are_private(tmp_path, aligned_directory, make_brain):
    previous_umask = os.umask(0o022)
    try:
        for seed in (4, 5):  # the second run updates the derivative in place
            heads.save_volume(make_brain(seed), aligned_directory / f"00{seed}_T1.nii.gz")
            preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED, cache=tmp_path / "cache")
    finally:
        os.umask(previous_umask)
    paths = [path for name in ("out", "cache") for path in (tmp_path / name, *(tmp_path / name).rglob("*"))]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


def test_update_keeps_version_1_grid(tmp_path, aligned_directory):
    stored_recipe = Recipe(version=1, grid="mni152")
    preprocess(aligned_directory, tmp_path / "out", stored_recipe, PREPROCESSED)
    derivative = preprocess(aligned_directory, tmp_path / "out", Recipe(grid="mni152"), PREPROCESSED)
    np.testing.assert_array_equal(nib.load(derivative.images[0]).affine, stored_recipe.affine)


def test_flair_in_version_1_derivative_is_rejected(tmp_path, real_data, make_brain, monkeypatch):
    (tmp_path / "raw").mkdir()
    shutil.copy(real_data / "clinical" / "flair_brain.nii.gz", tmp_path / "raw" / "P01.nii.gz")
    heads.save_volume(make_brain(), tmp_path / "raw" / "P02.nii.gz")
    with monkeypatch.context() as patch:
        patch.setattr(qc_checks, "MIN_CONTRAST", 0)
        preprocess(tmp_path / "raw", tmp_path / "out")
    for path in (tmp_path / "out").rglob("*_T1w.json"):
        sidecar = json.loads(path.read_text())
        sidecar["Attune"]["outcome"]["version"] = 1
        path.write_text(json.dumps(sidecar))
    cohort = open_cohort(tmp_path / "out", GRID)
    assert [(item.scan.participant_id, item.result.code) for item in cohort.rejected] == [
        ("sub-P01", "not_t1")
    ]
    assert (len(cohort), cohort.origin) == (1, "attune")


def test_origin_names_the_preprocessing_pipeline(tmp_path, make_brain):
    source = heads.save_volume(make_brain(), tmp_path / "a.nii")
    origins = []
    for name, options in (("raw", DataOptions()), ("aligned", PREPROCESSED)):
        origins.append(preprocess(source, tmp_path / name, GRID, options).cohort.origin)
        origins.append(open_cohort(tmp_path / name, GRID).origin)
    assert origins == ["raw", "attune", "external", "external"]


def test_scanner_and_simulated_flag_survive_two_runs(tmp_path, aligned_directory):
    (aligned_directory / "001_T1.json").write_text('{"Manufacturer": "GE", "DeviceSerialNumber": "7"}')
    assert not open_cohort(aligned_directory, GRID, PREPROCESSED).simulated
    description = json.dumps({"GeneratedBy": [SIMULATOR_GENERATOR]})
    (aligned_directory / "dataset_description.json").write_text(description)
    preprocess(aligned_directory, tmp_path / "first")
    preprocess(tmp_path / "first", tmp_path / "second")
    cohort = open_cohort(tmp_path / "second", GRID)
    assert [item.scan.scanner for item in cohort.scans] == ["GE 7", None, None]
    assert cohort.simulated
