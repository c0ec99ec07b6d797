"""Storage of a round's scanner fits, and of those that it keeps from the previous model, in one bundle."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from attune.bundle.serialization import Bundle, Weights, add_key_prefix
from attune.cohort.scanners import normalize_scanner_name
from attune.methods.drift import compute_profile_distances
from attune.schema.manifest import MAX_SCANNERS, Manifest
from attune.schema.results import ScannerFit
from attune.workflows.scanner_routing import select_scanner

FittedScanner = tuple[ScannerFit, Weights]
DETECTED_NAME = "unnamed"
# Two profiles are of one scanner if their centers are this close, in units of the outlier limit.
_MAX_CENTER_DISTANCE = 0.5


def _is_compatible(previous: Manifest, new: Manifest) -> bool:
    """Return whether a scanner's tensors and calibration from one model are valid in the other."""
    fields = ("architecture", "recipe", "classes", "target", "tasks", "preparation")
    return all(getattr(previous, name) == getattr(new, name) for name in fields)


def _is_same_scanner(new: ScannerFit, old: ScannerFit) -> bool:
    if old.detected:
        return bool(
            compute_profile_distances(np.array(new.profile.centre)[None], old.profile)[0]
            < _MAX_CENTER_DISTANCE
        )
    return not new.detected and normalize_scanner_name(new.name) == normalize_scanner_name(old.name)


def _add_previous_scanners(scanners: Sequence[FittedScanner], previous: Bundle) -> list[FittedScanner]:
    """Add the accepted scanners of `previous` that have no new accepted fit, each in place of a rejected one."""
    accepted = [fit for fit, _ in scanners if fit.acceptance.accepted]
    kept = [
        old
        for old in previous.manifest.scanners
        if old.acceptance.accepted and not any(_is_same_scanner(new, old) for new in accepted)
    ][: MAX_SCANNERS - len(scanners)]
    remaining = [pair for pair in scanners if not any(_is_same_scanner(pair[0], old) for old in kept)]
    return remaining + [(old, select_scanner(previous, old.name).tensors) for old in kept]


def _number_detected_scanners(fits: Sequence[ScannerFit]) -> tuple[ScannerFit, ...]:
    """Give each detected scanner a name that no other scanner has."""
    used_names = {fit.name for fit in fits if not fit.detected}
    suffixes = [""] if len(fits) == 1 else (f"-{number}" for number in count(1))
    names = (name for suffix in suffixes if (name := DETECTED_NAME + suffix) not in used_names)
    return tuple(fit.replace(name=next(names)) if fit.detected else fit for fit in fits)


def merge_scanners(manifest: Manifest, scanners: Sequence[FittedScanner], previous: Bundle | None) -> Bundle:
    """Return a site's model. Its own tensors, calibration and acceptance are those of the first accepted scanner.

    A round without an accepted scanner keeps nothing from `previous`, so that its model is rejected.
    """
    if (
        previous
        and _is_compatible(previous.manifest, manifest)
        and any(fit.acceptance.accepted for fit, _ in scanners)
    ):
        scanners = _add_previous_scanners(scanners, previous)
    fits, weights = zip(*sorted(scanners, key=lambda pair: not pair[0].acceptance.accepted), strict=True)
    tensors = dict(weights[0])
    for index, own_weights in enumerate(weights):
        differences = {
            name: tensor
            for name, tensor in own_weights.items()
            if not np.array_equal(tensor, weights[0].get(name, ()))
        }
        tensors |= add_key_prefix(f"scanners.{index}", differences)
    manifest = manifest.replace(
        calibration=fits[0].calibration,
        profile=fits[0].profile,
        acceptance=fits[0].acceptance,
        scanners=_number_detected_scanners(fits),
    )
    return Bundle(manifest, tensors)
