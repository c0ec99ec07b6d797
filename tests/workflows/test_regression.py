"""Continuous targets. The simulated age is the target."""

import csv

import numpy as np
import pytest

import attune
from attune.errors import ArgumentError, DataError
from attune.methods.regression import check_estimate_range, compute_estimates, fit_interval
from attune.schema.manifest import Task
from attune.schema.results import ScoreModel
from attune.workflows.preflight import is_model_usable
from tests.workflows.cohort_edits import edit_scans

SETTINGS = attune.TrainSettings(objective="regression")


def label_with_age(cohort):
    return edit_scans(cohort, label=lambda _, scan: str(scan.age))


def get_ages(cohort):
    return np.array([item.scan.age for item in cohort.scans])


@pytest.fixture(scope="module")
def source(trained_study):
    return label_with_age(trained_study.cohorts["source"])


@pytest.fixture(scope="module")
def age_model(source):
    return attune.train(source, SETTINGS)


def test_target_is_not_an_auxiliary_task(age_model):
    manifest = age_model.manifest
    assert (manifest.target.name, manifest.classes, manifest.learned) == ("age", (), True)
    assert [task.name for task in manifest.tasks] == ["sex"]


def test_adapted_model_writes_estimates_with_intervals_and_ignores_site_ages(
    age_model, source, trained_study, tmp_path
):
    site, test = trained_study.cohorts["north"], trained_study.cohorts["north-test"]
    model = attune.adapt(age_model, site, source, prevalence=(0.1, 0.3))
    assert is_model_usable(model)
    assert attune.adapt(age_model, edit_scans(site, age=lambda *_: 20.0), source).id == model.id
    predictions = attune.predict(model, test)
    estimates, low, high = predictions.estimates.T
    assert np.corrcoef(estimates, get_ages(test))[0, 1] > 0.7
    assert np.mean((low < get_ages(test)) & (get_ages(test) < high)) > 0.7
    predictions.save(path := tmp_path / "ages.csv")
    predictions.save(path)  # An earlier regression table may be replaced.
    rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
    for row, values, age in zip(rows, predictions.estimates, get_ages(test), strict=True):
        cells = [row[name] for name in ("estimate", "estimate_low", "estimate_high", "brain_age_gap")]
        if row["status"] == "out_of_distribution":
            assert cells == [""] * 4
        else:
            np.testing.assert_allclose(np.array(cells, float), [*values, values[0] - age], atol=0.06)


@pytest.mark.parametrize("method", ["attune", "paper"])
def test_neural_preset_learns_and_adapts_regression(source, trained_study, method):
    base = attune.train(source, SETTINGS.replace(preset="compact", epochs=8))
    model = attune.adapt(
        base,
        trained_study.cohorts["north"],
        source,
        attune.AdaptSettings(method=method, epochs=1),
        force=True,
    )
    test = trained_study.cohorts["north-test"]
    assert np.corrcoef(attune.predict(model, test).estimates[:, 0], get_ages(test))[0, 1] > 0.5


def test_shuffled_target_is_not_learned(source):
    ages = np.random.default_rng(0).permutation(get_ages(source))
    assert not attune.train(
        edit_scans(source, label=lambda index, _: str(ages[index])), SETTINGS
    ).manifest.learned


def test_classifier_reports_predicted_age_and_gap(default_model, unseen_cohort):
    rows = [
        (row, age)
        for row, age in zip(
            attune.predict(default_model, unseen_cohort).rows, get_ages(unseen_cohort), strict=True
        )
        if not row.unusual
    ]
    assert np.corrcoef([[row.predicted_age, age] for row, age in rows], rowvar=False)[0, 1] > 0.7
    assert all(row.brain_age_gap == pytest.approx(row.predicted_age - age) for row, age in rows)


def test_many_numbers_without_objective_raise_question(source):
    with pytest.raises(DataError, match=r"different numbers.*--objective regression"):
        attune.train(source)


def test_invalid_regression_inputs_are_refused(source, trained_study):
    with pytest.raises(DataError, match=r"numeric labels, got '(AD|CN)'"):
        attune.train(trained_study.cohorts["source"], SETTINGS)
    with pytest.raises(DataError, match="labels that vary"):
        attune.train(edit_scans(source, label=lambda *_: "3"), SETTINGS)
    with pytest.raises(DataError, match="'age' is the label"):
        attune.train(source, SETTINGS.replace(tasks=("age",)))
    with pytest.raises(ArgumentError, match="require --objective classification"):
        attune.train(source, SETTINGS.replace(priors=True))


def test_conformal_interval_covers_at_its_stated_rate_with_skewed_errors():
    rng, coverages = np.random.default_rng(0), []
    for _ in range(300):
        errors = rng.exponential(size=(140, 1))
        calibration = fit_interval(errors[:40], np.zeros(40))
        _, low, high = compute_estimates(errors[40:], calibration, Task(name="score", mean=20, scale=4)).T
        coverages.append(np.mean((low <= 20) & (high >= 20)))
    assert 0.89 < np.mean(coverages) < 0.94


@pytest.mark.parametrize(
    ("shift", "gain", "passed"), [(0, 1, True), (1.5, 1, True), (4, 1, False), (0, 5, False)]
)
def test_estimates_outside_source_range_fail_acceptance(shift, gain, passed):
    outputs = shift + gain * np.random.default_rng(0).normal(size=(100, 1))
    assert check_estimate_range(outputs, ScoreModel(means=[[0]], covariance=[[1]])).passed is passed
