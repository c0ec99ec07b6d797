import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve

from attune.metrics import classification as metrics


def test_classification_metrics_match_worked_example():
    probabilities = np.array([[0.95, 0.05], [0.75, 0.25], [0.35, 0.65], [0.45, 0.55]])
    expected = {
        "accuracy": 3 / 4,
        "balanced_accuracy": (2 / 3 + 1) / 2,
        "macro_f1": (4 / 5 + 2 / 3) / 2,
        "mcc": 2 / 12**0.5,
        "auc": 2 / 3,
        "calibration_error": ((0.05 + 0.25 + 0.65) / 3 + 0.45) / 2,
    }
    assert metrics.compute_classification_metrics(np.array([0, 0, 0, 1]), probabilities) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("counts", [(20, 20), (60, 8), (15, 15, 15)])
def test_is_above_chance_rarely_accepts_random_predictions(counts):
    labels, rng = np.repeat(range(len(counts)), counts), np.random.default_rng(0)
    guesses = rng.integers(len(counts), size=(1000, len(labels)))
    assert (
        np.mean(
            [metrics.is_above_chance(metrics.compute_balanced_accuracy(labels, g), counts) for g in guesses]
        )
        < 0.05
    )
    assert metrics.is_above_chance(0.8, counts)


@given(seed=st.integers(0, 2**32 - 1), class_count=st.integers(2, 4))
def test_weighted_metrics_match_scikit_learn(seed, class_count):
    rng, names = np.random.default_rng(seed), "abcd"[:class_count]
    labels, weights = np.arange(17) % class_count, rng.exponential(size=17)
    # Multiples of 1/8 have ties, and add up to exactly 1.
    probabilities = rng.multinomial(8, np.ones(class_count) / class_count, len(labels)) / 8
    predicted, options = probabilities.argmax(1), {"sample_weight": weights}
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(labels, predicted, **options),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(labels, predicted, **options),
        "macro_f1": sklearn_metrics.f1_score(labels, predicted, average="macro", **options),
        "mcc": sklearn_metrics.matthews_corrcoef(labels, predicted, **options),
        "auc": sklearn_metrics.roc_auc_score(np.eye(class_count)[labels], probabilities, **options),
        "sensitivity": sklearn_metrics.recall_score(labels != 1, predicted != 1, **options),
        "specificity": sklearn_metrics.recall_score(labels == 1, predicted == 1, **options),
        "sensitivity_a": sklearn_metrics.recall_score(labels == 0, predicted == 0, **options),
        "specificity_a": sklearn_metrics.recall_score(labels != 0, predicted != 0, **options),
    }
    actual = metrics.compute_weighted_classification_metrics(
        labels, probabilities, weights[:, None], 1, names
    )
    assert {name: actual[name][0] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_constant_prediction_has_mcc_of_zero():
    assert metrics.compute_classification_metrics(np.arange(6) % 2, np.tile([0.7, 0.3], (6, 1)))["mcc"] == 0


def test_reliability_curve_matches_scikit_learn_for_equal_classes():
    labels, scores = np.arange(200) % 2, np.random.default_rng(0).random(200)
    frequency, mean_score = calibration_curve(labels, scores, n_bins=10)
    curve = metrics.compute_reliability_curve(labels, np.column_stack([1 - scores, scores]), 1)
    np.testing.assert_allclose(curve, [mean_score, frequency])
