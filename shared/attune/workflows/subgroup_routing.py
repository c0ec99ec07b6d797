"""Assignment of scans to the subgroup models of a fine-tuned bundle."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from attune.bundle.serialization import Bundle, Weights
from attune.cohort.records import Scan
from attune.imaging.dataset.records import PreparedCohort
from attune.schema.manifest import Subgroup
from attune.schema.names import normalize_name
from attune.training.dataset import RowIndices


def remove_subgroup_weights(tensors: Weights) -> Weights:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("subgroups.")}


def _is_in_subgroup(scan: Scan, column: str, group: Subgroup) -> bool:
    value = scan.get_column_value(column)
    if isinstance(value, float | int):
        return (group.low is None or group.low <= value) and (group.high is None or value < group.high)
    return value is not None and normalize_name(value) == normalize_name(group.name)


def get_subgroup_mask(cohort: PreparedCohort, column: str, group: Subgroup) -> NDArray[np.bool_]:
    return np.array([_is_in_subgroup(prepared.scan, column, group) for prepared in cohort.scans], dtype=bool)


def route_scans(model: Bundle, cohort: PreparedCohort) -> Iterator[tuple[Bundle, RowIndices]]:
    """Yield each subgroup's model with its scan indices, then the base model with the remaining indices."""
    unassigned = np.ones(len(cohort), dtype=bool)
    if subgroups := model.manifest.subgroups:
        for index, group in enumerate(subgroups.groups):
            mask = get_subgroup_mask(cohort, subgroups.column, group)
            unassigned &= ~mask
            if mask.any():
                manifest = model.manifest.replace(calibration=group.calibration, subgroups=None)
                tensors = model.tensors | model.get_weights(f"subgroups.{index}")
                yield Bundle(manifest, tensors), np.flatnonzero(mask)
    if unassigned.any():
        yield model, np.flatnonzero(unassigned)
