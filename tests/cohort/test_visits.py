import json

import pytest

from attune.errors import DataError
from tests.support.scan_files import write_dicom_headers

BIDS_SCANS = [f"sub-01/ses-{visit}/anat/sub-01_ses-{visit}_T1w.nii.gz" for visit in ("M000", "M036")]


def get_values(cohort):
    return [(scan.age, scan.label) for scan in cohort.scans]


def get_codes(cohort):
    return [problem.code for problem in cohort.problems]


@pytest.mark.parametrize("label_column", [None, "diagnosis"])
def test_session_diagnosis_overrides_screening_diagnosis(load_directory, label_column):
    texts = {
        "participants.tsv": "participant_id\tsex\tage_bl\tdiagnosis_sc\nsub-01\tF\t70\tMCI\n",
        "sub-01/sub-01_sessions.tsv": "session_id\tage\tdiagnosis\nses-M000\t70\tMCI\nses-M036\t73\tAD\n",
    }
    cohort = load_directory(*BIDS_SCANS, texts=texts, label_column=label_column)
    assert (get_values(cohort), cohort.problems) == ([(70, "MCI"), (73, "AD")], ())
    assert cohort.roles["label"] == "diagnosis"
    assert get_values(load_directory(labels=False, label_column=label_column)) == [(70, None), (73, None)]


def test_baseline_columns_do_not_apply_to_later_visit(load_directory):
    cohort = load_directory(
        *BIDS_SCANS, texts={"participants.tsv": "participant_id\tage_bl\tdx_bl\nsub-01\t70\tMCI\n"}
    )
    assert (get_values(cohort), get_codes(cohort)) == ([(70, "MCI"), (None, None)], ["no_session"])
    assert get_values(load_directory(label_column="dx_bl")) == [(70, "MCI"), (None, "MCI")]


@pytest.mark.parametrize("name", ["sessions.tsv", "visits.csv"])
def test_root_visit_table_overrides_participant_table(load_directory, name):
    texts = {
        "participants.tsv": "participant_id\tsex\tage\tdiagnosis\nsub-01\tF\t70\tCN\n",
        name: "participant_id\tsession_id\tage\tdiagnosis\nsub-01\tM000\t70\tCN\nsub-01\tM036\t78\tAD\n",
    }
    cohort = load_directory(*BIDS_SCANS, texts=texts)
    assert (get_values(cohort), [scan.sex for scan in cohort.scans]) == ([(70, "CN"), (78, "AD")], ["F", "F"])


@pytest.mark.parametrize("later_row", ["", "ses-M036\tn/a\tn/a\n", 'ses-M036\t"73\tAD\nx\ty\tz\nx\ty\tz\n'])
def test_session_without_values_does_not_inherit_them(load_directory, later_row):
    texts = {
        "participants.tsv": "participant_id\tage\tdiagnosis\nsub-01\t70\tCN\n",
        "sub-01/sub-01_sessions.tsv": f"session_id\tage\tdiagnosis\nses-M000\t70\tCN\n{later_row}",
    }
    cohort = load_directory(*BIDS_SCANS, texts=texts)
    assert (get_values(cohort), get_codes(cohort)[-1]) == ([(70, "CN"), (None, None)], "no_session")


def test_unlisted_baseline_does_not_get_values_of_later_visit(load_directory):
    texts = {
        "participants.tsv": "participant_id\tage\tdiagnosis\nsub-01\t73\tAD\n",
        "sub-01/sub-01_sessions.tsv": "session_id\tage\tdiagnosis\nses-M036\t73\tAD\n",
    }
    assert get_values(load_directory(*BIDS_SCANS, texts=texts)) == [(None, None), (73, "AD")]


def test_different_label_columns_in_two_tables_require_option(load_directory):
    texts = {
        "participants.tsv": "participant_id\tgroup\nsub-01\tpatient\n",
        "sub-01/sub-01_sessions.tsv": "session_id\tdiagnosis\nses-M000\tMCI\nses-M036\tAD\n",
    }
    with pytest.raises(DataError, match=r"group, and diagnosis.*--label-column"):
        load_directory(*BIDS_SCANS, texts=texts)
    assert get_values(load_directory(label_column="group")) == [(None, "PATIENT")] * 2


def test_root_sessions_sidecar_is_inherited(load_directory):
    texts = {
        "sessions.json": json.dumps({"age": {"Units": "months"}}),
        "sub-01/sub-01_sessions.tsv": "session_id\tage\nses-M000\t84\nses-M036\t120\n",
    }
    assert get_values(load_directory(*BIDS_SCANS, texts=texts)) == [(7, None), (10, None)]


@pytest.mark.parametrize(
    ("template", "path_visits", "column", "cells"),
    [
        (
            "OAS39001_MR_{0}/anat2/sub-OAS39001_sess-{0}_T1w.nii.gz",
            ("d0100", "d3000"),
            "Session",
            ("d0100", "d3000"),
        ),
        ("OAS39001_MR_{}/T1.nii", ("d0100", "d3000"), "MR ID", ("OAS39001_MR_d0100", "OAS39001_MR_d3000")),
        ("OAS39001/{}/T1.nii", ("visit1", "visit2"), "Visit", ("1", "2")),
        ("OAS39001/{}/T1.nii", ("1", "2"), "Visit", ("1", "2")),
        ("OAS39001/{}/T1.nii", ("before", "later"), "Visit", ("before", "later")),
        ("OAS39001_{}_T1.nii", ("baseline", "m06"), "VISCODE", ("bl", "m6")),
        ("OAS39001/{}/T1_run-2.nii", ("ses-01", "ses-02"), "Visit", ("1", "2")),
        ("OAS39001/{}/T1.nii", ("2010-01-05", "2013-01-19"), "Acq Date", ("1/05/2010", "1/19/2013")),
        ("OAS39001/{}/T1.nii", ("2020-03-15", "2021-03-20"), "scan_date", ("43905", "44275")),
        ("OAS39001/{}/T1.nii", ("0m", "6months"), "visit", ("m0", "m06")),
        ("OAS39001_{}.nii", ("20100105", "20130119"), "Session", ("2010-01-05", "2013-01-19")),
        ("OAS39001/{}/T1.nii", ("I9001", "I9002"), "IMAGEUID", ("9001", "9002")),
    ],
)
def test_scan_gets_only_row_of_its_own_visit(load_directory, template, path_visits, column, cells):
    header, rows = (
        f"Subject,{column},Age,dx\n",
        [f"OAS39001,{cells[0]},70,CN\n", f"OAS39001,{cells[1]},78,AD\n"],
    )
    cohort = load_directory(*map(template.format, path_visits), texts={"a.csv": header + rows[1] + rows[0]})
    assert (get_values(cohort), cohort.problems) == ([(70, "CN"), (78, "AD")], ())
    cohort = load_directory(texts={"a.csv": header + rows[1]})
    assert (get_values(cohort), get_codes(cohort)) == ([(None, None), (78, "AD")], ["no_session"])


@pytest.mark.parametrize(
    ("name", "expected_age"), [("P01_T1.nii", 78), ("P01_v1_T1.nii", None), ("P01/I9003/T1.nii", None)]
)
def test_only_row_applies_unless_scan_names_another_visit(load_directory, name, expected_age):
    cohort = load_directory(name, texts={"a.csv": "Image Data ID,Subject,Visit,Age\nI9004,P01,v3,78\n"})
    assert cohort.scans[0].age == expected_age


def test_image_id_matches_rows_of_adni_collection(load_directory):
    scans = [
        ("0001", "2010-01-05", "I9001"),
        ("0001", "2013-01-09", "I9002"),
        ("0002", "2010-02-01", "I9003"),
    ]
    names = [
        f"999_S_{s}/MPR/{day}_10_00_00.0/{image}/999_S_{s}_MR_MPR_{image}.nii" for s, day, image in scans
    ]
    table = (
        "Image Data ID,Subject,Group,Age,Visit\n"
        "I9001,999_S_0001,MCI,70,sc\nI9002,999_S_0001,MCI,73,m36\nI9004,999_S_0002,AD,81,m72\n"
    )
    cohort = load_directory(*names, texts={"collection.csv": table})
    assert get_values(cohort) == [(70, "MCI"), (73, "MCI"), (None, None)]
    assert get_codes(cohort) == ["no_session", "no_scan"]


def test_date_that_matches_two_rows_gives_no_values(load_directory):
    table = "id,date,age\nP01,01/04/2020,70\nP01,04/01/2020,70.3\n"
    cohort = load_directory("P01/2020-04-01/T1.nii", texts={"a.csv": table})
    assert (get_values(cohort), get_codes(cohort)[0]) == ([(None, None)], "no_session")


def test_session_column_option_separates_repeated_rows(load_directory):
    table = "id,phase,age\nP01,early,70\nP01,late,78\n"
    cohort = load_directory("P01/early/T1.nii", "P01/late/T1.nii", texts={"a.csv": table})
    assert cohort.scans == ()
    assert "--session-column" in cohort.problems[0].message
    assert get_values(load_directory(session_column="phase")) == [(70, None), (78, None)]


def test_dicom_studies_match_rows_by_date_and_do_not_share_one(tmp_path, load_directory):
    for number, day in enumerate(("20100105", "20180301")):
        write_dicom_headers(
            tmp_path / str(number), 5, "MPRAGE", StudyInstanceUID=f"1.{number}", StudyDate=day
        )
    cohort = load_directory(texts={"a.csv": "id,scan_date,age\nP01,2018-03-01,78\nP01,2010-01-05,70\n"})
    assert get_values(cohort) == [(70, None), (78, None)]
    cohort = load_directory(texts={"a.csv": "id,age,sex,dx\nP01,70,F,CN\n"})
    assert (get_values(cohort), get_codes(cohort)) == ([(None, None)] * 2, ["no_session"] * 2)


def test_listed_directory_with_two_visits_is_left_out(load_directory):
    cohort = load_directory(
        "P01/visit1/T1.nii", "P01/visit2/T1.nii", texts={"a.csv": "id,path,age\nP01,P01,70\n"}
    )
    assert (cohort.scans, get_codes(cohort)) == ((), ["conflict"] * 2)
