import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from attune.privacy.mechanism import add_gaussian_noise, clip_and_sum
from attune.privacy.update import NOISE_KEY, STATISTICS_KEY, get_max_norm, privatize_update


@given(
    arrays(np.float32, (12, 4), elements=st.floats(width=32)),
    arrays(np.intp, 12, elements=st.integers(0, 3)),
    st.floats(0.1, 10),
)
def test_removing_participant_with_several_scans_changes_sum_by_at_most_max_norm(rows, groups, max_norm):
    is_kept = groups != groups[0]
    change = clip_and_sum(rows, groups, max_norm) - clip_and_sum(rows[is_kept], groups[is_kept], max_norm)
    assert np.linalg.norm(change) <= max_norm * (1 + 1e-9)


def test_scans_of_participant_are_averaged_before_clipping():
    rows = [[0.2, 0], [0.4, 0], [30, 40], [30, 40], [30, 40]]
    np.testing.assert_allclose(clip_and_sum(rows, [7, 7, 2, 2, 2], 1), [0.3 + 0.6, 0.8])


def test_noise_is_gaussian_with_requested_scale():
    noise = add_gaussian_noise(np.full(20_000, 5.0), 3) - 5
    assert noise.std() == pytest.approx(3, rel=0.03)
    assert stats.kstest(noise, stats.norm(0, 3).cdf).statistic < 0.025


def test_noise_does_not_depend_on_any_seed():
    def draw_noise():
        random.seed(0)
        np.random.seed(0)
        return add_gaussian_noise(np.zeros(20), 1)

    assert not np.array_equal(draw_noise(), draw_noise())


def test_noisy_values_lie_on_grid_that_is_independent_of_input():
    steps = add_gaussian_noise(np.random.default_rng(0).random(50), 2) * 32
    np.testing.assert_array_equal(steps, steps.round())


@pytest.mark.parametrize("std", [0, -1, float("nan")])
def test_release_without_noise_is_refused(std):
    with pytest.raises(ValueError, match="std must be positive"):
        add_gaussian_noise([1.0], std)


def test_update_noise_is_multiplier_times_sensitivity():
    update = privatize_update({STATISTICS_KEY: np.zeros((4, 5000), np.float32)}, 1.5)
    assert update[NOISE_KEY].item() == pytest.approx(1.5 * get_max_norm(4))
    assert update[STATISTICS_KEY].std() == pytest.approx(1.5 * get_max_norm(4), rel=0.03)
