import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from attune.methods.acceptance import evaluate_acceptance
from attune.methods.calibration import compute_probabilities, fit_score_model
from attune.methods.site_posterior import infer_site_posterior
from attune.metrics.classification import compute_balanced_accuracy
from attune.schema.results import Calibration
from tests.methods.simulated_scores import IDENTITY_CALIBRATION, make_logits, make_three_class_logits

# The lowest value that `measure_scanner_difference` returns.
SAME_SCANNER = 0.2


def infer_posterior(logits, separation=4.0, **options):
    source = fit_score_model(*make_logits(4000, 0.5, separation=separation))
    return infer_site_posterior(logits, source, participant_count=len(logits), **options)


def get_standardized_offset(posterior, separation=4.0):
    low, high = posterior.adjust_calibration(IDENTITY_CALIBRATION).offset
    return (high - low) / separation


def check_acceptance(logits, separation=4.0, prevalence=None, **options):
    posterior = infer_posterior(logits, separation, prevalence=prevalence, **options)
    calibration = posterior.adjust_calibration(IDENTITY_CALIBRATION)
    return evaluate_acceptance((), logits, posterior, calibration, has_prevalence=prevalence is not None)


def get_failed_checks(acceptance):
    return {check.name for check in acceptance.checks if check.passed is False}


@given(st.floats(0.15, 0.85), st.sampled_from([-3, -1, 1, 3]))
def test_posterior_recovers_offset_of_separable_classes(patient_fraction, shift):
    posterior = infer_posterior(make_logits(200, patient_fraction, shift=shift, seed=1)[0])
    assert 0.7 < get_standardized_offset(posterior) / shift < 1.2


@pytest.mark.parametrize("separation", [1.5, 4])
@settings(max_examples=12)
@given(st.floats(0.03, 0.97))
def test_posterior_attributes_case_mix_on_same_scanner_to_no_offset(separation, patient_fraction):
    logits = make_logits(400, patient_fraction, separation=separation, seed=1)[0]
    posterior = infer_posterior(logits, separation, scanner_difference=SAME_SCANNER)
    assert abs(get_standardized_offset(posterior, separation)) < 0.2


def test_prevalence_identifies_offset_of_overlapping_classes():
    logits = make_logits(400, 0.2, separation=1.5, shift=0.8, seed=1)[0]
    unconstrained, constrained = (
        get_standardized_offset(infer_posterior(logits, 1.5, prevalence=prevalence), 1.5)
        for prevalence in (None, (0.15, 0.25))
    )
    assert unconstrained + 0.15 < constrained < 0.9


@pytest.mark.parametrize("control_index", [0, 1])
@pytest.mark.parametrize("shift", [0, 0.8])
def test_prevalence_counts_classes_other_than_control_index(control_index, shift):
    source_logits, labels = make_logits(4000, 0.5, separation=1.5)
    site_logits = make_logits(400, 0.1, separation=1.5, shift=shift, seed=1)[0]
    order = np.array([control_index, 1 - control_index])
    posterior = infer_site_posterior(
        site_logits[:, order],
        fit_score_model(source_logits[:, order], order[labels]),
        participant_count=400,
        prevalence=(0.05, 0.15),
        control_index=control_index,
    )
    offset = get_standardized_offset(posterior, 1.5) * (1 - 2 * control_index)
    # The prior expects a gain below 1, which moves the threshold toward the site's mean.
    assert offset == pytest.approx(shift, abs=0.3)


@pytest.mark.parametrize("control_index", [0, 1, 2])
def test_prevalence_of_three_classes_counts_classes_other_than_control_index(control_index):
    source = fit_score_model(*make_three_class_logits([1000] * 3))
    # The scanner moves a site of controls onto the scores of the next class.
    controls, next_class = np.eye(3, dtype=int)[[control_index, (control_index + 1) % 3]]
    logits, _ = make_three_class_logits(80 * controls, shift=3 * (next_class - controls), seed=1)
    control_fractions = []
    for prevalence in (None, (0, 0.05)):
        posterior = infer_site_posterior(
            logits, source, participant_count=80, prevalence=prevalence, control_index=control_index
        )
        calibration = posterior.adjust_calibration(Calibration(temperature=1, offset=(0, 0, 0)))
        control_fractions.append(
            np.mean(compute_probabilities(logits, calibration).argmax(1) == control_index)
        )
    assert control_fractions[0] < 0.2 < 0.8 < control_fractions[1]


@pytest.mark.parametrize("class_counts", [(60, 60, 60), (110, 45, 25)])
def test_posterior_recovers_offset_of_three_classes(class_counts):
    source = fit_score_model(*make_three_class_logits([1000] * 3))
    logits, labels = make_three_class_logits(class_counts, shift=(-1.5, 2, -0.5), seed=1)
    posterior = infer_site_posterior(logits, source, participant_count=len(logits))
    calibration = posterior.adjust_calibration(Calibration(temperature=1, offset=(0, 0, 0)))
    np.testing.assert_allclose(np.divide(calibration.offset, 3), (-1.5, 2, -0.5), atol=0.4)
    accuracy = compute_balanced_accuracy(labels, compute_probabilities(logits, calibration).argmax(1))
    assert compute_balanced_accuracy(labels, logits.argmax(1)) < 0.8 < 0.9 < accuracy
    assert posterior.estimate_accuracy(calibration).value == pytest.approx(accuracy, abs=0.05)


def test_accuracy_interval_covers_true_accuracy_at_nominal_rate():
    """Each site's parameters are drawn from the prior, and its true accuracy has a closed form."""
    rng, separation, is_covered = np.random.default_rng(0), 2.5, []
    for _ in range(120):
        shift, gain, noise = 0.6 * rng.standard_t(4), rng.lognormal(-0.3, 0.25), rng.lognormal(0, 0.2)
        patient_fraction = rng.binomial(50, rng.uniform()) / 50
        logits, _ = make_logits(
            50, patient_fraction, separation=separation, shift=shift, gain=gain, noise=noise, seed=rng
        )
        posterior = infer_posterior(logits, separation)
        estimate = posterior.estimate_accuracy(posterior.adjust_calibration(IDENTITY_CALIBRATION))
        threshold_error = get_standardized_offset(posterior, separation) - shift
        accuracy = stats.norm.cdf(
            (gain * separation / 2 + np.array([1, -1]) * threshold_error) / noise
        ).mean()
        is_covered.append(estimate.low <= accuracy <= estimate.high)
    # The standard error of the coverage is 0.027.
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.07)


def test_acceptance_passes_shifted_site_with_both_classes():
    acceptance = check_acceptance(make_logits(60, 0.3, shift=1.5, seed=1)[0])
    assert acceptance.accepted
    assert acceptance.estimated_accuracy.value > 0.9


def test_acceptance_fails_if_source_scores_are_noise():
    acceptance = check_acceptance(make_logits(60, 0.5, separation=0.05, seed=1)[0], separation=0.05)
    assert not acceptance.accepted
    assert "estimated_accuracy" in get_failed_checks(acceptance)


@pytest.mark.parametrize("noise", [0.2, 1, 10])
def test_acceptance_fails_if_site_scores_are_noise(noise):
    assert not check_acceptance(make_logits(60, 0.5, gain=0, noise=noise, seed=1)[0]).accepted


@pytest.mark.parametrize(("patient_fraction", "prevalence"), [(0, (0, 0.05)), (1, (0.95, 1))])
@pytest.mark.parametrize("scanner_difference", [SAME_SCANNER, 1])
def test_acceptance_of_single_class_site_requires_prevalence(
    patient_fraction, prevalence, scanner_difference
):
    for seed in (1, 2, 3):
        logits = make_logits(60, patient_fraction, seed=seed)[0]
        ambiguous = check_acceptance(logits, scanner_difference=scanner_difference)
        assert (ambiguous.accepted, get_failed_checks(ambiguous)) == (False, {"class_balance"})
        assert "state the prevalence" in ambiguous.reasons
        assert check_acceptance(logits, prevalence=prevalence, scanner_difference=scanner_difference).accepted
