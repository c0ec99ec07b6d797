"""What a bundle states about its training cohort, made coarse so that it identifies no participant."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from attune.imaging.dataset.records import PreparedCohort
from attune.methods.calibration import FloatArray
from attune.methods.drift import compute_outlier_limit, fit_descriptor_profile
from attune.methods.target_encoding import encode_labels
from attune.schema.manifest import Population
from attune.schema.results import DescriptorProfile

_AGE_PERCENTILES = (5, 95)
_AGE_STEP_YEARS = 5
# An age range or a sex fraction is stated only if this many participants have a value.
_MIN_PARTICIPANTS = 10
# The noise on a profile's mean, in standard deviations: this many times one participant's influence, up to a
# limit that keeps the source's own scanner within the profile.
_PROFILE_NOISE_MULTIPLIER, _MAX_PROFILE_NOISE = 25.0, 0.3
# The outlier limit is rounded up to a multiple of this.
_OUTLIER_LIMIT_STEP = 0.5


def describe_population(cohort: PreparedCohort, classes: Sequence[str]) -> Population:
    """Summarize a labeled `cohort` by the first scan of each participant. `classes` is empty for regression."""
    participants = cohort.subset(np.unique(cohort.split_groups, return_index=True)[1])
    scans = [prepared.scan for prepared in participants.scans]
    ages = [scan.age for scan in scans if scan.age is not None]
    is_female = [scan.sex == "F" for scan in scans if scan.sex]
    age_range = None
    if len(ages) >= _MIN_PARTICIPANTS:
        low, high = np.percentile(ages, _AGE_PERCENTILES) / _AGE_STEP_YEARS
        age_range = math.floor(low) * _AGE_STEP_YEARS, math.ceil(high) * _AGE_STEP_YEARS
    labels = encode_labels(participants, classes) if classes else []
    return Population(
        participants=len(scans),
        age_range=age_range,
        female_fraction=round(sum(is_female) / len(is_female), 1)
        if len(is_female) >= _MIN_PARTICIPANTS
        else None,
        class_fractions=tuple(round(labels.count(index) / len(scans), 1) for index in range(len(classes))),
        scanner_count=len({prepared.scan.scanner for prepared in cohort.scans} - {None}) or None,
        simulated=cohort.simulated,
    )


def fit_source_profile(descriptors: FloatArray, cohort: PreparedCohort) -> DescriptorProfile:
    """Return a profile of the (scans, descriptors) of `cohort`, with noise and without correlations.

    An exact profile has 170 statistics, which identify the members of a cohort of 100. The noise is seeded by
    the content of all scans, so training is reproducible, and only a holder of the whole cohort can remove it.
    """
    digests = sorted(prepared.digest for prepared in cohort.scans)
    rng = np.random.default_rng(list(hashlib.sha256(f"profile:{digests}".encode()).digest()))
    exact = fit_descriptor_profile(descriptors, np.unique(cohort.split_groups, return_inverse=True)[1])
    noise_std = min(_MAX_PROFILE_NOISE, _PROFILE_NOISE_MULTIPLIER / cohort.participant_count)
    mean_noise, spread_noise = rng.normal(0, noise_std, (2, len(exact.centre)))
    centre = exact.centre + exact.spread * mean_noise
    # The noise must not look like drift, so the spreads err on the wide side, and `scans` is the size of a
    # sample whose mean would be as uncertain.
    spread = exact.spread * np.exp((spread_noise + noise_std) / math.sqrt(2))
    scan_count = math.ceil(1 / (1 / exact.scans + noise_std**2))
    profile = exact.replace(centre=centre.tolist(), spread=spread.tolist(), scans=scan_count, has_noise=True)
    if exact.precision is None:
        return profile
    log_distances = np.log(np.linalg.norm((descriptors - centre) / spread, axis=1))
    limit = compute_outlier_limit(log_distances)
    limit = math.ceil(limit / _OUTLIER_LIMIT_STEP) * _OUTLIER_LIMIT_STEP
    return profile.replace(precision=(np.eye(len(centre)) / limit**2).tolist())
