"""Detection of several scanners in a cohort that has no scanner names.

A cohort is split in two, recursively, while its scans form two clearly separate clusters. The features are the
image descriptors and the shape of the brain mask. Splitting by diagnosis would remove that signal in the
calibration, which is far worse than pooling two scanners. So a split that follows the model's outputs is not made.
"""

import logging

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.sparse.linalg import svds
from torch import Tensor

from attune.methods.calibration import FloatArray, compute_contrasts
from attune.ops.spatial import compute_foreground_mean, downsample_average
from attune.training.dataset import RowIndices

_MASK_SHAPE, _MASK_THRESHOLD = (16, 16, 16), 0.3
_MASK_COMPONENT_COUNT = 3
_MIN_CLUSTER_PARTICIPANTS = 5
# Two clusters must be `_MIN_SEPARATION + _SAMPLING_SEPARATION / participants` standard deviations apart. The
# best split of a single real scanner stays below that.
_MIN_SEPARATION, _SAMPLING_SEPARATION = 4.5, 110.0
_START_COUNT, _MAX_ITERATIONS = 5, 20
_MIN_STD = 1e-3
# The largest fraction of the outputs' variance that two scanners may explain. Two classes explain more.
_MAX_EXPLAINED_VARIANCE = 0.3

log = logging.getLogger(__name__)


def compute_coarse_masks(volumes: Tensor) -> Tensor:
    """Return (N, cells): the fraction of each coarse cell that is inside the brain."""
    masks = (volumes > _MASK_THRESHOLD * compute_foreground_mean(volumes)).float()
    return downsample_average(masks, tuple(map(min, volumes.shape[2:], _MASK_SHAPE))).flatten(1)


def _estimate_covariance(residuals: FloatArray) -> FloatArray:
    """Shrink the correlations, because there may be few more scans than features."""
    covariance = residuals.T @ residuals / len(residuals)
    shrinkage = min(1, residuals.shape[1] / (2 * len(residuals)))
    return np.asarray((1 - shrinkage) * covariance + shrinkage * np.diag(covariance.diagonal() + _MIN_STD**2))


def _find_threshold(values: FloatArray) -> float:
    """Return the threshold with the largest variance between its two sides, as in Otsu's method."""
    ordered, counts = np.sort(values), np.arange(1, len(values))
    sums = np.cumsum(ordered - ordered.mean())[:-1]
    return float(ordered[np.argmax(sums**2 / (counts * (len(values) - counts)))])


def _refine_split(
    features: FloatArray, groups: RowIndices, is_second: NDArray[np.bool_]
) -> tuple[float, float, NDArray[np.bool_]]:
    """Run classification EM for two Gaussians with one covariance. Return its loss, separation and result."""
    for _ in range(_MAX_ITERATIONS):
        if min(len(np.unique(groups[side])) for side in (is_second, ~is_second)) < _MIN_CLUSTER_PARTICIPANTS:
            break
        means = np.array([features[~is_second].mean(0), features[is_second].mean(0)])
        covariance, fraction = _estimate_covariance(features - means[is_second.astype(int)]), is_second.mean()
        direction = np.linalg.solve(covariance, means[1] - means[0])
        previous, is_second = is_second, (features - means.mean(0)) @ direction > np.log(1 / fraction - 1)
        if np.array_equal(previous, is_second):
            loss = np.linalg.slogdet(covariance)[1] / 2 + special.entr([fraction, 1 - fraction]).sum()
            return float(loss), float(direction @ (means[1] - means[0])) ** 0.5, is_second
    return np.inf, 0.0, is_second


def _follows_outputs(outputs: FloatArray, is_second: NDArray[np.bool_]) -> bool:
    """Return whether the split explains much of the variance of the outputs, in its own direction."""
    scores = compute_contrasts(outputs) if outputs.shape[1] > 1 else outputs
    projected = scores @ (scores[is_second].mean(0) - scores[~is_second].mean(0))
    return bool(projected.any() and np.corrcoef(projected, is_second)[0, 1] ** 2 > _MAX_EXPLAINED_VARIANCE)


def detect_scanners(
    descriptors: FloatArray, masks: FloatArray, outputs: FloatArray, groups: RowIndices
) -> RowIndices:
    """Return each scan's cluster index, from its descriptors, coarse mask, diagnosis outputs and participant."""
    clusters, participant_count = np.zeros(len(groups), dtype=np.intp), len(np.unique(groups))
    if participant_count < 2 * _MIN_CLUSTER_PARTICIPANTS:
        return clusters
    features, centered_masks = descriptors.astype(np.float64), masks - masks.mean(0)
    if centered_masks.any():
        vectors, values, _ = svds(centered_masks.astype(np.float64), _MASK_COMPONENT_COUNT, random_state=0)
        features = np.hstack([features, vectors * values / np.sqrt(masks.size)])
    z_scores = (features - features.mean(0)) / features.std(0).clip(min=_MIN_STD)
    starts = (*np.linalg.svd(z_scores, full_matrices=False)[0].T[:_START_COUNT], *z_scores.T)
    _, separation, is_second = min(
        (_refine_split(features, groups, start > _find_threshold(start)) for start in starts),
        key=lambda split: split[0],
    )
    if separation <= _MIN_SEPARATION + _SAMPLING_SEPARATION / participant_count:
        return clusters
    if _follows_outputs(outputs, is_second):
        log.warning(
            "The scans form two groups, of %d and %d, whose predictions differ too. They are taken as one scanner. "
            "If they are two, name them in a `scanner` column.",
            (~is_second).sum(),
            is_second.sum(),
        )
        return clusters
    first, second = (
        detect_scanners(descriptors[side], masks[side], outputs[side], groups[side])
        for side in (~is_second, is_second)
    )
    clusters[~is_second], clusters[is_second] = first, second + first.max() + 1
    return clusters
