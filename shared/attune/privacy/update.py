"""The update that a site sends after step 2.

With the default method it is `STATISTICS_KEY`, a sum of clipped per-participant vectors that
`attune.methods.site_statistics` defines, and the standard deviation of its noise. With the published method it
is the trained encoder, for which there is no privacy bound.
"""

from collections.abc import Sequence

import numpy as np

from attune.bundle.serialization import Bundle, Weights
from attune.privacy.mechanism import add_gaussian_noise
from attune.schema.manifest import Task
from attune.schema.settings import AdaptSettings

STATISTICS_KEY, NOISE_KEY = "site_statistics", "noise_std"
# A participant's vector has a count, a standardized value and an error for each task: about 1.6 in norm.
_MAX_NORM_PER_TASK = 2.5


def get_max_norm(task_count: int) -> float:
    """Return the limit of one participant's contribution to the statistics, which is their sensitivity."""
    return float(_MAX_NORM_PER_TASK * max(1, task_count) ** 0.5)


def get_statistics_shape(tasks: Sequence[Task]) -> tuple[int, int]:
    return len(tasks), 1 + 2 * max((task.width for task in tasks), default=0)


def is_private(settings: AdaptSettings) -> bool:
    """Return whether `privatize_update` can bound what the update of a round with `settings` reveals."""
    return settings.method == "attune"


def make_empty_update(base: Bundle, settings: AdaptSettings) -> Weights:
    """Return the update of a site that reveals nothing. Every update has its names, shapes and dtypes."""
    if is_private(settings):
        shape = get_statistics_shape(base.manifest.tasks)
        return {STATISTICS_KEY: np.zeros(shape, np.float32), NOISE_KEY: np.zeros(1, np.float32)}
    # Step 3 bypasses the scanner correction.
    encoder = base.get_weights("encoder")
    return {name: tensor for name, tensor in encoder.items() if not name.startswith("scanner.")}


def privatize_update(update: Weights, noise_multiplier: float) -> Weights:
    """Return the exact `update` of a private round with new noise. Each call is a release of its own."""
    statistics = update[STATISTICS_KEY]
    std = noise_multiplier * get_max_norm(len(statistics))
    return {
        STATISTICS_KEY: add_gaussian_noise(statistics, std).astype(np.float32),
        NOISE_KEY: np.full(1, std, np.float32),
    }
