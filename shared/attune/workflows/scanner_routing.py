"""Assignment of scans to the scanners of a site's model."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from attune.bundle.serialization import Bundle, Weights
from attune.cohort.scanners import normalize_scanner_name
from attune.errors import ArgumentError
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.drift import compute_profile_distances
from attune.methods.scoring import describe_inputs
from attune.methods.target_encoding import make_samples
from attune.training.dataset import RowIndices
from attune.training.inference import run_inference
from attune.training.runtime import Runtime


def _remove_scanner_weights(tensors: Weights) -> Weights:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("scanners.")}


def select_scanner(model: Bundle, name: str | None) -> Bundle:
    """Return the model for one of `model`'s scanners. It has no `scanners`, so it applies to any scan.

    Args:
        model: A model of any kind.
        name: The name of a `ScannerFit`. None selects the first, or `model` itself if it has none.

    Raises:
        ArgumentError: `model` has no scanner `name`.
    """
    if name is None and not model.manifest.scanners:
        return model
    for index, fit in enumerate(model.manifest.scanners):
        if name in (None, fit.name):
            manifest = model.manifest.replace(
                calibration=fit.calibration, profile=fit.profile, acceptance=fit.acceptance, scanners=()
            )
            return Bundle(
                manifest, _remove_scanner_weights(model.tensors) | model.get_weights(f"scanners.{index}")
            )
    raise ArgumentError(f"Model {model.id} has no scanner {name!r}.")


def match_scanners(
    model: Bundle, cohort: PreparedCohort, runtime: Runtime
) -> tuple[RowIndices, NDArray[np.bool_]]:
    """Return for each scan the index of a scanner of `model`, and whether it may be the scan's own scanner.

    The index is 0 if `model` has no scanners. A scan is matched by its scanner's name. Where the scan or
    the fit has none, the nearest profile decides. A scan from an unknown scanner gets the nearest too,
    and False.
    """
    fits, preset_name = model.manifest.scanners, model.manifest.architecture.preset
    if not fits:
        return np.zeros(len(cohort), dtype=np.intp), np.ones(len(cohort), dtype=bool)
    keys = np.array([None if fit.detected else normalize_scanner_name(fit.name) for fit in fits])
    candidates = np.ones((len(cohort), len(fits)), dtype=bool)
    for index, prepared in enumerate(cohort.scans):
        if prepared.scan.scanner:
            has_name = keys == normalize_scanner_name(prepared.scan.scanner)
            candidates[index] = has_name if has_name.any() else [fit.detected for fit in fits]
    is_known = np.asarray(candidates.any(1))
    candidates[~is_known] = True
    indices, is_ambiguous = candidates.argmax(1), candidates.sum(1) > 1
    if is_ambiguous.any():
        samples = make_samples(cohort, preset_name=preset_name)[is_ambiguous]
        descriptors = run_inference(partial(describe_inputs, preset_name), samples, runtime, parallel=True)
        distances = np.transpose([compute_profile_distances(descriptors, fit.profile) for fit in fits])
        indices[is_ambiguous] = np.where(candidates[is_ambiguous], distances, np.inf).argmin(1)
    return indices, is_known
