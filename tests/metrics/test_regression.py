import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from attune.metrics.regression import compute_regression_metrics, compute_weighted_regression_metrics


@given(seed=st.integers(0, 2**32 - 1), mean=st.sampled_from([0, 50, 1e6]))
def test_weighted_metrics_match_scikit_learn_on_repeated_scans(seed, mean):
    rng = np.random.default_rng(seed)
    values, counts = rng.normal(mean, 10, 12), rng.integers(1, 4, 12)
    estimates = values + rng.normal(3, 8, 12)
    actual = compute_weighted_regression_metrics(values, estimates, counts[:, None].astype(float))
    repeated = np.repeat(values, counts), np.repeat(estimates, counts)
    expected = {
        "mean_absolute_error": metrics.mean_absolute_error(*repeated),
        "root_mean_squared_error": metrics.root_mean_squared_error(*repeated),
        "mean_error": repeated[1].mean() - repeated[0].mean(),
        "r2": metrics.r2_score(*repeated),
        "correlation": stats.pearsonr(*repeated).statistic,
    }
    assert {name: draws[0] for name, draws in actual.items()} == pytest.approx(expected, abs=1e-7)
    assert compute_regression_metrics(*repeated) == pytest.approx(expected, abs=1e-7)


def test_constant_input_omits_undefined_metrics():
    assert compute_regression_metrics(np.ones(3), np.arange(3.0)).keys().isdisjoint({"r2", "correlation"})
    assert "correlation" not in compute_regression_metrics(np.arange(3.0), np.ones(3))
