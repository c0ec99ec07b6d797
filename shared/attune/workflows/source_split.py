"""The split of a source cohort into training and validation participants."""

import math

import numpy as np

from attune.cohort import splits
from attune.errors import DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.schema.manifest import Split
from attune.schema.settings import TrainSettings
from attune.training.dataset import Samples


def split_source(cohort: PreparedCohort, samples: Samples, split: Split) -> tuple[Samples, Samples]:
    """Return the training and validation samples that `split` defines."""
    mask = splits.get_validation_mask(
        cohort.split_groups, samples.labels.tolist(), split.cutoffs, seed=split.seed
    )
    if mask.all() or not mask.any():
        raise DataError(
            f"The split must have training and validation scans, got {(~mask).sum()} and {mask.sum()}. "
            "The cohort is too small, or did not train this model."
        )
    return samples[~mask], samples[mask]


def make_split(cohort: PreparedCohort, samples: Samples, settings: TrainSettings) -> Split:
    """Return the split with the fewest decimals in its cutoffs. An exact cutoff is the hash of an id."""
    groups, labels, seed = cohort.split_groups, samples.labels.tolist(), settings.seed
    exact_cutoffs = splits.compute_cutoffs(groups, labels, fraction=settings.validation_share, seed=seed)
    expected_mask = splits.get_validation_mask(groups, labels, exact_cutoffs, seed=seed)
    for decimals in range(1, 16):
        cutoffs = tuple(math.floor(cutoff * 10**decimals) / 10**decimals for cutoff in exact_cutoffs)
        if np.array_equal(splits.get_validation_mask(groups, labels, cutoffs, seed=seed), expected_mask):
            break
    return Split(seed=seed, share=settings.validation_share, cutoffs=cutoffs)
