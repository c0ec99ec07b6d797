"""Simulated model outputs with a known population value, for the coverage of intervals."""

import numpy as np
from scipy import special

from attune.metrics.bootstrap import ScoredScans

# The correlation between the errors of one participant's scans.
_REPEAT_CORRELATION = 0.8
# The number of participants, and the options of `simulate_model_pair`.
SCENARIOS = {
    "small": (20, {"separation": 1.5}),
    "near-perfect": (40, {"separation": 3.3}),
    "repeated-scans": (60, {"separation": 1, "max_scans": 5}),
    "five-classes": (40, {"separation": 3, "class_count": 5}),
    "regression-small": (15, {"class_count": 0}),
    "regression-repeated-scans": (40, {"class_count": 0, "separation": 10, "max_scans": 5}),
}


def simulate_model_pair(rng, participant_count, *, class_count=2, separation=0.0, max_scans=1):
    """Return two correlated models' outputs. Without classes, `separation` is the bias of an age estimate."""
    groups = np.repeat(np.arange(participant_count), rng.integers(1, max_scans + 1, participant_count))

    def draw_errors(*shape):
        shared, own = rng.normal(size=(participant_count, *shape)), rng.normal(size=(len(groups), *shape))
        return _REPEAT_CORRELATION**0.5 * shared[groups] + (1 - _REPEAT_CORRELATION) ** 0.5 * own

    if not class_count:
        ages, errors = rng.uniform(20, 80, participant_count)[groups], draw_errors()
        pair = errors, errors + 0.5 * draw_errors() + 0.3
        return [ScoredScans(ages, ages + separation + 6 * item, groups) for item in pair]
    labels, classes = groups % class_count, ("CN", "AD", "MCI", "FTD", "PD")[:class_count]
    logits = separation * np.eye(class_count)[labels] + draw_errors(class_count)
    pair = logits, logits + 0.6 * draw_errors(class_count)
    return [ScoredScans(labels, special.softmax(item, 1), groups, classes, "CN") for item in pair]


def measure_coverage(estimate, get_truth, participant_count, repeat_count, **scenario):
    """Return for each metric the fraction of cohorts in which `estimate`'s interval has the population value."""
    rng = np.random.default_rng(0)
    truth = get_truth(*simulate_model_pair(rng, 100_000, **scenario))
    results = [
        estimate(*simulate_model_pair(rng, participant_count, **scenario)) for _ in range(repeat_count)
    ]
    return {
        name: float(np.mean([result[name].low <= truth[name] <= result[name].high for result in results]))
        for name in results[0]
    }


def compute_differences(first, second):
    reference = second.compute_metrics()
    return {name: value - reference[name] for name, value in first.compute_metrics().items()}
