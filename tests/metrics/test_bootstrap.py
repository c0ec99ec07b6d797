from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.metrics import balanced_accuracy_score

from attune.metrics import bootstrap
from attune.metrics.bootstrap import ScoredScans, estimate_differences, estimate_metrics
from tests.support.scored_scans import SCENARIOS, compute_differences, measure_coverage, simulate_model_pair


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("is_paired", [False, True])
def test_intervals_cover_population_value(monkeypatch, scenario, is_paired):
    monkeypatch.setattr(bootstrap, "_DRAW_COUNT", 500)
    participant_count, options = SCENARIOS[scenario]
    functions = (
        (estimate_differences, compute_differences)
        if is_paired
        else (lambda first, _: estimate_metrics(first), lambda first, _: first.compute_metrics())
    )
    coverage = measure_coverage(*functions, participant_count, 200, **options)
    # The standard error of one metric's coverage is 0.015.
    assert min(coverage.values()) >= 0.9, coverage
    assert np.mean(list(coverage.values())) >= 0.92, coverage


@pytest.mark.parametrize(("correct_count", "count"), [(20, 20), (19, 20), (7, 10), (150, 200), (0, 5)])
def test_proportion_has_mid_p_interval(correct_count, count):
    outputs = np.eye(2)[(np.arange(count) < correct_count).astype(int)]
    estimate = estimate_metrics(ScoredScans(np.ones(count, int), outputs, np.arange(count), ("CN", "AD")))[
        "sensitivity"
    ]

    def find_limit(tail):
        def compute_excess(p):
            return (
                stats.binom.sf(correct_count, count, p) + stats.binom.pmf(correct_count, count, p) / 2 - tail
            )

        return optimize.brentq(compute_excess, 0, 1)

    expected = find_limit(0.025) if correct_count else 0, find_limit(0.975) if correct_count < count else 1
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=0.08 * (expected[1] - expected[0]))


def test_mean_error_has_student_t_interval():
    scored, _ = simulate_model_pair(np.random.default_rng(0), 15, class_count=0)
    estimate, expected = (
        estimate_metrics(scored)["mean_error"],
        stats.ttest_rel(scored.outputs, scored.targets).confidence_interval(),
    )
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=0.1 * (expected.high - expected.low))


def test_large_cohort_matches_scipy_bootstrap():
    first, second = simulate_model_pair(np.random.default_rng(0), 600, separation=1)

    def compute_difference(labels, first_predicted, second_predicted, axis):
        gains = (first_predicted == labels).astype(float) - (second_predicted == labels)
        return np.mean([gains.mean(axis, where=labels == label) for label in (0, 1)], 0)

    data = first.targets, first.outputs.argmax(1), second.outputs.argmax(1)
    expected = stats.bootstrap(
        data, compute_difference, paired=True, n_resamples=3000, method="percentile", random_state=0
    ).confidence_interval
    estimate = estimate_differences(first, second)["balanced_accuracy"]
    assert estimate.value == pytest.approx(
        balanced_accuracy_score(*data[:2]) - balanced_accuracy_score(*data[::2])
    )
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=0.08 * (expected.high - expected.low))


def test_copies_of_each_scan_do_not_narrow_intervals():
    scored, _ = simulate_model_pair(np.random.default_rng(0), 30, separation=1)
    copies = scored.subset(np.repeat(np.arange(30), 4))
    original, copied, independent = (
        estimate_metrics(item)["balanced_accuracy"]
        for item in (scored, copies, replace(copies, groups=np.arange(120)))
    )
    assert (copied.low, copied.high) == pytest.approx((original.low, original.high))
    assert independent.high - independent.low < 0.7 * (original.high - original.low)
