import json

import pytest
from pydicom import uid

from attune.cohort.contrast_names import parse_series_description
from tests.support.scan_files import create_dataset, write_dicom_headers

NORMALIZED = ["ORIGINAL", "PRIMARY", "M", "ND", "NORM"]


def get_files(cohort):
    return [set(scan.dicom_files) for scan in cohort.scans]


def get_codes(cohort):
    return [problem.code for problem in cohort.problems]


def write_enhanced(directory, number, description, echo_time, *, undefined_length=False, **tags):
    """Write one multi-frame file that has its echo time only in the per-frame functional groups."""
    frame = create_dataset(MREchoSequence=[create_dataset(EffectiveEchoTime=echo_time)])
    frame.is_undefined_length_sequence_item = undefined_length
    shared = create_dataset(PixelMeasuresSequence=[create_dataset(SliceThickness=5)])
    attributes = {
        "SOPClassUID": uid.EnhancedMRImageStorage,
        "NumberOfFrames": 24,
        "EchoTime": None,
        "SliceThickness": None,
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": [frame] * 2,
    }
    return write_dicom_headers(directory, number, description, count=1, **attributes | tags)


@pytest.mark.parametrize(
    "description",
    ["MPRAGE_visit2", "Sag 3D T1 FLAIR", "sT1W_3D_TFE", "3DT1", "SagT1", "Sag IR-FSPGR", "MP-RAGE REPEAT",
     "T1 pre gad", "T1 w/o contrast", "t1_mprage_swiss", "T1 non-contrast", "t1_mp2rage_UNI-DEN", "T1 posterior"],
)  # fmt: skip
def test_description_is_pre_contrast_t1(description):
    terms = parse_series_description(description)
    assert (terms.is_t1, terms.other_contrast, terms.contrast_agent) == (True, None, None)


@pytest.mark.parametrize(
    "description",
    [
        "Ax T1 BRAVO +C",
        "T1 C+",
        "t1_mprage_post",
        "T1 POST GAD",
        "T1w_Gd",
        "t1_mpr_KM",
        "T1CE",
        "T1 with contrast",
    ],
)
def test_description_is_post_contrast(description):
    assert parse_series_description(description).contrast_agent


@pytest.mark.parametrize(
    "description",
    [
        "t2_tse_tra",
        "AxT2FLAIR",
        "3D FLAIR",
        "AAHead_Scout",
        "ep2d_diff",
        "DTI64",
        "t1_mp2rage_INV2",
        "T1map",
        "PD",
    ],
)
def test_description_is_other_contrast(description):
    assert parse_series_description(description).other_contrast


@pytest.mark.parametrize(
    ("description", "tags"),
    [
        ("Ax T1 BRAVO +C", {}),
        ("T1_MPRAGE", {"ContrastBolusAgent": "Gadolinium"}),
        ("T1_MPRAGE", {"ContrastBolusAgentSequence": [create_dataset(CodeMeaning="Gadoterate")]}),
    ],
)
def test_post_contrast_series_is_never_selected(tmp_path, load_directory, description, tags):
    expected = write_dicom_headers(tmp_path / "a", 4, "Sag 3D T1 FLAIR", ContrastBolusAgent="NONE")
    write_dicom_headers(tmp_path / "a", 9, description, **tags)
    write_dicom_headers(tmp_path / "b", 9, description, PatientID="P02", **tags)
    write_dicom_headers(tmp_path / "b", 10, "unnamed", PatientID="P02")
    cohort = load_directory()
    assert (get_files(cohort), get_codes(cohort)) == ([set(expected)], ["post_contrast"])
    assert cohort.problems[0].scan.participant_id == "sub-P02"
    assert load_directory(series="9").scans == ()


@pytest.mark.parametrize(
    ("description", "tags", "rival_description", "rival_tags"),
    [
        ("T1 TFE", {"MRAcquisitionType": "3D"}, "T1 SE", {"MRAcquisitionType": "2D"}),
        ("T1 sag", {}, "T1 ax", {"SliceThickness": 5}),
        ("series", {"InversionTime": 900}, "other", {}),
        ("mprage", {}, "mprage", {"ImageType": ["ORIGINAL", "PRIMARY", "P"]}),
        ("mprage", {}, "mprage_MPR_tra", {"ImageType": ["DERIVED", "PRIMARY", "MPR"]}),
        ("t1_mp2rage_UNI_Images", {"ImageType": ["DERIVED", "PRIMARY", "M", "UNI"]}, "t1_mp2rage_INV2", {}),
        ("t1_mp2rage_UNI-DEN", {}, "t1_mp2rage_UNI_Images", {}),
        ("T1_memprage", {"EchoTime": 1.5}, "T1_memprage", {"EchoTime": 3.5}),
        ("T1_memprage RMS", {}, "T1_memprage", {"EchoTime": 1.5}),
        ("T1w_MPR", {}, "T1w_MPR_ND", {}),
        ("T1w_MPR", {"ImageType": NORMALIZED}, "T1w_MPR", {}),
    ],
)
def test_preferred_series_is_selected(
    tmp_path, load_directory, description, tags, rival_description, rival_tags
):
    write_dicom_headers(tmp_path, 2, rival_description, **rival_tags)
    expected = write_dicom_headers(tmp_path, 3, description, **tags)
    cohort = load_directory()
    assert (get_files(cohort), cohort.problems) == ([set(expected)], ())


def test_reconstruction_is_the_one_that_every_study_has(tmp_path, load_directory):
    expected = [write_dicom_headers(tmp_path / name, 5, "T1w_MPR", PatientID=name) for name in ("P01", "P02")]
    write_dicom_headers(tmp_path / "P01", 6, "T1w_MPR", ImageType=NORMALIZED)
    assert get_files(load_directory()) == list(map(set, expected))


@pytest.mark.parametrize(
    ("count", "tags"),
    [
        (30, {"EchoNumbers": 2, "EchoTime": 5}),
        (30, {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}),
        (1, {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}),
        (1, {"ImageType": ["DERIVED", "SECONDARY"], "Rows": 512}),
        (1, {"Rows": None, "Columns": None, "SOPClassUID": uid.RawDataStorage, "Modality": "PR"}),
    ],
)
def test_other_images_of_series_are_not_selected(tmp_path, load_directory, count, tags):
    write_dicom_headers(tmp_path, 7, "T1_memprage", count=count, **tags)
    expected = write_dicom_headers(tmp_path, 7, "T1_memprage", EchoNumbers=1)
    cohort = load_directory()
    assert (get_files(cohort), cohort.problems) == ([set(expected)], ())


@pytest.mark.parametrize(("thickness", "expected_codes"), [(6, []), (1, ["not_t1"])])
def test_series_with_few_slices_must_cover_brain(tmp_path, load_directory, thickness, expected_codes):
    write_dicom_headers(tmp_path, 5, "Ax T1 SE", count=24, SliceThickness=thickness)
    assert get_codes(load_directory()) == expected_codes


@pytest.mark.parametrize("implicit_vr", [False, True])
@pytest.mark.parametrize("undefined_length", [False, True])
def test_enhanced_series_is_judged_by_functional_groups(
    tmp_path, load_directory, implicit_vr, undefined_length
):
    encoding = {"implicit_vr": implicit_vr, "undefined_length": undefined_length}
    write_enhanced(tmp_path, 2, "brain a", 90, **encoding)
    assert "echo time 90 ms" in load_directory().problems[0].message
    write_enhanced(tmp_path, 3, "brain b", 5, **encoding)
    expected = write_enhanced(tmp_path, 3, "brain b", 2, **encoding)
    assert get_files(load_directory()) == [set(expected)]


def test_repeated_series_require_option_that_serves_whole_cohort(tmp_path, load_directory):
    numbers = {"P01": (5, 6), "P02": (7, 12)}
    files = {
        number: set(write_dicom_headers(tmp_path / name, number, "MPRAGE", PatientID=name))
        for name in numbers
        for number in numbers[name]
    }
    cohort = load_directory()
    assert get_codes(cohort) == ["several_series"] * 2
    assert "5 'MPRAGE' (30 files), 6 'MPRAGE' (30 files)" in cohort.problems[0].message
    assert get_files(load_directory(series="last")) == [files[6], files[12]]
    assert get_files(load_directory(series="6,7")) == [files[6], files[7]]


@pytest.mark.parametrize(
    ("name", "expected_code"),
    [
        ("P01/T2.nii", "not_t1"),
        ("P01/flair.nii.gz", "not_t1"),
        ("P01/T2_TSE/image.nii", "not_t1"),
        ("masks/P01_T1.nii", "not_t1"),
        ("P01_brainmask.nii", "not_t1"),
        ("P01_t1_mp2rage_INV1.nii", "not_t1"),
        ("P01_T1_e2_ph.nii", "not_t1"),
        ("P01_T1_ROI1.nii", "not_t1"),
        ("P01_t1ce.nii", "post_contrast"),
        ("P01_T1_post_gad.nii", "post_contrast"),
        ("P01_T1+C.nii", "post_contrast"),
        ("sub-01/anat/sub-01_T2w.nii", "not_t1"),
        ("sub-01/anat/sub-01_ce-gadolinium_T1w.nii.gz", "post_contrast"),
        ("P01_visit2.nii", None),
        ("P01_T1_FLAIR.nii", None),
        ("Maskell_T1.nii", None),
        ("fmri_study/P01_T1.nii", None),
        ("PD_001.nii", None),
        ("T2001.nii", None),
        ("sub-T2/anat/sub-T2_acq-flair_T1w.nii", None),
    ],
)
def test_file_name_is_matched_by_whole_words(load_directory, name, expected_code):
    cohort = load_directory(name)
    assert (get_codes(cohort), len(cohort.scans)) == (([expected_code], 0) if expected_code else ([], 1))


@pytest.mark.parametrize(
    ("sidecar", "expected_code"),
    [
        ({"ContrastBolusIngredient": "GADOLINIUM"}, "post_contrast"),
        ({"SeriesDescription": "t2_tse"}, "not_t1"),
    ],
)
def test_sidecar_excludes_scan(load_directory, sidecar, expected_code):
    assert get_codes(load_directory("P01.nii", texts={"P01.json": json.dumps(sidecar)})) == [expected_code]


@pytest.mark.parametrize(
    "names",
    [
        ["P01_T1_e1.nii", "P01_T1_e2.nii"],
        ["P01_T1.nii", "P01_T1_Crop_1.nii"],
        ["sub-01/anat/sub-01_echo-2_T1w.nii", "sub-01/anat/sub-01_echo-10_T1w.nii"],
        ["sub-01/anat/sub-01_T1w.nii", "sub-01/anat/sub-01_rec-norm_T1w.nii"],
        ["sub-01/anat/sub-01_UNIT1.nii", "sub-01/anat/sub-01_inv-1_MP2RAGE.nii"],
    ],
)
def test_variants_of_one_acquisition_yield_one_scan(tmp_path, load_directory, names):
    cohort = load_directory(*names)
    assert ([scan.path for scan in cohort.scans], cohort.problems) == ([tmp_path / names[0]], ())
    assert [problem.subject for problem in cohort.skipped] == [str(tmp_path / names[1])]
