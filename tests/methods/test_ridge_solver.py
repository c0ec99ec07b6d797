from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from attune.methods.ridge.solver import _INTERCEPT_VARIANCE, Penalties, solve_ridge

SEEDS, SAMPLE_COUNTS, FEATURE_COUNTS = st.integers(0, 1000), st.integers(12, 40), st.integers(2, 60)
TOLERANCE = 1e-4
RIDGE_PENALTY, NUISANCE_PENALTY = 0.4, 10


def make_problem(seed, sample_count, feature_count, nuisance_count):
    """Return the arguments of `solve_ridge`, with unequal weights and several samples in a group."""
    rng = np.random.default_rng(seed)
    features = rng.normal(0.3, 1, (sample_count, feature_count))
    targets = features @ rng.normal(size=(feature_count, 3)) / feature_count**0.5
    targets += rng.normal(0.5, 0.3, targets.shape)
    weights, groups = rng.uniform(0.3, 2, sample_count), rng.permutation(sample_count) // 3 * 7
    return (
        features,
        targets,
        weights / weights.mean(),
        groups,
        rng.normal(size=(nuisance_count, feature_count)),
    )


def run_solver(features, targets, weights, groups, nuisance):
    features, targets, weights, nuisance = (
        torch.tensor(array).float() for array in (features, targets, weights, nuisance)
    )
    return solve_ridge(
        features, targets, weights, groups, nuisance, Penalties(RIDGE_PENALTY, NUISANCE_PENALTY)
    )


def compute_penalty(features):
    return RIDGE_PENALTY * features.var(0).sum()


def solve_primal(features, targets, weights, nuisance, penalty):
    """Return the (features + 1, outputs) least squares solution, whose last row is the bias."""
    penalties = np.append(np.full(features.shape[1], penalty), RIDGE_PENALTY / _INTERCEPT_VARIANCE)
    root_weights = np.sqrt(weights)[:, None]
    design = np.vstack(
        [
            root_weights * np.c_[features, np.ones(len(features))],
            NUISANCE_PENALTY**0.5 * np.c_[nuisance, np.zeros(len(nuisance))],
            np.diag(penalties**0.5),
        ]
    )
    padded_targets = np.pad(root_weights * targets, ((0, len(design) - len(targets)), (0, 0)))
    return np.linalg.lstsq(design, padded_targets, rcond=None)[0]


@given(SEEDS, SAMPLE_COUNTS, FEATURE_COUNTS)
def test_solve_ridge_without_nuisance_matches_scikit_learn(seed, sample_count, feature_count):
    features, targets, weights, _, _ = problem = make_problem(seed, sample_count, feature_count, 0)
    # scikit-learn's intercept has no penalty.
    with mock.patch("attune.methods.ridge.solver._INTERCEPT_VARIANCE", 1e6):
        fit = run_solver(*problem)
    expected = Ridge(compute_penalty(features)).fit(features, targets, weights)
    np.testing.assert_allclose(fit.weight, expected.coef_, atol=TOLERANCE)
    np.testing.assert_allclose(fit.bias, expected.intercept_, atol=TOLERANCE)


@given(SEEDS, SAMPLE_COUNTS, FEATURE_COUNTS, st.integers(1, 20))
def test_solve_ridge_with_nuisance_matches_primal_solution(seed, sample_count, feature_count, nuisance_count):
    problem = make_problem(seed, sample_count, feature_count, nuisance_count)
    features, targets, weights, _, nuisance = problem
    fit, expected = (
        run_solver(*problem),
        solve_primal(features, targets, weights, nuisance, compute_penalty(features)),
    )
    np.testing.assert_allclose(fit.weight.T, expected[:-1], atol=TOLERANCE)
    np.testing.assert_allclose(fit.bias, expected[-1], atol=TOLERANCE)


@given(SEEDS, SAMPLE_COUNTS, FEATURE_COUNTS, st.integers(0, 20))
def test_held_out_outputs_match_refit_without_participant(seed, sample_count, feature_count, nuisance_count):
    problem = make_problem(seed, sample_count, feature_count, nuisance_count)
    features, targets, weights, groups, nuisance = problem
    expected = np.empty_like(targets)
    for group in np.unique(groups):
        mask = groups != group
        solution = solve_primal(
            features[mask], targets[mask], weights[mask], nuisance, compute_penalty(features)
        )
        expected[~mask] = features[~mask] @ solution[:-1] + solution[-1]
    np.testing.assert_allclose(run_solver(*problem).held_out_outputs, expected, atol=TOLERANCE)
