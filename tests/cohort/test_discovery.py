import numpy as np
import pytest

from attune.cohort.loader import load_cohort
from attune.errors import DataError
from attune.imaging.volume import Volume
from tests.support.scan_files import write_dicom

SERIES = Volume(np.ones((8, 8, 30)), np.eye(4))


def get_ages(cohort):
    return {scan.path.name: scan.age for scan in cohort.scans}


def get_problems(cohort):
    return [(problem.code, problem.subject.rpartition("/")[2]) for problem in cohort.problems]


def test_bids_yields_each_raw_t1_once_and_lists_dangling_link(tmp_path, load_directory):
    (tmp_path / "sub-03/anat").mkdir(parents=True)
    (tmp_path / "sub-03/anat/sub-03_T1w.nii.gz").symlink_to("../../.git/annex/objects/gone")
    expected = [
        "sub-01/ses-1/anat/sub-01_ses-1_run-1_T1w.nii.gz",
        "sub-01/ses-1/anat/sub-01_ses-1_run-2_T1w.nii.gz",
        "sub-01/ses-2/anat/sub-01_ses-2_T1w.nii",
        "sub-02/anat/sub-02_T1w.nii.gz",
    ]
    cohort = load_directory(
        *expected,
        "sub-02/anat/._sub-02_T1w.nii.gz",
        "sub-02/anat/sub-02_T1w.json",
        "sub-02/anat/sub-02_T2w.nii.gz",
        "sub-02/anat/sub-02_part-phase_T1w.nii.gz",
        "sub-02/func/sub-02_task-rest_bold.nii.gz",
        "derivatives/x/sub-02/anat/sub-02_T1w.nii.gz",
        "sourcedata/sub-02/anat/sub-02_T1w.nii.gz",
        texts={
            "participants.tsv": "participant_id\tage\nsub-01\t50\nsub-02\t60\n",
            "sub-01/sub-01_sessions.tsv": "session_id\tage\nses-2\t53\n",
        },
    )
    assert [scan.path for scan in cohort.scans] == [tmp_path / name for name in expected]
    assert [scan.age for scan in cohort.scans] == [50, 50, 53, 60]
    assert get_problems(cohort) == [("missing", "sub-03_T1w.nii.gz")]


def test_ids_match_whole_words_and_unmatched_ids_are_listed(load_directory):
    names = "sub-007.nii", "1_T1.nii", "10_T1.nii", "100.nii", "A-2-scan.mgz", "B/T1.nii"
    cohort = load_directory(*names, texts={"a.csv": "ID,age\n007,7\n1,1\nsub-10,10\nA-2,2\nB,3\n55,55\n"})
    assert get_ages(cohort) == dict(zip([*names[:-1], "T1.nii"], [7, 1, 10, None, 2, 3], strict=True))
    assert get_problems(cohort) == [("no_row", "100.nii"), ("no_scan", "sub-55")]


def test_id_without_leading_zeros_is_reported_and_not_matched(load_directory):
    cohort = load_directory("007.nii", texts={"a.csv": "ID,age\n7,70\n"})
    assert get_ages(cohort) == {"007.nii": None}
    assert "leading zeros" in cohort.problems[0].message


def test_session_in_file_name_selects_row(load_directory):
    cohort = load_directory("1_bl.nii", "1_m12.nii", texts={"a.csv": "ID,visit,age\n1,m12,71\n1,bl,70\n"})
    assert get_ages(cohort) == {"1_bl.nii": 70, "1_m12.nii": 71}


def test_conflicting_rows_exclude_participant(load_directory):
    cohort = load_directory("1.nii", "2.nii", texts={"a.csv": "ID,age\n1,70\n1,30\n2,40\n"})
    assert (get_ages(cohort), get_problems(cohort)) == (
        {"2.nii": 40},
        [("conflict", "sub-1"), ("conflict", "1.nii")],
    )


def test_path_column_selects_scans(tmp_path, load_directory):
    load_directory("scans/x.nii", texts={"a.csv": "ID,path,age\n1,scans\\x.nii,70\n2,scans/y.nii,60\n"})
    cohort = load_cohort(tmp_path / "a.csv")
    assert (get_ages(cohort), get_problems(cohort)) == ({"x.nii": 70}, [("missing", "y.nii")])


def test_other_contrasts_are_excluded_by_name(load_directory):
    cohort = load_directory("1_T1.nii", "1_T2.nii", "1_brain_mask.nii")
    assert list(get_ages(cohort)) == ["1_T1.nii"]
    assert [code for code, _ in get_problems(cohort)] == ["not_t1"] * 2


def test_load_cohort_rejects_multiple_tables(load_directory):
    with pytest.raises(DataError, match=r"a\.csv, b\.csv.*--table"):
        load_directory("1.nii", texts={"a.csv": "ID,age\n1,70\n", "b.csv": "ID,age\n1,71\n"})
    assert get_ages(load_directory(table="b.csv")) == {"1.nii": 71}


def test_t1_series_is_selected_among_other_series(tmp_path, load_directory):
    t1 = write_dicom(SERIES, tmp_path)
    write_dicom(SERIES, tmp_path, SeriesNumber=4, SeriesDescription="t2_space")
    write_dicom(SERIES, tmp_path, SeriesNumber=5, ImageType=["DERIVED", "SECONDARY"])
    write_dicom(SERIES.crop(np.s_[:, :, :3]), tmp_path, SeriesNumber=1, SeriesDescription="t1 localizer")
    (scan,) = load_directory(texts={"a.csv": "ID,age\n007,70\n"}).scans
    assert (set(scan.dicom_files), scan.age) == (set(t1), 70)


def test_studies_of_one_patient_become_sessions(tmp_path, load_directory):
    for number, date in enumerate(("20200101", "20220101")):
        write_dicom(SERIES, tmp_path / date, StudyInstanceUID=f"1.2.{number}", StudyDate=date)
    assert [(scan.participant_id, scan.session_id) for scan in load_directory().scans] == [
        ("sub-007", "ses-20200101"),
        ("sub-007", "ses-20220101"),
    ]
