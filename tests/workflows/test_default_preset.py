"""Training, adaptation and prediction with the default preset, `morphometry`."""

import csv
from dataclasses import replace

import numpy as np
import pytest

import attune
from attune.errors import DataError
from attune.methods import stages
from attune.methods.ridge import head_fit
from attune.methods.target_encoding import load_input
from attune.privacy.update import STATISTICS_KEY, get_max_norm
from attune.schema.results import PredictionStatus
from attune.simulate.anatomy import load_template_brain
from attune.simulate.cohort_generator import Hospital, generate_cohort
from attune.simulate.diseases import DISEASES
from attune.simulate.study import write_cohort
from attune.workflows.adapt import adapt, adapt_at_site, cache_source_fit
from attune.workflows.explain import iterate_explanations
from attune.workflows.preflight import is_model_usable
from tests.support.factories import CPU
from tests.support.simulated_study import RECIPE
from tests.workflows.cohort_edits import edit_scans, remove_covariates, set_head_size


@pytest.fixture(scope="module")
def cohorts(trained_study):
    return trained_study.cohorts


@pytest.fixture(scope="module")
def adapted_model(default_model, cohorts):
    return attune.adapt(default_model, cohorts["north"], cohorts["source"])


def simulate_cohort(directory, scan_count, disease, recipe=RECIPE):
    hospital, rng = Hospital("simulated", scan_count), np.random.default_rng(3)
    scans = generate_cohort(hospital, DISEASES[disease], [load_template_brain()], recipe, rng)
    write_cohort(directory, scans, recipe)
    return attune.open_cohort(directory, recipe)


def get_labels(cohort):
    return np.array([item.scan.label for item in cohort.scans])


def compute_log_odds(model, cohort):
    probabilities = attune.predict(model, cohort).probabilities
    return np.log(probabilities[:, 1] / probabilities[:, 0])


def test_default_model_learns_and_adapts(default_model, adapted_model, cohorts):
    assert (default_model.manifest.architecture.preset, default_model.manifest.learned) == (
        "morphometry",
        True,
    )
    assert is_model_usable(adapted_model)
    assert attune.evaluate(adapted_model, cohorts["north-test"])["balanced_accuracy"] > 0.75


def test_site_update_has_eleven_numbers_and_bounded_sensitivity(default_model, cohorts):
    site, settings = cohorts["north"], attune.AdaptSettings()
    # One more participant, who has five scans from another scanner and an extreme age.
    extra = edit_scans(cohorts["east"].subset(range(5)), age=lambda *_: 110.0)
    larger = replace(site, scans=(*site.scans, *(replace(item, split_group="extra") for item in extra.scans)))
    update, larger_update = (
        adapt_at_site(default_model, cohort, settings, CPU).update for cohort in (site, larger)
    )
    assert sum(tensor.size for tensor in update.values()) == 11
    change = np.linalg.norm(larger_update[STATISTICS_KEY] - update[STATISTICS_KEY])
    assert 0.9 * get_max_norm(2) < change <= get_max_norm(2) + 1e-3


def test_private_round_keeps_accuracy(default_model, adapted_model, cohorts):
    model = adapt(default_model, cohorts["north"], cohorts["source"], noise_multiplier=1.47)
    assert model.manifest.calibration != adapted_model.manifest.calibration
    exact, private = (
        attune.evaluate(m, cohorts["north-test"])["balanced_accuracy"] for m in (adapted_model, model)
    )
    assert private > exact - 0.15


def test_adapt_ignores_site_diagnoses(default_model, adapted_model, cohorts):
    labeled = edit_scans(cohorts["north"], label=lambda index, _: "AD" if index % 3 else "CN")
    assert attune.adapt(default_model, labeled, cohorts["source"]).id == adapted_model.id


def test_evaluate_of_adapted_model_excludes_whole_source(default_model, adapted_model, cohorts):
    assert attune.evaluate(default_model, cohorts["source"])["training_participants_excluded"] == 96
    with pytest.raises(DataError, match="Every participant with a label trained model"):
        attune.evaluate(adapted_model, cohorts["source"])


def test_head_size_has_same_effect_in_predict_and_explain(cohorts):
    source = cohorts["source"].subset(range(40))
    # The head size is one of the differences between the classes.
    small, large = (set_head_size(source, factor) for factor in (0.6, 0.8))
    scans = (a if a.scan.label == "AD" else b for a, b in zip(small.scans, large.scans, strict=True))
    model, probabilities = attune.train(replace(source, scans=tuple(scans))), []
    for factor in (0.6, 0.8):
        cohort = set_head_size(cohorts["source"].subset(range(40, 43)), factor)
        volume = load_input(cohort.scans[0], "morphometry")
        assert volume[volume > 0].mean() == pytest.approx(factor / 0.7, rel=1e-4)
        probabilities.append(attune.predict(model, cohort).probabilities)
        explained = [explanation.outputs for _, explanation in iterate_explanations(model, cohort, CPU)]
        np.testing.assert_allclose(explained, probabilities[-1], atol=1e-4)
    assert (probabilities[0][:, 1] > probabilities[1][:, 1] + 0.01).all()


def test_sharded_fit_gives_nearly_unsharded_predictions(default_model, cohorts, unseen_cohort, monkeypatch):
    monkeypatch.setattr(head_fit, "_MAX_SHARD_SCANS", 48)
    sharded = attune.train(cohorts["source"])
    assert sharded.id != default_model.id
    expected, actual = (compute_log_odds(model, unseen_cohort) for model in (default_model, sharded))
    assert np.corrcoef(expected, actual)[0, 1] > 0.95
    assert np.mean((actual > 0) == (expected > 0)) >= 0.9


def test_three_class_model_predicts_middle_class(tmp_path):
    cohort = simulate_cohort(tmp_path, 180, "alzheimer3")
    model, test = attune.train(cohort.subset(range(120))), cohort.subset(range(120, 180))
    predicted = np.array(model.manifest.classes)[attune.predict(model, test).probabilities.argmax(1)]
    recalls = {name: np.mean(predicted[get_labels(test) == name] == name) for name in ("CN", "MCI", "AD")}
    assert min(recalls.values()) > 0.4, recalls


def test_model_of_shuffled_labels_is_not_learned(cohorts):
    labels = np.random.default_rng(0).permutation(get_labels(cohorts["source"])).tolist()
    source = edit_scans(cohorts["source"], label=lambda index, _: labels[index])
    model = attune.train(source)
    assert not model.manifest.learned
    rows = attune.predict(model, source.subset(range(9))).rows
    assert PredictionStatus.OK not in {row.status for row in rows}
    assert any(row.reason.startswith("not_learned") for row in rows)
    # Cross-validation in step 3 must not find a signal either.
    adapted = attune.adapt(model, cohorts["north"], source, force=True)
    assert adapted.manifest.metrics["balanced_accuracy"] < 0.65
    assert not is_model_usable(adapted)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "morphometry"),
        ({"priors": False}, "morphometry"),
        ({"priors": True}, "compact"),
        ({"attention": True}, "compact"),
        ({"priors": True, "preset": "unet"}, "unet"),
    ],
)
def test_priors_and_attention_select_compact_by_default(options, expected):
    assert attune.TrainSettings(**options).preset == expected


def test_paper_method_trains_default_encoder(default_model, cohorts):
    settings = attune.AdaptSettings(method="paper", epochs=2)
    model = attune.adapt(default_model, cohorts["north"], cohorts["source"], settings)
    for name in ("encoder.blocks.0.weight", "diagnosis.weight"):
        assert not np.array_equal(model.tensors[name], default_model.tensors[name])
    assert {"auxiliary_error", "source_validation"} <= {
        check.name for check in model.manifest.acceptance.checks
    }
    assert attune.evaluate(model, cohorts["north-test"])["auc"] > 0.8


def test_finetune_trains_default_model_for_each_subgroup(default_model, cohorts, unseen_cohort):
    model, results = attune.finetune(default_model, cohorts["source"], "sex")
    assert [result.has_model for result in results] == [True, True]
    assert (
        np.abs(compute_log_odds(model, unseen_cohort) - compute_log_odds(default_model, unseen_cohort)).max()
        > 1e-4
    )
    assert attune.evaluate(model, unseen_cohort)["auc"] > 0.8
    assert np.mean([result.alone for result in results]) > 0.6


@pytest.mark.parametrize("source_has_covariates", [True, False])
def test_adapt_works_without_age_and_sex(default_model, cohorts, source_has_covariates):
    source = cohorts["source"] if source_has_covariates else remove_covariates(cohorts["source"])
    base = default_model if source_has_covariates else attune.train(source)
    assert bool(base.manifest.tasks) == source_has_covariates
    model = attune.adapt(base, remove_covariates(cohorts["north"]), source)
    assert not any(model.manifest.source_calibration.offset)
    assert is_model_usable(model)
    assert attune.evaluate(model, cohorts["north-test"])["balanced_accuracy"] > 0.75


@pytest.mark.slow
def test_default_preset_trains_adapts_and_explains_at_2_mm(tmp_path):
    cohort = simulate_cohort(tmp_path, 20, "alzheimer", attune.Recipe(voxel_size=2))
    source, site = cohort.subset(range(12)), cohort.subset(range(12, 20))
    model = attune.adapt(attune.train(source), site, source, force=True)
    is_patient, probabilities = get_labels(source) == "AD", attune.predict(model, source).probabilities
    assert probabilities[is_patient, 1].min() > probabilities[~is_patient, 1].max()
    _, explanation = next(iterate_explanations(model, source, CPU))
    assert explanation.shap.shape == (2, *cohort.recipe.shape)
    np.testing.assert_allclose(explanation.outputs, probabilities[0], atol=1e-4)


def test_predictions_on_shifted_scanner_are_withheld_until_adaptation(
    default_model, adapted_model, cohorts, tmp_path
):
    def read_predictions(model):
        attune.predict(model, cohorts["north-test"]).save(path := tmp_path / f"{model.id}.csv")
        return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))

    for row in read_predictions(default_model):
        assert (row["status"], row["prediction"]) == ("out_of_distribution", "")
        assert row["reason"].startswith("unlike_training_scans")
        assert float(row["p_CN"]) + float(row["p_AD"]) == pytest.approx(1, abs=1e-3)
    rows = read_predictions(adapted_model)
    assert np.mean([row["status"] == "out_of_distribution" for row in rows]) <= 0.05
    assert all(
        (row["prediction"] in ("CN", "AD")) == (row["status"] != "out_of_distribution") for row in rows
    )


def test_close_calls_are_low_confidence_and_keep_prediction(adapted_model, cohorts):
    predictions = attune.predict(adapted_model, cohorts["north-test"])
    rows = [row for row in predictions.rows if not row.unusual]
    assert {row.status for row in rows} == {PredictionStatus.OK, PredictionStatus.LOW_CONFIDENCE}
    for row in rows:
        assert row.prediction == predictions.classes[np.argmax(row.probabilities)]
        if max(row.probabilities) < 2 / 3:
            assert (row.status, row.reason.split(":")[0]) == (PredictionStatus.LOW_CONFIDENCE, "close_call")
        else:
            assert (row.status, row.reason) == (PredictionStatus.OK, None)


def test_version_1_profile_detects_shifted_scanner(trained_study, cohorts):
    profile = trained_study.model.manifest.profile
    assert len(profile.centre) == 17
    model = trained_study.model.with_manifest(
        profile=profile.replace(centre=profile.centre[:12], spread=profile.spread[:12], precision=None)
    )
    same_scanner, other_scanner = (attune.predict(model, cohorts[name]) for name in ("source", "east-test"))
    assert (same_scanner.drift.detected, other_scanner.drift.detected) == (False, True)
    assert same_scanner.unusual.mean() < 0.05 < 0.5 < other_scanner.unusual.mean()
    assert len(attune.adapt(model, cohorts["east"], cohorts["source"]).manifest.profile.centre) == 17


def test_stored_source_fit_is_used_only_for_same_source(default_model, cohorts, tmp_path, monkeypatch):
    source, runtime, fit_counts = cohorts["source"], replace(CPU, cache_directory=tmp_path), []
    monkeypatch.setattr(
        stages, "fit_linear_heads", lambda *a, **k: fit_counts.append(1) or head_fit.fit_linear_heads(*a, **k)
    )
    cache_source_fit(default_model, source, runtime)
    stored = adapt(default_model, cohorts["north"], source, runtime=runtime)
    assert len(fit_counts) == 1
    fresh = adapt(
        default_model, cohorts["north"], source, runtime=replace(CPU, cache_directory=tmp_path / "other")
    )
    assert (len(fit_counts), stored.id) == (2, fresh.id)
    for changed in (
        source.subset(range(1, len(source))),
        edit_scans(source, age=lambda index, _: 30 + index % 50),
    ):
        adapt(default_model, cohorts["north"], changed, runtime=runtime)
    assert len(fit_counts) == 4
