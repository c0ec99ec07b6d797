import dp_accounting
import pytest

from attune.privacy import accountant
from attune.privacy.accountant import compute_epsilon, compute_noise_multiplier


@pytest.mark.parametrize("multipliers", [[1.47], [1.47] * 6, [1.47, 1.04, 5.0]])
def test_epsilon_matches_numerical_composition_by_library(multipliers):
    reference = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for multiplier in multipliers:
        reference.compose(dp_accounting.GaussianDpEvent(multiplier))
    assert compute_epsilon(multipliers, 1e-5) == pytest.approx(reference.get_epsilon(1e-5), abs=0.01)


@pytest.mark.parametrize(("epsilon", "delta"), [(8, 1e-5), (0.5, 1e-8), (50, 1e-3)])
@pytest.mark.parametrize("fraction", [accountant.ROUND_FRACTION, accountant.EVALUATION_FRACTION])
def test_fractions_that_sum_to_one_spend_exactly_the_budget(epsilon, delta, fraction):
    multipliers = [compute_noise_multiplier(epsilon, delta, fraction)] * round(1 / fraction)
    assert epsilon * (1 - 1e-6) < compute_epsilon(multipliers, delta) <= epsilon


def test_no_release_spends_nothing():
    assert compute_epsilon([], 1e-5) == 0
