"""Splits that keep each participant, and each copy of a scan, on one side."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def _compute_rank(group: str, seed: int) -> float:
    """Hash `group` to a number in [0, 1) that is independent of the rest of the cohort."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{group}".encode()).digest()[:6]) / 2**48


def _get_strata(groups: Sequence[str], labels: Sequence[int]) -> dict[str, int]:
    """Map each group to the class of its first scan."""
    return dict(reversed(list(zip(groups, labels, strict=True))))


def compute_cutoffs(
    groups: Sequence[str], labels: Sequence[int], *, fraction: float, seed: int
) -> tuple[float, ...]:
    """Return, for each class, the rank below which `fraction` of its groups lie: at least one, never all.

    With the seed, the cutoffs identify the validation groups without a list of ids, even after the
    cohort has grown or shrunk.
    """
    strata = _get_strata(groups, labels)
    cutoffs = []
    for label in range(max(labels) + 1):
        ranks = sorted(_compute_rank(group, seed) for group, stratum in strata.items() if stratum == label)
        cutoffs.append(ranks[min(len(ranks) - 1, max(1, round(fraction * len(ranks))))] if ranks else 0.0)
    return tuple(cutoffs)


def get_validation_mask(
    groups: Sequence[str], labels: Sequence[int], cutoffs: Sequence[float], *, seed: int
) -> NDArray[np.bool_]:
    strata = _get_strata(groups, labels)
    return np.array([_compute_rank(group, seed) < cutoffs[strata[group]] for group in groups])


def get_unstratified_validation_mask(
    groups: Sequence[str], *, fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Return a validation mask that ignores classes, for cohorts without diagnoses."""
    labels = [0] * len(groups)
    return get_validation_mask(
        groups, labels, compute_cutoffs(groups, labels, fraction=fraction, seed=seed), seed=seed
    )


def assign_folds(
    groups: Sequence[str], labels: Sequence[int], fold_count: int, *, seed: int
) -> NDArray[np.intp]:
    """Return each scan's fold index, stratified by class."""
    strata = _get_strata(groups, labels)
    order = sorted(strata, key=lambda group: (strata[group], _compute_rank(group, seed)))
    fold_by_group = {group: index % fold_count for index, group in enumerate(order)}
    return np.array([fold_by_group[group] for group in groups])
