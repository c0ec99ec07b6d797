"""Modified copies of prepared cohorts."""

from dataclasses import replace

import numpy as np


def edit_scans(cohort, **getters):
    """Set each named field of every `Scan` to `getter(index, scan)`."""
    scans = (
        replace(
            item, scan=replace(item.scan, **{name: get(index, item.scan) for name, get in getters.items()})
        )
        for index, item in enumerate(cohort.scans)
    )
    return replace(cohort, scans=tuple(scans))


def rename_classes(cohort, **names):
    return edit_scans(cohort, label=lambda _, scan: names[scan.label])


def remove_covariates(cohort):
    return edit_scans(cohort, age=lambda *_: None, sex=lambda *_: None)


def set_head_size(cohort, factor):
    """Give every scan the transform of a head with `factor` times the template's volume."""
    to_mni = np.diag([factor ** (-1 / 3)] * 3 + [1]).tolist()
    scans = (replace(item, result=item.result.replace(to_mni=to_mni)) for item in cohort.scans)
    return replace(cohort, scans=tuple(scans))


def mark_as_raw(cohort):
    """Give every scan the transform that Attune's registration would have recorded."""
    return set_head_size(cohort, 1)


def copy_ids(cohort, original):
    """Give each scan the id of the scan at the same index in `original`."""
    scans = (
        replace(
            item,
            split_group=other.split_group,
            scan=replace(item.scan, participant_id=other.scan.participant_id),
        )
        for item, other in zip(cohort.scans, original.scans, strict=False)
    )
    return replace(cohort, scans=tuple(scans))
