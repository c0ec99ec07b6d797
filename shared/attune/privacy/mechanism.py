"""The Gaussian mechanism on sums in which each participant has a bounded contribution."""

import random

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The low bits of a floating-point sample can reveal the value that it was added to (Mironov, 2012). Results
# are rounded to a public grid with this many steps in one standard deviation.
_STEPS_PER_STD = 64


def clip_and_sum(contributions: ArrayLike, groups: ArrayLike, max_norm: float) -> NDArray[np.float64]:
    """Return a sum that adding or removing one participant changes by at most `max_norm`, in the L2 norm.

    Args:
        contributions: (scans, values). A row must depend on no other participant. A value that is not
            finite counts as 0.
        groups: (scans,) The participant of each scan. A participant's rows are averaged, then clipped.
        max_norm: The limit of one participant's vector.
    """
    rows = np.nan_to_num(np.asarray(contributions, dtype=np.float64), posinf=0, neginf=0)
    _, indices, scan_counts = np.unique(groups, return_inverse=True, return_counts=True)
    means = np.zeros((len(scan_counts), rows.shape[1]))
    np.add.at(means, indices, rows / scan_counts[indices, None])
    return np.asarray(max_norm / np.linalg.norm(means, axis=1).clip(min=max_norm) @ means)


def add_gaussian_noise(values: ArrayLike, std: float) -> NDArray[np.float64]:
    """Return `values` plus independent noise from the operating system's randomness. No seed affects it."""
    if not std > 0:
        raise ValueError(f"std must be positive, got {std}.")
    generator, exact = random.SystemRandom(), np.asarray(values, dtype=np.float64)
    noise = np.reshape([generator.normalvariate(0, std) for _ in range(exact.size)], exact.shape)
    step = std / _STEPS_PER_STD
    return np.asarray(np.round((exact + noise) / step) * step)
