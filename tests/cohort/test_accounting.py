import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from attune.cli.commands.check import check
from attune.cli.model_options import create_command_group
from attune.cohort.loader import load_cohort
from attune.errors import DataError
from attune.utils.output_detection import mark_output_directory
from tests.support.scan_files import write_dicom_headers, write_files

TABLE = "id,age\nP01,70\n"
PREDICTIONS = "participant_id,session_id,prediction,p_AD,p_CN,unusual\nsub-P01,,AD,0.9,0.1,0\n"

DIRECTORIES = st.lists(
    st.sampled_from(
        ["P01", "P02", "2027-01-08", "sub-01/anat", "sub-02/ses-1/anat", "mri", "derivatives", "7"]
    ),
    max_size=2,
).map("/".join)
STEMS = st.sampled_from(
    ["T1", "P01_T1", "P02_T2", "P01_T1_e2", "sub-01_T1w", "sub-01_ce-gd_T1w", "orig", "3"]
)
SUFFIXES = st.sampled_from(
    [".nii", ".NII.GZ", ".hdr", ".img", ".mgz", ".zip", ".tar.gz", ".nrrd", ".PAR", ".dcm", ""]
)
SERIES = st.fixed_dictionaries(
    {
        "number": st.integers(1, 3),
        "description": st.sampled_from(["MPRAGE", "T2", "T1 +C"]),
        "count": st.sampled_from([1, 30]),
        "preamble": st.booleans(),
        "PatientID": st.sampled_from(["P01", "P02", ""]),
    }
)


def get_codes(cohort):
    return [problem.code for problem in cohort.problems]


def get_files(scan):
    return scan.dicom_files or (scan.path,)


@settings(max_examples=100)
@given(
    files=st.lists(st.tuples(DIRECTORIES, STEMS, SUFFIXES), max_size=8),
    series=st.lists(st.tuples(DIRECTORIES, SERIES), max_size=3),
    table=st.sampled_from(
        [None, TABLE, "id,age\nP01,70\nP01,30\n", "id,path,age\nP01,T1.nii,70\n", "x\n1\n"]
    ),
    incremental=st.booleans(),
)
def test_every_file_that_could_hold_a_scan_is_accounted_for(files, series, table, incremental):
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        # A file without a suffix has no image name, so that it cannot collide with a directory.
        names = [Path(parent, stem + (suffix or "_export")) for parent, stem, suffix in files]
        write_files(root, dict.fromkeys(names, bytes(2**15)) | ({"table.csv": table} if table else {}))
        paths = {root / name for name in names}
        for parent, attributes in series:
            paths.update(write_dicom_headers(root / parent, **attributes))
        cohort = load_cohort(root, allow_empty=True, incremental=incremental)
        used = [path for scan in cohort.scans for path in get_files(scan)]
        excluded = [path for problem in cohort.problems if problem.scan for path in get_files(problem.scan)]
        assert len({*used, *excluded}) == len(used) + len(excluded)
        listed = {Path(p.subject) for p in cohort.skipped} | {
            Path(p.subject) for p in cohort.problems if p.code in ("not_raw", "unreadable")
        }
        for path in paths.difference(used, excluded):
            is_in_skipped_directory = any(
                parent in listed for parent in path.parents if parent.name == "derivatives"
            )
            is_other_series = path.name.startswith("IM") and path.parent in listed
            assert path in listed or is_in_skipped_directory or is_other_series


@pytest.mark.parametrize(
    ("name", "content", "expected_code"),
    [
        ("P02.zip", b"PK\x03\x04", "archive"),
        ("P02.tar.gz", b"\x1f\x8b", "archive"),
        ("P02", b"PK\x03\x04", "archive"),
        ("P02_T1.nrrd", b"NRRD0004", "unsupported_format"),
        ("P02/scan.PAR", b"#", "unsupported_format"),
        ("P02.bin", bytes(2**16), "unsupported_format"),
        ("P02/0001.dcm", b"", "unreadable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_input_is_listed_with_its_participant(
    tmp_path, load_directory, name, content, expected_code
):
    cohort = load_directory("sub-P01/anat/sub-P01_T1w.nii", texts={name: content})
    (problem,) = cohort.problems
    assert (problem.code, problem.scan.participant_id, problem.scan.path) == (
        expected_code,
        "sub-P02",
        tmp_path / name,
    )
    assert len(cohort.scans) == 1


@pytest.mark.parametrize("implicit_vr", [False, True])
def test_dicom_without_preamble_is_read(tmp_path, load_directory, implicit_vr):
    expected = write_dicom_headers(tmp_path, 5, "MPRAGE", preamble=False, implicit_vr=implicit_vr)
    assert b"DICM" not in expected[0].read_bytes()
    assert list(load_directory().scans[0].dicom_files) == expected


def test_files_beside_bids_are_read(tmp_path, load_directory):
    write_dicom_headers(tmp_path / "export", 5, "MPRAGE")
    cohort = load_directory("sub-C/anat/sub-C_T1w.nii.gz", "D_T1.nii.gz")
    assert ([scan.participant_id for scan in cohort.scans], cohort.problems) == (
        ["sub-D", "sub-C", "sub-P01"],
        (),
    )


def test_link_cycle_and_named_pipe_do_not_stop_cohort(tmp_path, load_directory):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to("self")
    os.mkfifo(tmp_path / "pipe")
    cohort = load_directory("P01.nii")
    assert (len(cohort.scans), get_codes(cohort)) == (1, ["unreadable"])


def test_attune_outputs_are_not_inputs(tmp_path, load_directory):
    outputs = {
        "predictions.csv": PREDICTIONS,
        "old/predictions.csv": PREDICTIONS,
        "old/index.html": "<!doctype html><title>Explanations · Attune</title>",
        "old/regions.csv": "participant_id,session_id,class,region\nsub-P01,,AD,1\n",
        "moved/sub-P01_space-MNI_label-AD_shap.nii.gz": "",
        "priors/space-MNI_label-AD_prior.nii.gz": "",
        "new/P01_T1.nii": "",
    }
    write_files(tmp_path, outputs)
    mark_output_directory(tmp_path / "new")
    cohort = load_directory("P01.nii")
    assert (len(cohort.scans), cohort.table, cohort.problems) == (1, None, ())


@pytest.mark.parametrize(
    "content",
    [
        "",
        "item,price\ntea,3\n",
        "id,note\n77,call back\n",
        "caf\xe9;x\n".encode("cp1252"),
        "filename,size\nP01.nii,3\n",
    ],
)
def test_stray_table_does_not_stop_cohort(load_directory, content):
    cohort = load_directory("P01.nii", "P02.nii", texts={"notes.csv": content})
    assert (len(cohort.scans), cohort.table, len(cohort.problems)) == (2, None, 1)
    cohort = load_directory(texts={"tables/clinic.csv": TABLE})
    assert [scan.age for scan in cohort.scans] == [70, None]


@pytest.mark.parametrize(
    "content", ["name,age\nP01,70\n", "id,age\nRen\xe9,70\n".encode("cp1252"), TABLE.encode("utf-16")]
)
def test_broken_participant_table_is_an_error_unless_incremental(load_directory, content):
    with pytest.raises(DataError, match=r"--id-column|not UTF-8"):
        load_directory("P01.nii", texts={"clinic.csv": content})
    cohort = load_directory(incremental=True)
    assert (len(cohort.scans), get_codes(cohort)) == (1, ["not_a_table"])


def test_cohort_without_usable_scan_raises_with_reasons(tmp_path):
    write_files(tmp_path, {"P01.zip": ""})
    with pytest.raises(DataError, match=r"P01\.zip: Archives are not read"):
        load_cohort(tmp_path)


def test_check_shows_selected_and_skipped_series(tmp_path):
    write_dicom_headers(tmp_path, 4, "T1 TFE", MRAcquisitionType="3D")
    write_dicom_headers(tmp_path, 5, "T1 SE", MRAcquisitionType="2D")
    (tmp_path / os.fsdecode(b"caf\xe9.zip")).touch()
    app = create_command_group("")
    app.command()(check)
    app.callback()(lambda: None)
    selection = "Series 4 'T1 TFE' (30 files): T1 by its description, 3D before 2D."
    assert f"sub-P01: {selection}" in CliRunner().invoke(app, ["check", str(tmp_path)]).stdout
    report = json.loads(CliRunner().invoke(app, ["check", str(tmp_path), "--json"]).stdout)
    assert (report["rows"][0]["selection"], report["problems"][0]["code"]) == (selection, "archive")
    assert report["skipped"][0]["message"] == "Series 5 'T1 SE' (30 files): series 4 is used."
