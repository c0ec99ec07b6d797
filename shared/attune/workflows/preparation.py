"""Comparison of the pipeline that prepared a cohort with the one that prepared a model's scans."""

import numpy as np
from numpy.typing import NDArray

from attune.imaging.dataset.records import PreparedCohort
from attune.schema.manifest import Manifest, Preparation


def _get_external_mask(cohort: PreparedCohort) -> NDArray[np.bool_]:
    # Only Attune's registration sets `to_mni`, and a derivative's sidecar preserves it.
    return np.array([prepared.result.to_mni is None for prepared in cohort.scans], dtype=bool)


def get_preparation(cohort: PreparedCohort) -> Preparation:
    is_external = _get_external_mask(cohort)
    return "external" if is_external.all() else "mixed" if is_external.any() else "attune"


def flag_preparation_mismatch(manifest: Manifest, cohort: PreparedCohort) -> NDArray[np.bool_]:
    """Return whether each scan comes from a pipeline that the model was not fitted to, where that is recorded."""
    if manifest.preparation in (None, "mixed"):
        return np.zeros(len(cohort), dtype=bool)
    return np.not_equal(_get_external_mask(cohort), manifest.preparation == "external")


def describe_preparation_mismatch(manifest: Manifest) -> str:
    pipelines = ["by Attune from raw images", "by another pipeline"]
    actual, expected = pipelines if manifest.preparation == "external" else reversed(pipelines)
    return f"preprocessed {actual}, but the model was fitted to scans preprocessed {expected}"
