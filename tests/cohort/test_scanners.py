import json
import subprocess
from datetime import date

import dcm2niix
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.cohort.bids_export import assign_sessions, write_tables
from attune.cohort.loader import load_cohort
from attune.cohort.options import DataOptions
from attune.cohort.scanners import normalize_scanner_name
from attune.errors import DataError
from attune.imaging.volume import Volume
from tests.support.scan_files import write_dicom, write_dicom_headers, write_files

PRISMA = {"Manufacturer": "SIEMENS", "ManufacturerModelName": "Prisma_fit", "DeviceSerialNumber": "66012"}


def get_scanners(cohort):
    return [scan.scanner for scan in cohort.scans]


def make_sidecar(model, **values):
    return json.dumps({"Manufacturer": "Siemens", "ManufacturersModelName": model} | values)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (PRISMA | {"StationName": "MRC1", "SoftwareVersions": "syngo MR E11"}, "Siemens Prisma fit 66012"),
        (
            PRISMA | {"Manufacturer": "Siemens Healthineers", "ManufacturerModelName": "MAGNETOM Prisma fit"},
            "Siemens Prisma fit 66012",
        ),
        (
            {
                "Manufacturer": "GE MEDICAL SYSTEMS",
                "ManufacturerModelName": "SIGNA HDx",
                "StationName": "MR 2",
            },
            "GE SIGNA HDx MR 2",
        ),
        (
            {
                "Manufacturer": "Philips Medical Systems",
                "ManufacturerModelName": "Achieva",
                "DeviceSerialNumber": "ANONYMIZED",
                "MagneticFieldStrength": "2.89362",
            },
            "Philips Achieva 3T",
        ),
        ({"Manufacturer": "TOSHIBA_MEC", "ManufacturerModelName": "Titan"}, "Canon Titan"),
        ({"MagneticFieldStrength": "3"}, None),
    ],
)
def test_dicom_and_its_dcm2niix_sidecar_give_same_scanner(tmp_path, tags, expected):
    write_dicom(Volume(np.ones((8, 8, 30)), np.eye(4)), tmp_path / "dicom", **tags)
    (tmp_path / "nifti").mkdir()
    command = [dcm2niix.bin, "-g", "i", "-f", "P01_T1", "-o", tmp_path / "nifti", tmp_path / "dicom"]
    subprocess.run(command, check=True, capture_output=True)
    assert get_scanners(load_cohort(tmp_path / "dicom")) == [expected]
    assert get_scanners(load_cohort(tmp_path / "nifti")) == [expected]


def test_sidecar_values_are_inherited_and_overridden(load_directory, tmp_path):
    stems = [
        "sub-1/anat/sub-1",
        "sub-2/anat/sub-2_acq-fast",
        "sub-3/ses-1/anat/sub-3_ses-1",
        "sub-4/anat/sub-4",
    ]
    texts = {
        "T1w.json": make_sidecar("Skyra"),
        "T2w.json": make_sidecar("Wrong"),
        "acq-fast_T1w.json": make_sidecar("Vida"),
        "sub-3/sub-3_T1w.json": '{"DeviceSerialNumber": 3}',
        "sub-4/anat/sub-4_T1w.json": "{broken",
    }
    cohort = load_directory(*(f"{stem}_T1w.nii" for stem in stems), texts=texts)
    assert get_scanners(cohort) == ["Siemens Skyra", "Siemens Vida", "Siemens Skyra 3", "Siemens Skyra"]
    for data in ("sub-3", f"{stems[2]}_T1w.nii"):
        assert get_scanners(load_cohort(tmp_path / data)) == ["Siemens Skyra 3"]


def test_scanner_column_overrides_sidecar_and_fills_empty_cell_of_same_device(load_directory):
    texts = {f"P0{number}.json": make_sidecar(model) for number, model in enumerate(["A", "A", "B"], 1)}
    texts["participants.csv"] = "id,Scanner\nP01,Room 1\nP02,n/a\nP03,\n"
    names = ("P01.nii", "P02.nii", "P03.nii")
    assert get_scanners(load_directory(*names, texts=texts)) == ["Room 1", "Room 1", "Siemens B"]
    assert get_scanners(load_directory(incremental=True)) == ["Room 1", "Siemens A", "Siemens B"]


def test_spelling_variants_are_one_scanner(load_table):
    cells = ["Prisma Fit", "PRISMA_FIT", "Prisma Fit", " prisma-fit", "MR 1.5", "MR 15", "2", "2.0"]
    cohort = load_table("id,scanner\n" + "".join(f"P{row},{cell}\n" for row, cell in enumerate(cells)))
    assert get_scanners(cohort) == [*["Prisma Fit"] * 4, "MR 1.5", "MR 15", "2", "2"]
    assert cohort.scans[0].columns == {"scanner": "Prisma Fit"}


@given(st.lists(st.from_regex(r"[a-zA-Z]{1,6}", fullmatch=True), min_size=1), st.sampled_from(" _-."))
def test_scanner_key_ignores_case_and_separators(words, separator):
    assert normalize_scanner_name(separator.join(words).upper()) == "".join(words).lower()


def test_missing_scanner_column_is_an_error(load_table):
    with pytest.raises(DataError, match="no column 'site'"):
        load_table("id,scanner\nP1,A\n", scanner_column="site")


def test_named_scanner_column_of_visit_table_survives_derivative_tables(load_directory, tmp_path):
    names = ["sub-1/ses-1/anat/sub-1_ses-1_T1w.nii", "sub-1/ses-2/anat/sub-1_ses-2_T1w.nii"]
    texts = {
        "participants.tsv": "participant_id\tsex\nsub-1\tF\n",
        "sub-1/sub-1_sessions.tsv": "session_id\tSite\tscanner\nses-1\tNorth\tTrio\nses-2\tSouth\tTrio\n",
    }
    cohort = load_directory(*names, texts=texts, scanner_column="site")
    out = tmp_path / "out"
    write_files(out, dict.fromkeys(names, ""))
    write_tables(out, assign_sessions(cohort.scans), None, cohort.roles["scanner"])
    for read in (
        cohort,
        load_cohort(out, labels=False),
        load_cohort(out, DataOptions(scanner_column="site")),
    ):
        assert get_scanners(read) == ["North", "South"]


@pytest.mark.parametrize(
    ("patient_age", "birth_date", "expected"),
    [
        ("071Y", "19000101", 71),
        ("018M", None, 1.5),
        ("026W", None, 0.5),
        ("730D", None, 2),
        (None, "19500701", 70),
        ("000Y", "19500701", 70),
        ("999Y", None, None),
        (None, "19000101", None),
        (None, "19700101", None),
        (None, "20200701", None),
        (None, "20240101", None),
    ],
)
def test_age_comes_from_header(tmp_path, patient_age, birth_date, expected):
    tags = {"PatientAge": patient_age, "PatientBirthDate": birth_date, "StudyDate": "20200701"}
    write_dicom_headers(tmp_path, 1, "t1_mprage", **tags)
    (scan,) = load_cohort(tmp_path).scans
    assert (scan.age, scan.date) == (expected, date(2020, 7, 1))


def test_header_fills_only_what_table_lacks_and_never_the_label(tmp_path):
    for patient_id, sex in (("P01", "F"), ("P02", "M"), ("P03", "O")):
        tags = {"PatientAge": "060Y", "PatientSex": sex, "AdmittingDiagnosesDescription": "AD"}
        write_dicom_headers(tmp_path / patient_id, 1, "t1_mprage", PatientID=patient_id, **tags)
    write_files(tmp_path, {"participants.csv": "id,age\nP01,61.5\nP02,\nP03,\n"})

    def load_values(**options):
        return [(s.age, s.sex, s.label) for s in load_cohort(tmp_path, DataOptions(**options)).scans]

    assert load_values() == [(61.5, "F", None), (60, "M", None), (60, None, None)]
    assert load_values(label_column="age") == [(None, "F", "61.5"), (None, "M", None), (None, None, None)]
