import csv
import json
import shutil
import tarfile

import pytest
from typer.testing import CliRunner

from attune_server.cli.app import app as attune
from attune_site.cli.app import app as attune_site
from benchmarks import preprocess_heads as heads


def run_command(app, *arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.parametrize("app", [attune, attune_site], ids=["attune", "attune-site"])
def test_check_reports_rows_and_problems(aligned_directory, app):
    heads.write_oversized_header(aligned_directory / "003_T1.nii")
    (aligned_directory / "003_T1.nii.gz").unlink()
    response = json.loads(run_command(app, "check", aligned_directory, "--json").stdout)
    values = [(row["participant_id"], row["age"], row["sex"], row["label"]) for row in response["rows"]]
    assert values == [("sub-001", 61, "F", "AD"), ("sub-002", 72.5, "M", "NA")]
    assert [problem["code"] for problem in response["problems"]] == ["too_large"]
    assert "61.0 to 72.5 years" in run_command(app, "check", aligned_directory).stdout


def test_predict_accepts_raw_nifti_and_dicom_heads(tmp_path, real_data, head):
    study, model, export = tmp_path / "study", tmp_path / "model.attune", tmp_path / "export"
    run_command(
        attune, "simulate", "--out", study, "--source-scans", 24, "--site-scans", 1, "--test-scans", 1
    )
    run_command(attune, "train", study / "source", "--out", model, "--epochs", 1)
    with tarfile.open(real_data / "heads" / "studyforrest_T1w_dicom.tar.xz") as archive:
        archive.extractall(export, filter="data")
    shutil.copy(real_data / "heads" / "IXI533-Guys-1066-T1.nii.gz", export)
    heads.save_volume(heads.INVALID_ALTERATIONS["T2"](head), export / "mislabeled.nii")
    result = run_command(attune, "predict", model, export, "--out", tmp_path / "predictions.csv")
    with (tmp_path / "predictions.csv").open() as stream:
        is_scored = {row["participant_id"]: row["status"] != "rejected" for row in csv.DictReader(stream)}
    assert is_scored == {"sub-IXI533-Guys-1066": True, "sub-02": True, "sub-mislabeled": False}
    assert "mislabeled.nii: White matter is no brighter" in result.stderr
