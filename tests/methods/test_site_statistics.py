import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.methods.site_statistics import compute_site_statistics, encode_regressors, predict_output_shift
from attune.privacy.update import get_max_norm, get_statistics_shape
from attune.schema.manifest import Task

TASKS = (Task(name="age"), Task(name="sex", levels=("f", "m")))
# The change in the logits for one unit of age, and for one unit of error in the predicted age.
AGE_EFFECT, ERROR_EFFECT = np.array([-0.6, 0.6]), np.array([-1.0, 1.0])


def make_cohort(*, age_shift=0.0, error_shift=0.0, patient_age_gap=0.0, patient_fraction=0.5, seed=0):
    """Return the logits, one-hot classes and regressors of 2000 scans."""
    rng, labels = np.random.default_rng(seed), (np.arange(2000) < 2000 * patient_fraction).astype(np.intp)
    age = rng.normal(age_shift, 0.8, 2000) + patient_age_gap * (labels - 0.5)
    covariates = np.c_[age, np.eye(2)[rng.integers(0, 2, 2000)]]
    age_error, sex_error = rng.normal(error_shift, 0.5, 2000), rng.normal(0, 0.2, 2000)
    logits = 3 * np.eye(2)[labels] + np.outer(age, AGE_EFFECT) + np.outer(age_error, ERROR_EFFECT)
    regressors = encode_regressors(TASKS, covariates, covariates + np.c_[age_error, sex_error, -sex_error])
    return logits + rng.normal(0, 0.3, logits.shape), np.eye(2)[labels], regressors


def summarize_site(regressors):
    return compute_site_statistics(regressors, np.arange(len(regressors)))


def test_statistics_count_known_values_for_each_task():
    covariates = np.array([[1, np.nan, np.nan], [np.nan, np.nan, np.nan], [2, np.nan, np.nan]])
    statistics = summarize_site(
        encode_regressors(TASKS, covariates, np.array([[2, 1, 0], [50, 1, 0], [2, 1, 0]]))
    )
    assert statistics.shape == get_statistics_shape(TASKS)
    np.testing.assert_array_equal(statistics, [[2, 3, 0, 1, 0], [0] * 5])


@given(st.floats(), st.floats(), st.integers(1, 9))
def test_participant_with_extreme_scans_changes_statistics_by_at_most_sensitivity(age, output, scan_count):
    others = make_cohort()[2][:5]
    with np.errstate(all="ignore"):
        extra = encode_regressors(
            TASKS, np.tile([age, 1, 0], (scan_count, 1)), np.full((scan_count, 3), output)
        )
    statistics = compute_site_statistics(np.r_[others, extra], np.r_[np.arange(5), [5] * scan_count])
    assert np.linalg.norm(statistics - summarize_site(others)) <= get_max_norm(len(TASKS)) + 1e-4


@pytest.mark.parametrize("patient_age_gap", [0, 1.5])
@pytest.mark.parametrize(("age_shift", "error_shift"), [(0, 0), (1.5, 0), (0, -0.7), (-1, 0.4)])
def test_output_shift_recovers_planted_effects(age_shift, error_shift, patient_age_gap):
    site = make_cohort(age_shift=age_shift, error_shift=error_shift, patient_fraction=0.1, seed=1)
    shift = predict_output_shift(summarize_site(site[2]), 0, *make_cohort(patient_age_gap=patient_age_gap))
    np.testing.assert_allclose(shift, age_shift * AGE_EFFECT + error_shift * ERROR_EFFECT, atol=0.08)


def test_output_shift_uses_age_if_site_lacks_sex():
    regressors = make_cohort(age_shift=1.5, seed=1)[2]
    regressors[:, 1] = np.nan
    shift = predict_output_shift(summarize_site(regressors), 0, *make_cohort())
    np.testing.assert_allclose(shift, 1.5 * AGE_EFFECT, atol=0.08)


def test_output_shift_shrinks_as_noise_grows():
    statistics, source = summarize_site(make_cohort(age_shift=1.5, seed=1)[2][:30]), make_cohort()
    exact, noisy, lost = (predict_output_shift(statistics, std, *source)[1] for std in (0, 8, 20))
    assert exact > 1.1 * noisy > 0.5
    assert lost == 0


@pytest.mark.parametrize(("value", "noise_std"), [(0, 0), (6, 5)])
def test_output_shift_is_zero_for_empty_update_or_noise_alone(value, noise_std):
    statistics = np.full(get_statistics_shape(TASKS), value)
    shift = predict_output_shift(
        statistics, noise_std, *make_cohort(patient_age_gap=1.5, patient_fraction=0.3)
    )
    np.testing.assert_array_equal(shift, 0)
