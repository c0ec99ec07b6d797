from dataclasses import replace

import numpy as np
import pytest
import torch

import attune
from attune.baselines import compare as comparison
from attune.baselines.registry import BASELINES, REGRESSION_BASELINES, Baseline, DataRequirement
from attune.baselines.rsc import compute_feature_mask
from attune.errors import ArgumentError, DataError
from attune.schema.settings import TrainSettings

BASELINES_BY_NAME = {baseline.name: baseline for baseline in BASELINES}
SITE_BASELINE_NAMES = [
    baseline.name for baseline in BASELINES if baseline.needs is not DataRequirement.NOTHING
]


@pytest.fixture(scope="module")
def fit_classifier(evaluator, cohorts):
    classifiers = {}

    def fit(name, site_name):
        baseline = BASELINES_BY_NAME[name]
        if (name, site_name) not in classifiers:
            classifiers[name, site_name] = evaluator.fit_baseline(
                baseline, cohorts[site_name], baseline.candidates[0]
            )
        return classifiers[name, site_name]

    return fit


def compute_accuracy(classifier, cohort):
    probabilities = classifier(cohort.remove_labels())
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-6)
    return np.mean(probabilities.argmax(1) == [prepared.scan.label == "AD" for prepared in cohort.scans])


@pytest.mark.parametrize("name", BASELINES_BY_NAME)
def test_baseline_classifies_unseen_participants_of_source_scanner(fit_classifier, cohorts, name):
    assert compute_accuracy(fit_classifier(name, "same"), cohorts["same-test"]) > 0.75


@pytest.mark.parametrize("name", SITE_BASELINE_NAMES)
def test_baseline_output_depends_on_adaptation_site(fit_classifier, cohorts, name):
    test = cohorts["shifted-test"].remove_labels()
    log_odds = [np.diff(np.log(fit_classifier(name, site)(test))) for site in ("same", "shifted")]
    assert np.abs(log_odds[0] - log_odds[1]).mean() > 1e-3


@pytest.mark.parametrize("name", ["Ridge", "ComBatRidge", "AdaBN", "TENT", "ComBat", "DANN", "TarOnly"])
def test_baseline_recovers_accuracy_lost_on_shifted_scanner(fit_classifier, cohorts, name):
    test = cohorts["shifted-test"]
    assert compute_accuracy(fit_classifier("SrcOnly", "shifted"), test) < 0.6
    assert compute_accuracy(fit_classifier(name, "shifted"), test) > 0.75


@pytest.mark.parametrize("needs", [DataRequirement.SCANS, DataRequirement.POOLED, DataRequirement.LABELS])
def test_cross_validate_hides_test_participants_and_undeclared_labels(evaluator, cohorts, needs):
    tested_digests = []

    def fit_spy(context, site, setting):
        assert any(prepared.scan.label for prepared in site.scans) == (needs is DataRequirement.LABELS)

        def classify(test):
            assert not set(test.split_groups) & set(site.split_groups)
            assert not any(prepared.scan.label for prepared in test.scans)
            tested_digests.extend(prepared.digest for prepared in test.scans)
            return np.full((len(test), 2), 0.5)

        return classify

    site = cohorts["shifted"]
    site = replace(
        site, scans=tuple(replace(p, split_group=str(index // 2)) for index, p in enumerate(site.scans))
    )
    evaluator.cross_validate(Baseline("spy", needs, fit_spy), site, 0, 3)
    assert sorted(tested_digests) == sorted(prepared.digest for prepared in site.scans)


def test_compare_selects_setting_on_tuning_site_only(cohorts, monkeypatch):
    scans = {
        p.digest: (name, p.scan.label == "AD") for name in ("same", "shifted") for p in cohorts[name].scans
    }

    def fit_correct_at_one_site(context, site, setting):
        correct_site = {1: "same", 2: "shifted"}[setting]
        return lambda test: np.eye(2)[
            [
                int(is_patient == (name == correct_site))
                for name, is_patient in (scans[p.digest] for p in test.scans)
            ]
        ]

    baseline = Baseline("spy", DataRequirement.SCANS, fit_correct_at_one_site, (1, 2))
    monkeypatch.setattr(comparison, "BASELINES", [baseline])
    (result,) = comparison.compare(cohorts["source"], cohorts["same"], tune_on=cohorts["shifted"])
    assert (result.setting, result.metrics["accuracy"]) == (2, 0)


def test_compare_reports_paired_difference_from_reference(cohorts):
    logistic, ridge = comparison.compare(
        cohorts["source"], cohorts["shifted"], methods=["Logistic", "Ridge"], reference="ridge", folds=2
    )
    assert (ridge.comparison, logistic.comparison.reference) == (None, "Ridge")
    assert logistic.comparison.reference_metrics == ridge.evidence.metrics
    for name, difference in logistic.comparison.differences.items():
        assert difference.value == pytest.approx(logistic.metrics[name] - ridge.metrics[name])


@pytest.mark.slow
def test_regression_baselines_estimate_age_on_source_scanner(study_directory):
    source, site = (
        attune.open_cohort(
            study_directory / name, attune.Recipe(voxel_size=8), attune.DataOptions(label_column="age")
        )
        for name in ("source", "same")
    )
    results = comparison.compare(source, site, TrainSettings(objective="regression", epochs=10), folds=2)
    assert [result.method for result in results] == [baseline.name for baseline in REGRESSION_BASELINES]
    correlations = {result.method: result.metrics["correlation"] for result in results}
    assert min(correlations.values()) > 0.5, correlations


def test_compare_rejects_site_that_overlaps_source(cohorts):
    with pytest.raises(DataError, match="shares 20 scans with the source"):
        comparison.compare(cohorts["source"], cohorts["source"].subset(range(20)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["Best"]}, "got 'Best'"),
        ({"folds": 25}, "got 25"),
        ({"methods": ["Ridge"], "reference": "SVM"}, "reference must be one of Ridge, got 'SVM'"),
        (
            {"methods": ["TENT"], "settings": TrainSettings(objective="regression")},
            "regression, method .* got 'TENT'",
        ),
    ],
)
def test_compare_rejects_invalid_argument(cohorts, options, message):
    with pytest.raises(ArgumentError, match=message):
        comparison.compare(cohorts["source"], cohorts["same"], **options)


def test_rsc_masks_top_third_of_features_in_most_affected_third_of_scans():
    head = torch.nn.Linear(6, 2, bias=False)
    head.weight.data = torch.tensor([[0.1, 0.6, 0.2, 0.5, 0.3, 0.0], [0.0] * 6])
    features = torch.ones(3, 6)
    features[[0, 2], 1] = 0
    mask = compute_feature_mask(head, features, torch.zeros(3, 1, dtype=torch.long))
    assert (~mask).nonzero().tolist() == [[1, 1], [1, 3]]
