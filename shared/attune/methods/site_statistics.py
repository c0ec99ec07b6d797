"""What a site's auxiliary columns say about its diagnosis scores.

A site's scores are shifted by its population (older brains score higher for dementia) and by its scanner.
Step 2 measures both on the auxiliary tasks: the values of each column, and the errors of the base model's
auxiliary head. Step 3 learns from the source how the diagnosis logits follow those two, and removes the shift.

The statistics have one row for each task: the number of participants with a value, then the sums of the values
and of the errors. A participant's part is computed from their own scans alone and clipped, so Gaussian noise
makes the statistics differentially private.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from attune.methods.calibration import FloatArray
from attune.privacy.mechanism import clip_and_sum
from attune.privacy.update import get_max_norm, get_statistics_shape
from attune.schema.manifest import Task
from attune.training.dataset import RowIndices

# In standard deviations of the source. The logits of a categorical task are unbounded.
_MAX_ERROR = 3.0
# A count below this many standard deviations of the noise may be 0.
_MIN_COUNT_STDS = 3.0
# The prior standard deviation of a site's mean around the source's.
_SITE_STD = 0.5
# Shrinks each coefficient as this many source scans without an effect would.
_PRIOR_SCAN_COUNT = 10


def encode_regressors(
    tasks: Sequence[Task], covariates: FloatArray, outputs: FloatArray | None
) -> NDArray[np.float64]:
    """Return (scans, tasks, 2, levels): values and errors of about unit size, NaN where a value is unknown.

    Args:
        tasks: The model's auxiliary tasks.
        covariates: The result of `encode_covariates`.
        outputs: The auxiliary head's outputs. None gives errors of 0.
    """
    errors = (covariates if outputs is None else outputs[:, : covariates.shape[1]]) - covariates
    regressors, start = np.zeros((len(covariates), len(tasks), 2, get_statistics_shape(tasks)[1] // 2)), 0
    for index, task in enumerate(tasks):
        pair = np.stack([covariates, errors], 1)[..., start : start + task.width]
        if task.levels:
            pair = np.sqrt(2) * (pair - pair.mean(2, keepdims=True))
        regressors[:, index, :, : task.width] = pair.clip(-_MAX_ERROR, _MAX_ERROR)
        regressors[np.isnan(covariates[:, start]), index] = np.nan
        start += task.width
    return regressors


def compute_site_statistics(regressors: FloatArray, groups: RowIndices) -> NDArray[np.float32]:
    """Sum the result of `encode_regressors` over the participants `groups`."""
    scan_count, task_count = regressors.shape[:2]
    values = regressors.reshape(scan_count, task_count, -1)
    contributions = np.concatenate([np.isfinite(values[..., :1]), values], axis=2)
    sums = clip_and_sum(contributions.reshape(scan_count, -1), groups, get_max_norm(task_count))
    return sums.reshape(task_count, -1).astype(np.float32)


def predict_output_shift(
    statistics: FloatArray, noise_std: float, outputs: FloatArray, targets: FloatArray, regressors: FloatArray
) -> NDArray[np.float64]:
    """Return the shift of each output of the diagnosis head, relative to the source, at a site.

    Args:
        statistics: The site's statistics.
        noise_std: The standard deviation of their noise.
        outputs: The (scans, outputs) of the diagnosis head for held-out source scans.
        targets: Their one-hot classes, or a regression target. These are regressors too, so a column that
            differs between the source's classes is not mistaken for their difference.
        regressors: Their result of `encode_regressors`.
    """
    counts, sums = statistics[:, :1], statistics[:, 1:]
    values = regressors.reshape(len(outputs), *sums.shape)
    source_counts = np.isfinite(values).sum(0)
    source_means = np.nansum(values, axis=0) / source_counts.clip(min=1)
    is_used = (counts > _MIN_COUNT_STDS * noise_std) & (source_counts > 0)
    # The posterior mean of the site's deviation, which tends to 0 as the noise grows.
    deviations = (sums - counts * source_means) * counts / (counts**2 + (noise_std / _SITE_STD) ** 2 + 1e-9)
    centered = np.nan_to_num(values - source_means)[:, is_used]
    design = np.hstack([targets, centered])
    penalties = np.concatenate([np.zeros(targets.shape[1]), _PRIOR_SCAN_COUNT * centered.var(0)]) + 1e-9
    coefficients = np.linalg.solve(design.T @ design + np.diag(penalties), design.T @ outputs)
    return np.asarray(deviations[is_used] @ coefficients[targets.shape[1] :])
