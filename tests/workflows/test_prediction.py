import csv
from dataclasses import replace
from pathlib import Path

import pytest

import attune
from attune.cohort.records import Problem, Scan
from attune.errors import ArgumentError
from attune.methods.method import Method
from attune.workflows.adapt import adapt
from attune.workflows.evaluate import evaluate
from tests.workflows.cohort_edits import mark_as_raw


def test_evaluate_reports_undefined_metrics_for_single_class(trained_study, unseen_cohort):
    patients = unseen_cohort.subset(
        i for i, item in enumerate(unseen_cohort.scans) if item.scan.label == "AD"
    )
    metrics = attune.evaluate(trained_study.model, patients)
    undefined = {name for name, value in metrics.items() if value is None}
    assert undefined == {"balanced_accuracy", "macro_f1", "calibration_error", "mcc", "auc", "specificity"}
    assert metrics["accuracy"] > 0.5


def test_predict_and_evaluate_detect_preparation_mismatch(trained_study, unseen_cohort):
    model, raw = trained_study.model, mark_as_raw(unseen_cohort.subset(range(3)))
    assert model.manifest.preparation == "external"
    predictions, evaluation = attune.predict(model, raw), evaluate(model, raw)
    assert predictions.unusual.all()
    assert all(row.reason.startswith("preparation_mismatch") for row in predictions.rows)
    assert "3 of 3 scans: preprocessed by Attune from raw images" in predictions.warnings[0]
    assert (evaluation.warnings[0], evaluation.metrics["unusual_scans"]) == (predictions.warnings[0], 3)
    assert attune.predict(model, unseen_cohort.subset(range(3))).warnings == ()


def test_adapted_model_records_site_preparation(trained_study):
    site = trained_study.cohorts["north"]
    model = adapt(trained_study.model, mark_as_raw(site), trained_study.cohorts["source"], method=Method())
    assert model.manifest.preparation == "attune"
    rows = attune.predict(model, mark_as_raw(site)).rows
    assert not any((row.reason or "").startswith("preparation_mismatch") for row in rows)
    assert "preprocessed by another pipeline" in attune.predict(model, site).warnings[0]


def test_predict_without_usable_scans_writes_rejected_rows(trained_study, tmp_path):
    scan = Scan("sub-1", path=Path("/data/caf\udce9.nii"))
    problems = (Problem("not_t1", "a", "A FLAIR.", scan), Problem("no_row", "b", "Only a notice."))
    cohort = replace(trained_study.cohorts["north"], scans=(), problems=problems)
    attune.predict(trained_study.model, cohort).save(tmp_path / "out.csv")
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))[1:] == [
        [
            "sub-1",
            "",
            "",
            "",
            "",
            "",
            "/data/caf\\udce9.nii",
            trained_study.model.id,
            "rejected",
            "not_t1: A FLAIR.",
            *[""] * 3,
        ]
    ]


def test_save_refuses_file_of_another_kind(trained_study, tmp_path):
    table = tmp_path / "participants.csv"
    table.write_text("participant_id,age\n")
    with pytest.raises(ArgumentError, match="already exists"):
        attune.predict(trained_study.model, trained_study.cohorts["north"].subset([0])).save(table)
    assert table.read_text() == "participant_id,age\n"
