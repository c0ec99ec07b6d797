"""How well a trained network's outputs tell its training participants from held-out ones."""

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from attune.methods.scoring import NetworkOutputs, score_samples
from attune.models.network import Network
from attune.training.dataset import LABEL_KEY, VALUE_KEY, Samples
from attune.training.runtime import Runtime

# More training participants than this would hardly narrow the estimate.
_MAX_MEMBERS = 200


def _compute_errors(outputs: NDArray[np.float32], targets: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the residuals of (scans,) values, or the log odds against the true level of (scans, levels)."""
    if outputs.ndim == 1:
        return np.asarray(outputs - targets, dtype=np.float64)
    is_true = np.arange(outputs.shape[1]) == targets[:, None]
    errors = special.logsumexp(np.where(is_true, -np.inf, outputs), axis=1) - (outputs * is_true).sum(1)
    return np.where(np.isnan(targets), np.nan, errors)


def _compute_task_errors(outputs: NetworkOutputs, samples: Samples) -> list[NDArray[np.float64]]:
    targets = samples.targets
    if VALUE_KEY in targets:
        errors = [_compute_errors(outputs.logits[:, 0], targets[VALUE_KEY])]
    else:
        errors = [_compute_errors(outputs.logits, targets[LABEL_KEY])]
    return errors + [
        _compute_errors(values, targets[name]) for name, values in outputs.auxiliary_predictions.items()
    ]


def _compute_auc(errors: NDArray[np.float64], member_count: int) -> float:
    """Rank the scans by their mean rank over the tasks of (tasks, scans) `errors`. Members come first."""
    ranks = stats.rankdata(errors, axis=1, nan_policy="omit") - 0.5
    scores = np.nanmean(ranks / np.isfinite(errors).sum(1, keepdims=True).clip(min=1), axis=0)
    members, others = scores[:member_count], scores[member_count:]
    return float(stats.mannwhitneyu(others, members).statistic / (len(members) * len(others)))


def measure_membership_auc(
    network: Network,
    training: Samples,
    validation: Samples,
    validation_outputs: NetworkOutputs,
    runtime: Runtime,
) -> float:
    """Return the AUC with which the errors of both heads separate `training` from `validation`.

    It is the better of two tests. Gradient descent makes the members' errors small, and a regularized fit
    makes them alike. It is a lower bound on what the weights reveal, and 0.5 is chance.
    """
    first_rows = np.unique(training.groups, return_index=True)[1]
    members = training[np.sort(np.random.default_rng(0).permutation(first_rows)[:_MAX_MEMBERS])]
    outputs = score_samples(network, members, runtime)
    errors = np.hstack(
        [_compute_task_errors(outputs, members), _compute_task_errors(validation_outputs, validation)]
    )
    is_numeric = [
        VALUE_KEY in members.targets,
        *(values.ndim == 1 for values in outputs.auxiliary_predictions.values()),
    ]
    losses = np.where(np.array(is_numeric)[:, None], np.abs(errors), errors)
    medians = np.array(
        [
            np.median(row[np.isfinite(row)]) if np.isfinite(row).any() else np.nan
            for row in errors[:, : len(members)]
        ]
    )
    deviations = np.abs(errors - medians[:, None])
    return round(max(_compute_auc(values, len(members)) for values in (losses, deviations)), 2)
