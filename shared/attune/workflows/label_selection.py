"""Renaming and filtering of a cohort's labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from attune.errors import ArgumentError
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.schema.names import normalize_name

_MAX_LISTED_LABELS = 20


def _check_labels_occur(option: str, names: Iterable[str], scans: Sequence[PreparedScan]) -> None:
    labels = sorted({str(prepared.scan.label) for prepared in scans})
    for name in names:
        if normalize_name(name) not in map(normalize_name, labels):
            listed = ", ".join(labels[:_MAX_LISTED_LABELS]) + ", ..." * (len(labels) > _MAX_LISTED_LABELS)
            raise ArgumentError(f"{option} must name one of the cohort's labels ({listed}), got {name!r}.")


def select_labels(
    cohort: PreparedCohort, label_map: Mapping[str, str], only_labels: Sequence[str]
) -> PreparedCohort:
    """Return the labeled scans, renamed by `label_map` and then restricted to `only_labels`, if any.

    Raises:
        ArgumentError: No scan has a key of `label_map` or a name in `only_labels`, ignoring case.
        DataError: No scan has a label.
    """
    scans = list(cohort.select_labeled().scans)
    _check_labels_occur("--map-label", label_map, scans)
    new_labels = {normalize_name(old): new.strip().upper() for old, new in label_map.items()}
    for index, prepared in enumerate(scans):
        if new_label := new_labels.get(normalize_name(str(prepared.scan.label))):
            scans[index] = replace(prepared, scan=replace(prepared.scan, label=new_label))
    _check_labels_occur("--only-label", only_labels, scans)
    if selected := set(map(normalize_name, only_labels)):
        scans = [prepared for prepared in scans if normalize_name(str(prepared.scan.label)) in selected]
    return replace(cohort, scans=tuple(scans))
