"""Three tests of who was in a cohort, for an auditor who holds every candidate's scan and table row."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

_REMOVED_COMPONENT_COUNT = 20
_FOLD_COUNT = 4
# Relative to the mean eigenvalue of the Gram matrix.
_RIDGE_PENALTY = 1e-3


@dataclass(frozen=True)
class Trials:
    """Releases of one mechanism, each from a random subset of the same candidates.

    Attributes:
        candidates: (candidates, values) The direction in which each candidate moves a release.
        releases: (trials, values) What the mechanism released, in the same coordinates.
        is_member: (trials, candidates) Who was in each trial's cohort.
    """

    candidates: np.ndarray
    releases: np.ndarray
    is_member: np.ndarray


def project_trials(gram: np.ndarray, products: np.ndarray, is_member: np.ndarray) -> Trials:
    """Return trials in the span of the candidates' vectors, from their inner products with each other and with
    the (trials, candidates) releases. No test depends on the rest of a release."""
    eigenvalues, vectors = np.linalg.eigh(gram.astype(np.float64))
    is_kept = eigenvalues > 1e-6 * eigenvalues.max()
    roots, vectors = np.sqrt(eigenvalues[is_kept]), vectors[:, is_kept]
    return Trials(vectors * roots, products @ vectors / roots, is_member)


def _center_trials(trials: Trials) -> tuple[np.ndarray, np.ndarray]:
    """Subtract the population's means, which the auditor is assumed to know."""
    return trials.candidates - trials.candidates.mean(0), trials.releases - trials.releases.mean(0)


def score_by_regression(trials: Trials) -> np.ndarray:
    """Regress each release on the candidates' vectors, such as their gradients, and return the coefficients."""
    candidates, releases = _center_trials(trials)
    gram = candidates @ candidates.T
    penalty = _RIDGE_PENALTY * gram.diagonal().mean() * np.eye(len(gram))
    return np.linalg.solve(gram + penalty, candidates @ releases.T).T


def score_by_correlation(trials: Trials) -> np.ndarray:
    """Correlate each candidate's departure from the mean with the release's, without the largest components."""
    candidates, releases = _center_trials(trials)
    # A release with few values would have nothing left, so it keeps all.
    if candidates.shape[1] > 3 * _REMOVED_COMPONENT_COUNT:
        components = np.linalg.svd(candidates, full_matrices=False)[2][:_REMOVED_COMPONENT_COUNT]
        candidates = candidates - candidates @ components.T @ components
    return releases @ (candidates / np.linalg.norm(candidates, axis=1, keepdims=True).clip(min=1e-12)).T


def _fit_linear_discriminants(shadows: np.ndarray, is_member: np.ndarray, releases: np.ndarray) -> np.ndarray:
    mean, std = shadows.mean(0), shadows.std(0).clip(min=1e-9)
    inputs = (shadows - mean) / std
    covariance = inputs.T @ inputs + inputs.shape[1] * np.eye(inputs.shape[1])
    return (releases - mean) / std @ np.linalg.solve(covariance, inputs.T @ is_member)


def _calibrate_scores(shadow_scores: np.ndarray, is_member: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each candidate's log likelihood ratio under two Gaussians (Carlini et al.), up to a factor."""
    member_mean, other_mean = (
        (shadow_scores * mask).sum(0) / mask.sum(0).clip(min=1) for mask in (is_member, ~is_member)
    )
    return (scores - (member_mean + other_mean) / 2) * np.abs(member_mean - other_mean)


def score_by_shadow_models(trials: Trials) -> np.ndarray:
    """Learn from the other folds' trials, whose members are known, a test for each candidate.

    One learner is a linear discriminant on the release, which needs many trials. The other calibrates the
    regression's coefficients. The better of the two is returned.
    """
    coefficients, folds = score_by_regression(trials), np.arange(len(trials.releases)) % _FOLD_COUNT
    scores = np.empty((2, *trials.is_member.shape))
    for fold in range(_FOLD_COUNT):
        is_target, is_member = folds == fold, trials.is_member[folds != fold]
        scores[0, is_target] = _fit_linear_discriminants(
            trials.releases[~is_target], is_member, trials.releases[is_target]
        )
        scores[1, is_target] = _calibrate_scores(coefficients[~is_target], is_member, coefficients[is_target])
    return max(scores, key=lambda values: compute_aucs(values, trials.is_member).mean())


def compute_aucs(scores: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Return the AUC of each trial."""
    member_counts, other_counts = is_member.sum(1), (~is_member).sum(1)
    rank_sums = (stats.rankdata(scores, axis=1) * is_member).sum(1)
    return (rank_sums - member_counts * (member_counts + 1) / 2) / (member_counts * other_counts)


TESTS = {
    "Regression": score_by_regression,
    "Correlation": score_by_correlation,
    "Shadow models": score_by_shadow_models,
}
