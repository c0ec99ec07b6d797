"""Gaussian logits with a known separation, offset and class mix."""

import numpy as np

from attune.schema.results import Calibration

IDENTITY_CALIBRATION = Calibration(temperature=1, offset=(0, 0))


def make_logits(scan_count, patient_fraction, *, separation=4.0, shift=0.0, gain=1.0, noise=1.0, seed=0):
    """Return logits and labels. With the defaults, the logits' difference is the true log odds.

    `shift`, `gain` and `noise` change the scores' offset, class difference and spread, in standard deviations.
    """
    labels = (np.arange(scan_count) < patient_fraction * scan_count).astype(int)
    errors = noise * np.random.default_rng(seed).normal(size=scan_count)
    value = separation * (gain * separation * (labels - 0.5) + errors + shift)
    return np.outer(value, [-0.5, 0.5]), labels


def make_three_class_logits(class_counts, *, shift=(0, 0, 0), seed=0):
    """Return true log likelihoods plus `shift`, and labels. Each two classes are 4.2 standard deviations apart."""
    labels = np.repeat(np.arange(3), class_counts)
    errors = np.random.default_rng(seed).normal(size=(len(labels), 3))
    return 3 * (3 * np.eye(3)[labels] + errors + shift), labels
