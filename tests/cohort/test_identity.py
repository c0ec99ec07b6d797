import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from attune.cohort.loader import load_cohort
from attune.cohort.options import DataOptions
from attune.cohort.records import count_participants
from tests.support.scan_files import write_dicom_headers, write_files

# Each template has one participant id, with two example values.
LAYOUTS = [
    ("2027-01-08/{}/T1.nii.gz", "P001", "P002"),
    ("2027/01/08/{}/T1.nii.gz", "P001", "P002"),
    ("export_20270108/{}/scan.nii", "1001", "1002"),
    *((f"{day}/{{}}/T1.nii", "P001", "P002") for day in ("20270108_1430", "270108", "2027-W02", "Jan2027")),
    ("{}/T1_301.nii", "P001", "P002"),
    ("sub-{0}/anat/sub-{0}_T1w.nii", "site1_003", "002_S_0295"),
    ("08Jan2027/{}.nii", "Smith", "Jones"),
    ("12-03-2026_{}_T1.nii.gz", "1", "2"),
    ("{}/t1_mprage_sag.nii.gz", "P001", "P002"),
    ("{}/t1_mprage_sag_p2_iso_1.0.nii.gz", "P1", "P2"),
    ("{}/Sag_3D_T1_BRAVO.nii.gz", "Smith", "Jones"),
    ("{}/5_t1_mprage.nii", "007", "008"),
    ("{}/anat/highres.nii", "S01", "S02"),
    ("{0}/{0}_T1.nii", "Smith", "Jones"),
    ("{}/nifti/DICOM_t1_mprage_20200101120000_5.nii", "P001", "P002"),
    ("{}_t1_mprage_20200101120000_301.nii", "P001", "P002"),
    ("site1/T1_{}.nii", "P01", "P02"),
    ("site_2/controls/{}.nii", "5", "6"),
    ("Guys/{}-T1.nii.gz", "IXI002-Guys-0828", "IXI016-Guys-0697"),
    ("UM_1/{}/session_1/anat_1/mprage.nii.gz", "0050272", "0050273"),
    ("ADNI/{0}/MPR__N3/2006-04-18_08_20_30.0/S13408/ADNI_{0}_MR_MPR_S13408_I45108.nii", "002_S_0295", "002_S_0413"),
    ("AIBL/{0}/MPRAGE/2006-10-17_12_46_07.0/I164481/AIBL_{0}_MR_MPRAGE_br_raw_S78_I164481.nii", "10", "11"),
    ("disc1/{0}_MR1/RAW/{0}_MR1_mpr-1_anon.hdr", "OAS1_0001", "OAS1_0002"),
    ("{0}_MR_d0129/anat2/NIFTI/sub-{0}_ses-d0129_run-01_T1w.nii.gz", "OAS30001", "OAS30002"),
    ("PROJ1/{0}/{0}_MR1/scans/2-T1/resources/NIFTI/files/image.nii.gz", "CNDA07", "CNDA08"),
    ("{}/T1w/T1w_acpc_dc.nii.gz", "100206", "100307"),
    ("subjects/{}/mri/orig/001.mgz", "001", "002"),
    ("rawdata/sub-{0}/anat/sub-{0}_T1w.nii", "01", "02"),
    ("{}.nii", "scan_01", "scan_02"),
    ("{}_T1.nii", "ASL_001", "V01"),
    ("{}_T1.nii", "20100105", "19991201"),
]  # fmt: skip


def get_ids(cohort):
    return [scan.participant_id.removeprefix("sub-") for scan in cohort.scans]


def get_exclusions(cohort):
    return [problem.code for problem in cohort.problems if problem.scan]


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(("template", "first_id", "second_id"), LAYOUTS)
def test_id_is_found_with_and_without_table(load_directory, template, first_id, second_id, incremental):
    cohort = load_directory(template.format(first_id), template.format(second_id), incremental=incremental)
    assert (sorted(get_ids(cohort)), cohort.problems) == (sorted([first_id, second_id]), ())
    # The rows without scans have the ids that a part of a date or a series number would match.
    decoys = "".join(f"{number},99\n" for number in (8, 12, 2027) if first_id.isdigit())
    table = f"id,age\n{first_id},30\n{second_id},40\n{decoys}"
    cohort = load_directory(texts={"table.csv": table}, incremental=incremental)
    assert dict(zip(get_ids(cohort), (s.age for s in cohort.scans), strict=True)) == {
        first_id: 30,
        second_id: 40,
    }


@pytest.mark.parametrize(
    ("names", "expected_ids"),
    [
        (["A01/xy12.nii", "A02/xy12.nii"], ["A01", "A02"]),
        (["UK22/P01.nii", "UK22/P02.nii"], ["P01", "P02"]),
        (["alice/highres.nii", "bob/highres.nii"], ["alice", "bob"]),
        ([f"{p}/{v}.nii" for p in (1, 2, 3) for v in (1, 2)], ["1", "1", "2", "2", "3", "3"]),
        ([f"P0{p}_{v}_T1.nii" for p in (1, 2, 3) for v in "ab"], ["P01", "P01", "P02", "P02", "P03", "P03"]),
    ],
)
def test_cohort_layout_decides_between_candidates(load_directory, names, expected_ids):
    assert get_ids(load_directory(*names)) == expected_ids


@pytest.mark.parametrize(
    ("names", "table"),
    [
        (["A01/X11.nii", "A02/X12.nii"], None),
        (["Guys/scan_1.nii", "Guys/scan_2.nii"], None),
        (["1/3.nii", "2/4.nii"], "id,age\n1,10\n2,20\n3,30\n4,40\n"),
        (["1_3_T1.nii", "2_4_T1.nii"], "id,age\n1,10\n2,20\n3,30\n4,40\n"),
        (["site_1/98.nii", "site_2/99.nii"], "id,age\n1,10\n2,20\n"),
        (["P01/3.nii", "P02/4.nii"], "id,age\n3,30\n4,40\n"),
    ],
)
def test_two_readings_exclude_scan_and_name_option(load_directory, names, table):
    cohort = load_directory(*names, texts=table and {"table.csv": table})
    assert (cohort.scans, get_exclusions(cohort)) == ((), ["ambiguous_id"] * 2)
    assert "--path-pattern" in cohort.problems[0].message


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{id}/{session}.nii", [("sub-A01", "ses-X11"), ("sub-A02", "ses-X12")]),
        ("{id}", [("sub-A01", None), ("sub-A02", None)]),
        ("**/X{id}", [("sub-11", None), ("sub-12", None)]),
    ],
)
def test_path_pattern_sets_ids(load_directory, pattern, expected):
    cohort = load_directory("A01/X11.nii", "A02/X12.nii", path_pattern=pattern)
    assert [(scan.participant_id, scan.session_id) for scan in cohort.scans] == expected


def test_path_pattern_lists_other_files_and_overrides_contrast_words(load_directory):
    cohort = load_directory("T2/P01.nii", "loose.nii", path_pattern="{session}/{id}.nii")
    assert [(scan.participant_id, scan.session_id) for scan in cohort.scans] == [("sub-P01", "ses-T2")]
    assert get_exclusions(cohort) == ["pattern_mismatch"]


@pytest.mark.parametrize("pattern", ["*/T1.nii", "{id}/{site}"])
def test_invalid_path_pattern_is_rejected(pattern):
    with pytest.raises(ValidationError, match=r"\{id\}"):
        DataOptions(path_pattern=pattern)


@pytest.mark.parametrize(
    "name",
    [
        "sub-P01/anat/sub-P02_T1w.nii.gz",
        "P01/P02_T1.nii",
        "P01/sub-P02_T1w.nii",
        "sub-P01/ses-1/anat/sub-P01_ses-2_T1w.nii",
    ],
)
def test_path_with_two_ids_is_a_conflict(load_directory, name):
    cohort = load_directory(name, texts={"participants.tsv": "participant_id\tage\nP01\t30\nP02\t80\n"})
    assert (cohort.scans, get_exclusions(cohort)) == ((), ["conflict"])


def test_padded_id_matches_if_it_is_long_or_pattern_declares_it(load_directory):
    names = "Caltech/0051456/session_1/anat_1/mprage.nii.gz", "IXI002-Guys-0828-T1.nii"
    cohort = load_directory(*names, texts={"a.csv": "id,age\n51456,55\n2,35\n"})
    assert [(scan.session_id, scan.age) for scan in cohort.scans] == [("ses-1", 55), (None, None)]
    assert [scan.age for scan in load_directory(path_pattern="IXI{id}-*").scans] == [35]


def test_part_of_short_date_does_not_match_row(load_directory):
    cohort = load_directory("12-03-26_1_T1.nii", texts={"a.csv": "id,age\n1,30\n12,60\n26,70\n"})
    assert get_ids(cohort) == ["1"]


def test_decomposed_file_name_matches_row(load_directory):
    cohort = load_directory("Mu\u0308ller/T1.nii", texts={"a.csv": "id,age\nM\u00fcller,70\n"})
    assert cohort.scans[0].age == 70


def test_freesurfer_subject_yields_one_common_volume(load_directory):
    volumes = ("orig/001", "orig", "T1", "brainmask", "aseg")
    names = [f"{subject}/mri/{volume}.mgz" for subject in ("001", "002", "fsaverage") for volume in volumes]
    cohort = load_directory(*names, "001/mri/rawavg.mgz", "001/surf/lh.thickness.mgh")
    assert [(s.participant_id, s.path.name) for s in cohort.scans] == [
        ("sub-001", "orig.mgz"),
        ("sub-002", "orig.mgz"),
    ]
    assert (cohort.problems, len(cohort.skipped)) == ((), len(names))


def test_single_scan_with_generic_name_takes_id_from_directory(tmp_path):
    write_files(tmp_path, {"P007/anat/T1.nii.gz": ""})
    for data in ("P007/anat/T1.nii.gz", "P007"):
        assert get_ids(load_cohort(tmp_path / data)) == ["P007"]


def test_table_of_paths_without_id_column_infers_ids(tmp_path):
    write_files(
        tmp_path, {"P01/T1.nii": "", "P02/T1.nii": "", "a.csv": "path,age\nP01/T1.nii,30\nP02/T1.nii,40\n"}
    )
    assert get_ids(load_cohort(tmp_path / "a.csv")) == ["P01", "P02"]


@pytest.mark.parametrize("patient_id", ["", "***", "Anonymous"])
def test_placeholder_patient_id_falls_back_to_directory(tmp_path, load_directory, patient_id):
    for directory in ("P01/DICOM/ST0001/SE0005", "P02/DICOM/ST0001/SE0005"):
        write_dicom_headers(tmp_path / directory, 5, "MPRAGE", PatientID=patient_id)
    assert get_ids(load_directory()) == ["P01", "P02"]


@pytest.mark.parametrize(
    ("directory", "patient_id", "expected"),
    [
        ("P01", "MRN555", (["P01"], [])),
        ("P01", "P02", ([], ["conflict"])),
        ("export/5", "MRN555", (["MRN555"], [])),
        ("5", "P02", (["P02"], [])),
    ],
)
def test_patient_id_is_checked_against_directory(tmp_path, load_directory, directory, patient_id, expected):
    write_dicom_headers(tmp_path / directory, 5, "MPRAGE", PatientID=patient_id)
    cohort = load_directory(texts={"a.csv": "id,age\nP01,30\nP02,40\n5,50\n"})
    assert (get_ids(cohort), get_exclusions(cohort)) == expected


def test_patient_id_shared_by_different_people_is_a_conflict(tmp_path, load_directory):
    for number, sex in enumerate("FM"):
        tags = {"PatientID": "STUDY7", "PatientSex": sex, "StudyInstanceUID": f"1.{number}"}
        write_dicom_headers(tmp_path / f"P0{number}", 5, "MPRAGE", **tags)
    assert get_exclusions(load_directory()) == ["conflict"] * 2
    assert get_ids(load_directory(path_pattern="{id}/*")) == ["P00", "P01"]


DIRECTORY_NAMES = st.sampled_from(["2027-01-08", "site1", "Guys", "P01", "P02", "A7", "3", "visit2", "anat"])
FILE_NAMES = st.sampled_from(
    ["T1", "P01_T1", "P02_a", "P02_b", "scan_1", "scan_2", "xy12", "3", "20200101_T1"]
)
PATHS = st.builds(
    lambda parents, name: "/".join([*parents, name]) + ".nii",
    st.lists(DIRECTORY_NAMES, max_size=2),
    FILE_NAMES,
)


@given(st.lists(PATHS, min_size=2, max_size=8, unique=True), st.sampled_from(["", "id,age\nP01,30\n3,40\n"]))
def test_incremental_ids_never_change_as_scans_arrive(paths, table):
    with tempfile.TemporaryDirectory() as directory:
        root, ids_by_path = Path(directory), {}
        write_files(root, {"participants.csv": table} if table else {})
        for path in paths:
            write_files(root, {path: ""})
            for scan in load_cohort(root, incremental=True).scans:
                scan_ids = scan.participant_id, scan.session_id
                assert ids_by_path.setdefault(scan.path, scan_ids) == scan_ids


@pytest.mark.parametrize("template", ["P{:02}_visit{}.nii", "P{:02}_{}.nii", "STUDY-{:03}-90{}_T1.nii"])
def test_visits_are_not_counted_as_participants(load_directory, template):
    names = [template.format(participant, visit) for participant in range(10) for visit in (1, 2, 3)]
    cohort = load_directory(*names)
    assert (len(cohort.scans), count_participants(cohort.scans)) == (30, 10)
    cohort = load_directory(texts={"a.csv": "id,age\n" + "".join(f"X{n},70\n" for n in range(10))})
    assert (len(cohort.scans), count_participants(cohort.scans)) == (30, 0)


def test_participants_with_rows_are_counted_once(load_directory):
    cohort = load_directory(
        "A-1_v1.nii", "A-1_v2.nii", "A-2.nii", texts={"a.csv": "id,age\nA-1,70\nA-2,60\n"}
    )
    assert count_participants(cohort.scans) == 2
