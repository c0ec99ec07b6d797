"""ComBat on the voxels of a cohort, with each scanner as a batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from attune.cohort.records import Problem, Scan
from attune.errors import DataError
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.volume import Mask, Voxels
from attune.methods.combat import fit_combat_models
from attune.schema.names import normalize_name
from attune.utils.text import format_count

MIN_PARTICIPANTS = 8
_DEFAULT_COLUMNS = ("age", "sex")
_LABEL_NAME = "diagnosis"
# A numeric column with at most this many distinct values is categorical.
_MAX_NUMERIC_LEVELS = 5


@dataclass(frozen=True)
class CombatResult:
    """The corrected `volumes` in the cohort's order, the `preserved` columns, and notices of missing values."""

    volumes: Iterator[Voxels]
    preserved: list[str]
    problems: list[Problem]


def _assign_batches(cohort: PreparedCohort, reference: PreparedCohort | None) -> NDArray[np.intp]:
    """Return the batch of each scan of `cohort`, and then of `reference`, which is the last batch."""
    participants = defaultdict(set)
    for item in cohort.scans:
        participants[item.scan.scanner].add(item.split_group)
    if len(participants) < 2 and not reference:
        raise DataError(
            "The cohort must have at least 2 scanners, got 1. Name their column with --scanner-column, or give "
            "a cohort to map it to with --reference."
        )
    counts = {
        f"Scanner {name!r}" if name else "The unnamed scanner": len(ids) for name, ids in participants.items()
    }
    for subject, count in (
        counts | ({"The reference": reference.participant_count} if reference else {})
    ).items():
        if count < MIN_PARTICIPANTS:
            raise DataError(
                f"{subject} has {format_count(count, 'participant')}, and ComBat requires {MIN_PARTICIPANTS}. "
                "Add scans, or leave these out."
            )
    names = list(participants)
    return np.array(
        [names.index(item.scan.scanner) for item in cohort.scans] + [len(names)] * len(reference or ())
    )


def _encode_column(scans: Sequence[Scan], name: str, is_label: bool) -> pd.DataFrame:
    """Return a numeric column, or an indicator for each level but the first. An unknown value is NaN."""
    values = pd.Series(
        [scan.label if is_label else scan.get_column_value(name) for scan in scans], dtype=object
    )
    texts = values.dropna().map(lambda value: normalize_name(str(value)))
    numbers = pd.to_numeric(texts.map(lambda text: text.replace(",", ".")), errors="coerce").astype(float)
    is_numeric = np.isfinite(numbers).all() and (name == "age" or numbers.nunique() > _MAX_NUMERIC_LEVELS)
    encoded = numbers.to_frame() if is_numeric else pd.get_dummies(texts, drop_first=True, dtype=float)
    return encoded.loc[:, encoded.nunique() > 1].reindex(values.index)


def _encode_covariates(
    scans: Sequence[Scan], batches: NDArray[np.intp], preserve: Sequence[str], label_column: str | None
) -> tuple[dict[str, NDArray[np.float64]], list[Problem]]:
    """Return each usable column, standardized. An unknown value is its scanner's mean, or else the cohort's."""
    columns, problems, required_names = {}, [], list(map(normalize_name, preserve))
    design = np.eye(batches.max() + 1)[batches]
    for name in dict.fromkeys([*_DEFAULT_COLUMNS, *required_names]):
        encoded = _encode_column(scans, name, name in (_LABEL_NAME, normalize_name(label_column or "")))
        if encoded.empty:
            if name in required_names:
                raise DataError(f"The column {name!r} is missing or constant, so --preserve cannot name it.")
            message = "It is unknown or constant, so a difference in it between the scanners is removed too."
            problems.append(Problem("not_preserved", name, message))
            continue
        if missing_count := int(encoded.iloc[:, 0].isna().sum()):
            message = f"It is unknown for {format_count(missing_count, 'scan')}, and the mean is assumed."
            problems.append(Problem("missing_value", name, message))
        encoded = encoded.fillna(encoded.groupby(batches).transform("mean")).fillna(encoded.mean())
        columns[name] = ((encoded - encoded.mean()) / encoded.std()).to_numpy()
        design = np.hstack([design, columns[name]])
        if np.linalg.matrix_rank(design) < design.shape[1] or design.shape[1] > len(design) / 2:
            raise DataError(
                f"The effect of {name!r} cannot be estimated: the column has too many values, or the scanner and "
                "the other preserved columns determine it."
            )
    return columns, problems


def _compute_common_mask(scans: Sequence[PreparedScan], batches: NDArray[np.intp]) -> Mask:
    """Select the voxels that are inside the brain in most scans of every batch."""
    counts = np.zeros((batches.max() + 1, *scans[0].load_volume().shape), np.int32)
    for item, batch in zip(scans, batches, strict=True):
        counts[batch] += item.load_volume() > 0
    return np.asarray((np.bincount(batches) < 2 * counts.T).T.all(0))


def apply_combat(
    cohort: PreparedCohort, reference: PreparedCohort | None, preserve: Sequence[str]
) -> CombatResult:
    """Map each scanner of `cohort` to `reference`, or to the pooled data if that is None.

    Raises:
        DataError: A batch is too small, there is only one, or a column to preserve cannot be used.
    """
    scans = [*cohort.scans, *(reference.scans if reference else ())]
    batches = _assign_batches(cohort, reference)
    columns, problems = _encode_covariates(
        [item.scan for item in scans], batches, preserve, cohort.label_column
    )
    covariates = np.hstack([np.empty((len(scans), 0)), *columns.values()])
    mask = _compute_common_mask(scans, batches)
    models = fit_combat_models(
        lambda: (item.load_volume()[mask].astype(np.float64) for item in scans),
        covariates,
        batches,
        int(batches[-1]) if reference else None,
    )

    def correct_volume(index: int) -> Voxels:
        volume = scans[index].load_volume().astype(np.float32)
        volume[mask] = models[batches[index]].harmonize(volume[mask], covariates[index]).clip(min=0)
        return volume

    return CombatResult(map(correct_volume, range(len(cohort))), list(columns), problems)
