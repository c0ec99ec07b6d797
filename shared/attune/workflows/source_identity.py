"""Whether a cohort, or a participant in it, trained a model.

The training record gives an exact answer. Without one, as for a version 1 bundle or a changed cohort on another
machine, the cohort as a whole is compared with the bundle's reference model or ridge weights, which imports torch.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from attune.bundle.serialization import Bundle
from attune.cohort.splits import get_validation_mask
from attune.errors import DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.schema.manifest import Manifest
from attune.schema.names import normalize_name
from attune.workflows.training_record import TrainingRecord, find_training_record

# A source may lose a quarter of its scans, and may double in size.
_MIN_RETAINED_FRACTION = 0.75
_MAX_GROWTH_FACTOR = 2
_SOURCE_ADVICE = "Give the cohort that trained the model, or train a model on this one."


def _matches_stored_fit(model: Bundle, cohort: PreparedCohort) -> bool:
    entry, has_reference = model.manifest.lineage[0], "reference.mean" in model.tensors
    if has_reference:
        size_ratio = cohort.participant_count / float(model.tensors["reference.participants"])
    else:
        size_ratio = cohort.participant_count / entry.population.participants if entry.population else 0
    if not 1 / _MAX_GROWTH_FACTOR <= size_ratio <= _MAX_GROWTH_FACTOR:
        return False
    from attune.methods.harmonization.source_comparison import compare_with_source
    from attune.methods.ridge.weight_comparison import matches_ridge_weights

    if has_reference:
        return compare_with_source(model, cohort).is_source
    return matches_ridge_weights(
        model, cohort.subset(np.flatnonzero(_get_cohort_training_mask(model.manifest, cohort)))
    )


def _count_retained_scans(record: TrainingRecord, source: PreparedCohort) -> tuple[int, int]:
    """Return how many recorded scans are in `source`, and how many of those have the recorded label."""
    has_same_label = {
        index: record.scans[index].label == normalize_name(str(prepared.scan.label))
        for prepared, index in zip(source.scans, record.match_scans(source), strict=True)
        if index is not None
    }
    return len(has_same_label), sum(has_same_label.values())


def check_source_trained_model(model: Bundle, source: PreparedCohort) -> None:
    """Raise `DataError` unless the labeled `source` is, up to small changes, the cohort that trained `model`."""
    record = find_training_record(model.manifest.lineage[0].cohort_id, source)
    if record is None:
        if not _matches_stored_fit(model, source):
            raise DataError(
                f"The source did not train model {model.id}, or has changed since: neither a record on this machine "
                f"nor the model's own fit matches it. {_SOURCE_ADVICE}"
            )
        return
    scan_count, unchanged_count = _count_retained_scans(record, source)
    expected_count = len({scan.digest for scan in record.scans})
    if unchanged_count < _MIN_RETAINED_FRACTION * expected_count:
        raise DataError(
            f"The source did not train model {model.id}: it has {scan_count} of the model's {expected_count} "
            f"source scans, {unchanged_count} of them with the same diagnosis. {_SOURCE_ADVICE}"
        )
    if len(source) > _MAX_GROWTH_FACTOR * len(record.scans):
        raise DataError(
            f"The source has {len(source)} scans, more than {_MAX_GROWTH_FACTOR} times the {len(record.scans)} "
            f"that trained model {model.id}. {_SOURCE_ADVICE}"
        )


def _get_training_mask(manifest: Manifest, groups: Sequence[str], labels: Sequence[str]) -> NDArray[np.bool_]:
    if manifest.trained_on_validation:
        return np.ones(len(groups), dtype=bool)
    indices = {normalize_name(name): index for index, name in enumerate(manifest.classes)}
    class_indices = [indices[normalize_name(label)] if indices else 0 for label in labels]
    return ~get_validation_mask(groups, class_indices, manifest.split.cutoffs, seed=manifest.split.seed)


def _get_cohort_training_mask(manifest: Manifest, cohort: PreparedCohort) -> NDArray[np.bool_]:
    return _get_training_mask(manifest, cohort.split_groups, [str(item.scan.label) for item in cohort.scans])


def find_training_participants(model: Bundle, cohort: PreparedCohort) -> tuple[set[str], bool]:
    """Find the participants of the labeled `cohort` whose diagnoses trained or fine-tuned `model`.

    Returns:
        Their split groups, and whether the check was complete. It is incomplete if a record is unavailable
        and `cohort` as a whole is not the source.
    """
    manifest, groups = model.manifest, np.array(cohort.split_groups)
    is_training, is_complete = np.zeros(len(cohort), dtype=bool), True
    for entry in manifest.lineage:
        if entry.step == "adapt":
            continue
        if record := find_training_record(entry.cohort_id, cohort):
            mask = _get_training_mask(
                manifest, [scan.split_group for scan in record.scans], [scan.label for scan in record.scans]
            )
            is_training |= [index is not None and mask[index] for index in record.match_participants(cohort)]
        elif entry.step == "train" and _matches_stored_fit(model, cohort):
            is_training |= _get_cohort_training_mask(manifest, cohort)
        else:
            is_complete = False
    return set(groups[is_training].tolist()), is_complete
