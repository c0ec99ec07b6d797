import hashlib
from dataclasses import replace

import numpy as np
import pytest

import attune
from attune.cohort.splits import compute_cutoffs
from attune.errors import DataError
from attune.methods.target_encoding import encode_labels
from attune.workflows.evaluate import evaluate
from attune.workflows.preflight import check_round_inputs
from attune.workflows.training_record import find_training_record, save_training_record
from tests.workflows.cohort_edits import copy_ids, edit_scans, remove_covariates, rename_classes

SETTINGS = attune.AdaptSettings()


@pytest.fixture(params=["recorded", "other machine", "version 1", "default preset, other machine"])
def model(request, trained_study, default_model, monkeypatch, tmp_path):
    """The study's model, with each level of knowledge about its source."""
    if request.param.endswith("other machine"):
        monkeypatch.setenv("ATTUNE_CACHE", str(tmp_path))
    if request.param.startswith("default preset"):
        return default_model
    if request.param == "version 1":
        return trained_study.model.with_manifest(
            lineage=[trained_study.model.manifest.lineage[0].replace(cohort_id=None)]
        )
    return trained_study.model


def concatenate(first, second):
    return replace(first, scans=first.scans + second.scans)


def test_preflight_accepts_source_after_small_changes(model, trained_study, unseen_cohort):
    source = trained_study.cohorts["source"]
    grown, shrunk = concatenate(source, unseen_cohort.subset(range(24))), source.subset(range(110))
    for cohort in (source, source.subset(range(119, -1, -1)), grown, shrunk):
        assert check_round_inputs(model, cohort, SETTINGS) is None


@pytest.mark.parametrize(
    "case", ["same scanner and ids", "other scanner", "swapped labels", "permuted labels", "subset"]
)
def test_preflight_rejects_cohort_that_did_not_train_model(model, trained_study, unseen_cohort, case):
    source = trained_study.cohorts["source"]
    labels = np.random.default_rng(0).permutation([item.scan.label for item in source.scans]).tolist()
    cohort = {
        "same scanner and ids": copy_ids(unseen_cohort, source),
        "other scanner": trained_study.cohorts["north-test"],
        "swapped labels": rename_classes(source, AD="CN", CN="AD"),
        "permuted labels": edit_scans(source, label=lambda index, _: labels[index]),
        "subset": source.subset(range(0, 120, 4)),
    }[case]
    with pytest.raises(DataError, match="did not train model"):
        check_round_inputs(model, cohort, SETTINGS)


def test_adapt_rejects_wrong_source_before_any_training(trained_study):
    events, cohorts = [], trained_study.cohorts
    with pytest.raises(DataError, match="did not train model"):
        attune.adapt(trained_study.model, cohorts["north"], cohorts["east-test"], progress=events.append)
    assert events == []


def test_evaluate_on_source_scores_only_validation_split(model, trained_study):
    metrics = attune.evaluate(model, trained_study.cohorts["source"])
    assert (metrics["scans"], metrics["training_participants_excluded"]) == (24, 96)
    assert metrics["auc"] == pytest.approx(model.manifest.metrics["auc"], abs=0.01)


def test_evaluate_excludes_training_scans_under_other_ids(trained_study, unseen_cohort):
    source = trained_study.cohorts["source"]
    validation_digests = {item.digest for item in evaluate(trained_study.model, source).cohort.scans}
    training = source.subset(
        [i for i, item in enumerate(source.scans) if item.digest not in validation_digests][:5]
    )
    # A converted copy has another digest and the same fingerprint.
    copies = replace(training, scans=tuple(replace(item, digest="converted") for item in training.scans))
    cohort = concatenate(copy_ids(copies, unseen_cohort), unseen_cohort.subset(range(10, 30)))
    metrics = attune.evaluate(trained_study.model, cohort)
    assert (metrics["scans"], metrics["training_participants_excluded"]) == (20, 5)
    with pytest.raises(DataError, match="Every participant with a label trained model"):
        attune.evaluate(trained_study.model, training)


def test_evaluate_distinguishes_later_visits_from_reused_ids(trained_study, unseen_cohort):
    source = trained_study.cohorts["source"]
    reused_ids = copy_ids(unseen_cohort, source)
    later_visits = edit_scans(
        reused_ids, age=lambda i, _: source.scans[i].scan.age + 2, sex=lambda i, _: source.scans[i].scan.sex
    )
    expected_count = 80 - len(evaluate(trained_study.model, source.subset(range(80))).cohort)
    assert attune.evaluate(trained_study.model, reused_ids)["training_participants_excluded"] == 0
    assert (
        attune.evaluate(trained_study.model, later_visits)["training_participants_excluded"]
        == expected_count
        > 50
    )


def test_training_without_demographics_keeps_those_on_record(trained_study, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTUNE_CACHE", str(tmp_path))
    source = trained_study.cohorts["source"]
    cohort_ids = {save_training_record(cohort) for cohort in (source, remove_covariates(source))}
    (record,) = (find_training_record(cohort_id, source.subset([0])) for cohort_id in cohort_ids)
    assert [scan.age for scan in record.scans] == [item.scan.age for item in source.scans]


def test_evaluate_reports_unchecked_overlap_without_record(
    trained_study, unseen_cohort, monkeypatch, tmp_path
):
    monkeypatch.setenv("ATTUNE_CACHE", str(tmp_path))
    evaluation = evaluate(trained_study.model, unseen_cohort)
    assert (evaluation.metrics["scans"], evaluation.metrics["training_participants_excluded"]) == (80, None)
    assert any("not checked" in warning for warning in evaluation.warnings)


def test_bundle_contains_no_id_or_per_scan_hash(trained_study):
    source, manifest = trained_study.cohorts["source"], trained_study.model.manifest
    text = manifest.model_dump_json()
    for item in source.scans:
        assert item.digest not in text
        assert item.scan.participant_id not in text
        assert hashlib.sha256(item.scan.participant_id.encode()).hexdigest() not in text
    # These cutoffs are the hashes of two participants' ids.
    id_hashes = compute_cutoffs(
        source.split_groups, encode_labels(source, manifest.classes), fraction=0.2, seed=0
    )
    assert not set(id_hashes) & set(manifest.split.cutoffs)
