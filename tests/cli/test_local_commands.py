import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import attune
from attune_server.cli import main


@pytest.fixture
def run_attune(monkeypatch, capsys, tmp_path):
    """Run `attune` in this process, in an empty directory. An unexpected exception fails the test."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def run_command(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["attune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert (exit_info.value.code or 0) == exit_code, output.err
        if exit_code:
            assert output.err.count("Error:") == 1
            assert not list((tmp_path / "cwd").iterdir())
        return output

    return run_command


def copy_source_with_labels(trained_study, directory, get_label):
    shutil.copytree(trained_study.data["source"], directory)
    header, *rows = (line.split("\t") for line in (directory / "participants.tsv").read_text().splitlines())
    rows = [[*row[:-1], get_label(index)] for index, row in enumerate(rows)]
    (directory / "participants.tsv").write_text("\n".join(map("\t".join, [header, *rows])))
    return directory


@pytest.mark.parametrize("preset", [None, pytest.param("compact", marks=pytest.mark.slow)])
def test_commands_match_python_api(run_attune, trained_study, default_model, preset):
    source, site, test = (trained_study.data[name] for name in ("source", "north", "north-test"))
    base = default_model if preset is None else trained_study.model
    options = [] if preset is None else ["--preset", preset, "--epochs", 20]
    trained = json.loads(
        run_attune("train", source, "--out", "base", "--voxel-size", 8, *options, "--json").out
    )
    assert (trained["model"], trained["train_scans"]) == (base.id, 96)
    run_attune("adapt", "base", "--site", site, "--source", source, "--out", "north")
    model = attune.adapt(base, trained_study.cohorts["north"], trained_study.cohorts["source"])
    assert attune.Bundle.load("north").id == model.id
    assert trained["evidence"]["metrics"]["auc"]["value"] == pytest.approx(trained["metrics"]["auc"])
    response = json.loads(run_attune("evaluate", "north", test, "--against", "base", "--json").out)
    assert response.items() >= attune.evaluate(model, trained_study.cohorts["north-test"]).items()
    evaluation = attune.evaluate_with_intervals(model, trained_study.cohorts["north-test"], against=base)
    assert response["evidence"] == evaluation.evidence.model_dump(mode="json")
    assert response["comparison"] == evaluation.comparison.model_dump(mode="json")
    run_attune("predict", "north", test, "--out", "out.csv")
    with open("out.csv", encoding="utf-8-sig") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:10] == [
        "participant_id",
        "session_id",
        "prediction",
        "p_CN",
        "p_AD",
        "unusual",
        "path",
        "model_id",
        "status",
        "reason",
    ]
    assert [row["prediction"] or None for row in rows] == attune.predict(
        model, trained_study.cohorts["north-test"]
    ).labels


def test_compare_prints_data_requirement_of_each_method(run_attune, trained_study):
    cohorts = [
        "--source",
        trained_study.data["source"],
        "--site",
        trained_study.data["north-test"],
        "--voxel-size",
        8,
    ]
    table = run_attune(
        "compare", *cohorts, "--epochs", 2, "--folds", 2, "--method", "srconly", "--method", "DANN"
    ).out
    assert [line.split()[:3] for line in table.splitlines()[2:4]] == [
        ["SrcOnly", "source", "only"],
        ["DANN", "pooled", "images"],
    ]
    assert re.search(r"difference from SrcOnly:\n.*\n.*\n DANN +[+-][\d.]+ \(", table)
    assert "Balanced accuracy by sex:" in table


def test_train_with_folds_scores_every_participant(run_attune, trained_study):
    response = json.loads(
        run_attune(
            "train", trained_study.data["source"], "--out", "m", "--voxel-size", 8, "--folds", 2, "--json"
        ).out
    )
    assert (response["evidence"]["participants"], response["cross_validation"]["participants"]) == (24, 120)
    assert response["cross_validation"]["metrics"]["balanced_accuracy"]["low"] > 0.6


def test_evaluate_reports_undefined_metric_with_reason(run_attune, trained_study):
    arguments = ["evaluate", trained_study.file, trained_study.data["north-test"]]
    for pairs in (["AD"], ["AD="], ["AD=CN", "ad=MCI"]):
        options = [word for pair in pairs for word in ("--map-label", pair)]
        assert "must be OLD=NEW" in run_attune(*arguments, *options, exit_code=1).err
    output = run_attune(*arguments, "--only-label", "cn", "--out", "page.html").out
    assert re.search("sensitivity +undefined: no scan has the diagnosis AD", output)
    assert "undefined: no scan has the diagnosis AD" in Path("page.html").read_text()


def read_regression_guide(language):
    page = (Path(__file__).parents[2] / "docs" / "regression.md").read_text()
    return "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))


@pytest.mark.parametrize("is_full_size", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_regression_guide_commands_succeed(run_attune, trained_study, capsys, is_full_size):
    commands = [line.split()[1:] for line in read_regression_guide("sh").replace("\\\n", "").splitlines()]
    if not is_full_size:
        Path("study").symlink_to(trained_study.data["source"].parent)
        commands = [
            words + ["--voxel-size", 8] * (words[0] in ("train", "compare")) for words in commands[1:]
        ]
    outputs = {words[0]: run_attune(*words).out for words in commands}
    rows = [row for row in csv.DictReader(Path("ages.csv").read_text().splitlines()) if row["estimate"]]
    assert len(rows) > 40
    assert all(
        float(row["estimate_low"]) < float(row["estimate"]) < float(row["estimate_high"]) for row in rows
    )
    assert float(re.search(r"correlation +([\d.]+)", outputs["evaluate"])[1]) > 0.7
    assert "age 40 to 59" in outputs["evaluate"]
    assert "Paired difference from Ridge" in outputs["compare"]
    assert 'alt="Residuals"' in Path("age-north.html").read_text()
    if is_full_size:
        exec(read_regression_guide("python"))
        assert float(capsys.readouterr().out) == pytest.approx(
            float(re.search(r"mean absolute error +([\d.]+)", outputs["evaluate"])[1]), abs=0.01
        )


def test_model_at_chance_is_reported_and_not_adapted(run_attune, trained_study, tmp_path):
    # With one validation participant in each class, no accuracy is significantly above chance.
    labels = ["CN", "AD"] * 4 + ["n/a"] * 112
    source, model = (
        copy_source_with_labels(trained_study, tmp_path / "few", labels.__getitem__),
        tmp_path / "model",
    )
    assert (
        "did not learn" in run_attune("train", source, "--out", model, "--voxel-size", 8, "--epochs", 1).err
    )
    output = run_attune(
        "adapt",
        model,
        "--site",
        trained_study.data["north"],
        "--source",
        source,
        "--out",
        "north",
        exit_code=1,
    )
    assert "stayed at chance" in output.err
    assert "--force" in output.err


def test_train_with_priors_and_no_preset_selects_compact(run_attune, trained_study):
    run_attune(
        "train", trained_study.data["source"], "--out", "m", "--voxel-size", 8, "--epochs", 3, "--priors"
    )
    manifest = attune.Bundle.load("m").manifest
    assert (manifest.architecture.preset, manifest.architecture.attention) == ("compact", True)
    assert manifest.priors is not None


def test_train_rejects_single_class(run_attune, trained_study, tmp_path):
    source = copy_source_with_labels(trained_study, tmp_path / "healthy", lambda _: "CN")
    assert (
        "Every scan has the diagnosis 'CN'"
        in run_attune("train", source, "--out", "model", "--voxel-size", 8, exit_code=1).err
    )


def test_commands_report_missing_inputs(run_attune, trained_study):
    assert "nowhere" in run_attune("train", "nowhere", "--out", "model", exit_code=1).err
    assert (
        "no model file at nothing"
        in run_attune("predict", "nothing", trained_study.data["north"], "--out", "out.csv", exit_code=1).err
    )
    assert (
        "No scan has a diagnosis"
        in run_attune("evaluate", trained_study.file, trained_study.data["north"], exit_code=1).err
    )


def test_predict_rejects_preprocessed_scan_outside_mni_space(run_attune, trained_study, tmp_path):
    image = nib.load(trained_study.cohorts["north"].scans[0].scan.path)
    nib.Nifti1Image(image.get_fdata(), np.diag([8, 8, 8, 1])).to_filename(tmp_path / "sub-1_T1w.nii.gz")
    output = run_attune(
        "predict",
        trained_study.file,
        tmp_path / "sub-1_T1w.nii.gz",
        "--preprocessed",
        "--out",
        "out.csv",
        exit_code=1,
    )
    assert "MNI" in output.err


def test_commands_name_invalid_setting(run_attune, trained_study):
    assert (
        "epochs"
        in run_attune("train", trained_study.data["source"], "--out", "model", "--epochs", 0, exit_code=1).err
    )
    assert (
        "no subgroups"
        in run_attune(
            "finetune",
            trained_study.file,
            trained_study.data["source"],
            "--by",
            "race",
            "--out",
            "m",
            exit_code=1,
        ).err
    )


def test_help_and_import_load_no_heavy_library():
    script = "import sys, attune, attune_server.cli.app, attune_site.cli.app; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "numpy", "pandas", "flwr"} & set(loaded)


def test_predict_writes_one_row_for_each_file(run_attune, trained_study, tmp_path):
    directory = shutil.copytree(trained_study.data["north"], tmp_path / "north")
    files = sorted(directory.rglob("*.nii.gz"))
    files[0].write_bytes(b"not an image")
    response = json.loads(
        run_attune("predict", trained_study.file, directory, "--out", "out.csv", "--json").out
    )
    rows = {row["path"]: row for row in csv.DictReader(Path("out.csv").read_text().splitlines())}
    assert (response["scans"], response["rejected"], len(Path("out.csv").read_text().splitlines())) == (
        39,
        1,
        41,
    )
    scored_rows = attune.predict(
        trained_study.model, trained_study.cohorts["north"].subset(range(1, 40))
    ).rows
    assert {path: row["status"] for path, row in rows.items()} == {str(files[0]): "rejected"} | {
        str(file): row.status for file, row in zip(files[1:], scored_rows, strict=True)
    }
    assert all(rows[str(file)]["p_AD"] for file in files[1:])
    assert {row["model_id"] for row in rows.values()} == {trained_study.model.id}
    rejected = rows[str(files[0])]
    assert (rejected["prediction"], rejected["p_AD"], bool(rejected["reason"])) == ("", "", True)


@pytest.mark.parametrize("target", ["table", "model"])
@pytest.mark.parametrize("command", ["train", "adapt", "finetune", "predict", "evaluate"])
def test_out_does_not_overwrite_input_or_other_kind(run_attune, trained_study, tmp_path, command, target):
    source, model = trained_study.data["source"], shutil.copy(trained_study.file, tmp_path / "base.attune")
    out = model if target == "model" else shutil.copy(source / "participants.tsv", tmp_path / "table.tsv")
    arguments = {
        "train": [source, "--genesis", model],
        "adapt": [model, "--site", trained_study.data["north"], "--source", source],
        "finetune": [model, source, "--by", "age"],
        "predict": [model, source],
        "evaluate": [model, source],
    }[command]
    content = out.read_bytes()
    assert "output path" in run_attune(command, *arguments, "--out", out, exit_code=1).err
    assert out.read_bytes() == content


def test_adapt_applies_prefixed_options_to_one_cohort(run_attune, trained_study, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    for index, prepared in enumerate(trained_study.cohorts["north"].scans):
        shutil.copy(prepared.scan.path, site / f"P{index:02}.nii.gz")
    (site / "table.csv").write_text("code\tnote\n" + "".join(f"P{index:02}\tx\n" for index in range(40)))
    arguments = [
        "adapt",
        trained_study.file,
        "--site",
        site,
        "--source",
        trained_study.data["source"],
        "--out",
        "m",
    ]
    assert "code" in run_attune(*arguments, "--id-column", "code", "--site-preprocessed", exit_code=1).err
    output = run_attune(*arguments, "--site-id-column", "code", "--site-preprocessed").out
    assert re.search(r"auxiliary_error +- +1.40 +not checked", output)
    assert "Control class: CN" in output
