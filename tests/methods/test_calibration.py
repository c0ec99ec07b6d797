import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.methods.calibration import compute_probabilities, fit_temperature
from tests.methods.simulated_scores import make_logits


@given(st.floats(0.2, 5))
def test_temperature_recovers_logit_scale(factor):
    logits, labels = make_logits(4000, 0.3, separation=2)
    assert fit_temperature(factor * logits, labels).temperature == pytest.approx(factor, rel=0.1)


def test_temperature_does_not_saturate_on_small_separable_sample():
    logits, labels = make_logits(10, 0.5, separation=20)
    assert compute_probabilities(logits, fit_temperature(logits, labels)).max() < 0.95
