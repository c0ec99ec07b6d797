"""The files that the explanation commands read and write."""

import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest

from attune.cohort.loader import load_cohort
from attune.cohort.options import DataOptions
from attune.errors import ArgumentError
from tests.support.process_cluster import make_environment, wait_until


@pytest.fixture
def data_directory(study, tmp_path):
    """A cohort of three scans."""
    directory = shutil.copytree(study.directory / "test", tmp_path / "data")
    for participant_directory in sorted(directory.glob("sub-*"))[3:]:
        shutil.rmtree(participant_directory)
    return directory


def test_explanations_are_readable_by_owner_only(explained):
    assert {path.stat().st_mode & 0o077 for path in (explained, *explained.rglob("*"))} == {0}


def test_explanations_inside_data_directory_are_not_read_as_inputs(run_cli, model_file, data_directory):
    options = DataOptions(preprocessed=True)
    expected = load_cohort(data_directory, options)
    run_cli("explain", model_file, data_directory, "--out", data_directory / "why")
    actual = load_cohort(data_directory, options)
    assert (actual.scans, actual.problems, actual.table) == (
        expected.scans,
        expected.problems,
        expected.table,
    )


def test_explain_lists_rejected_scan(run_cli, model_file, data_directory, tmp_path):
    corrupt_path = next(data_directory.glob("sub-test0002/anat/*.nii.gz"))
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:2000])
    response = run_cli("explain", model_file, data_directory, "--out", tmp_path / "why")
    assert (response["scans"], response["rejected"]) == (2, 1)
    row = pd.read_csv(tmp_path / "why/predictions.csv").set_index("participant_id").loc["sub-test0002"]
    assert row["status"] == "rejected"
    page = (tmp_path / "why/index.html").read_text()
    assert "1 scan was left out" in page
    assert corrupt_path.name in page
    assert row["reason"].partition(":")[0] in page


def test_sigterm_during_explain_leaves_no_partial_directory(model_file, study, tmp_path):
    arguments = ["explain", model_file, study.directory / "source", "--out", tmp_path / "why"]
    with subprocess.Popen(
        [sys.executable, "-m", "attune_server", *arguments], env=make_environment()
    ) as process:
        try:
            wait_until(lambda: any(tmp_path.glob(".partial-*/why/*/*.nii.gz")), timeout_seconds=180)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target", ["model", "table"])
def test_tsne_refuses_to_overwrite_other_files(run_cli, model_file, data_directory, tmp_path, target):
    model_copy = shutil.copy(model_file, tmp_path / "model.attune")
    path = {"model": model_copy, "table": data_directory / "participants.tsv"}[target]
    expected = path.read_bytes()
    with pytest.raises(ArgumentError, match="output path"):
        run_cli("tsne", model_copy, "--source", data_directory, "--site", data_directory, "--out", path)
    assert path.read_bytes() == expected


@pytest.mark.parametrize("command", ["tsne", "compare"])
def test_site_option_applies_to_site_only(run_cli, model_file, study, tmp_path, command):
    site = shutil.copytree(study.directory / "test", tmp_path / "site")
    table = site / "participants.tsv"
    table.write_text(table.read_text().replace("diagnosis", "outcome_at_two_years"))
    arguments = {
        "tsne": [model_file, "--no-adapt", "--out", tmp_path / "tsne.html"],
        "compare": ["--method", "Logistic", "--voxel-size", 8, "--epochs", 1],
    }[command]
    cohorts = ["--source", study.directory / "source", "--site", site]
    response = run_cli(command, *arguments, *cohorts, "--site-label-column", "outcome_at_two_years")
    score = response["views"][0]["same_class"] if command == "tsne" else response[0]["metrics"]["auc"]
    assert score > 0.7
