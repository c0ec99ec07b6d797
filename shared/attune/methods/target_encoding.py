"""Encoding of a cohort's labels and table columns as classes, auxiliary tasks and samples."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from attune.errors import DataError
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.presets.registry import get_preset
from attune.schema.control_class import resolve_control_class
from attune.schema.manifest import MAX_LEVELS, Manifest, Task
from attune.schema.names import normalize_name
from attune.training.dataset import LABEL_KEY, VALUE_KEY, Samples

# The volume of an adult brain relative to the MNI template, which is larger.
_TYPICAL_HEAD_SIZE = 0.7
_DEFAULT_TASK_NAMES = ("age", "sex")
# A numeric column with at most this many distinct values is categorical, such as a scanner code.
_MAX_NUMERIC_LEVELS = 5
_MIN_REGRESSION_PARTICIPANTS = 10


def _parse_number(value: str | float | None) -> float:
    """Return NaN for a value that is missing, not numeric or not finite."""
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def check_objective_unambiguous(cohort: PreparedCohort) -> None:
    """Raise `DataError` if the labels are many different numbers, which may be classes or a quantity."""
    numbers = [_parse_number(label) for label in {prepared.scan.label for prepared in cohort.scans}]
    numbers = [number for number in numbers if math.isfinite(number)]
    if len(numbers) > _MAX_NUMERIC_LEVELS:
        raise DataError(
            f"The label column has {len(numbers)} different numbers, from {min(numbers):g} to {max(numbers):g}. "
            "Is it a quantity? Pass --objective regression to predict it, or --objective classification to "
            "make each number a class."
        )


def encode_values(cohort: PreparedCohort) -> NDArray[np.float64]:
    """Return the labels of a labeled `cohort` as numbers. Raises `DataError` for one that is not a number."""
    values = np.array([_parse_number(prepared.scan.label) for prepared in cohort.scans])
    if invalid_indices := np.flatnonzero(np.isnan(values)).tolist():
        scan = cohort.scans[invalid_indices[0]].scan
        raise DataError(
            f"Regression requires numeric labels, got {scan.label!r} for {scan.participant_id}. Correct or clear "
            "that cell, or name the right column with --label-column."
        )
    return values


def _make_numeric_task(name: str, values: NDArray[np.float64]) -> Task:
    """The mean and the scale are rounded, because the bundle discloses them."""
    scale = float(f"{values.std():.2g}") or 1.0
    return Task(name=name, mean=round(float(values.mean()), -math.floor(math.log10(scale / 4))), scale=scale)


def find_target(cohort: PreparedCohort) -> Task:
    """Return the regression target of a labeled `cohort`."""
    values = encode_values(cohort)
    if cohort.participant_count < _MIN_REGRESSION_PARTICIPANTS or not values.std():
        raise DataError(
            f"Regression requires {_MIN_REGRESSION_PARTICIPANTS} participants and labels that vary, got "
            f"{cohort.participant_count} with labels from {values.min():g} to {values.max():g}."
        )
    is_age = _is_label_copy(cohort, "age")
    return _make_numeric_task("age" if is_age else normalize_name(cohort.label_column or "label"), values)


def _is_label_copy(cohort: PreparedCohort, column: str) -> bool:
    """Return whether `column` holds the numeric label, in any unit."""
    scans = (prepared.scan for prepared in cohort.scans)
    pairs = np.array(
        [[_parse_number(scan.label), _parse_number(scan.get_column_value(column))] for scan in scans]
    )
    pairs = pairs[np.isfinite(pairs).all(1)]
    return bool(len(pairs) > 2 and pairs.std(0).all() and abs(np.corrcoef(pairs.T)[0, 1]) > 0.995)


def find_classes(cohort: PreparedCohort, control_class: str | None = None) -> tuple[str, ...]:
    """Return the classes of a labeled `cohort`: the control class first, then alphabetically."""
    pairs = {(str(prepared.scan.label), prepared.split_group) for prepared in cohort.scans}
    participant_counts = Counter(label for label, _ in pairs)
    labels = sorted(participant_counts)
    if len(labels) == 1:
        raise DataError(f"Every scan has the diagnosis {labels[0]!r}. Training requires at least 2 classes.")
    if len(labels) > MAX_LEVELS:
        raise DataError(
            f"The diagnosis column must have at most {MAX_LEVELS} values, got {len(labels)}. "
            "Name the right column with --label-column."
        )
    if rare_labels := [label for label in labels if participant_counts[label] < 2]:
        raise DataError(
            f"Only one participant has the diagnosis {rare_labels[0]!r}; training and validation each "
            "require one. Merge it with another class, or clear that cell."
        )
    control_class = resolve_control_class(labels, control_class)
    return tuple(sorted(labels, key=lambda label: label != control_class))


def find_tasks(cohort: PreparedCohort, names: Sequence[str] | None) -> tuple[Task, ...]:
    """Return a task for each column in `names`. None selects age and sex, and skips either if unusable."""
    tasks = []
    for name in dict.fromkeys(map(normalize_name, _DEFAULT_TASK_NAMES if names is None else names)):
        try:
            tasks.append(_make_task(cohort, name))
        except DataError:
            if names is not None:
                raise
    return tuple(tasks)


def _make_task(cohort: PreparedCohort, name: str) -> Task:
    rows = [
        (normalize_name(str(value)), prepared.scan.label)
        for prepared in cohort.scans
        if (value := prepared.scan.get_column_value(name)) is not None
    ]
    levels = sorted({value for value, _ in rows})
    if len(levels) < 2:
        raise DataError(f"The column {name!r} is missing or constant, so it cannot be an auxiliary task.")
    if _is_label_copy(cohort, name):
        raise DataError(f"The column {name!r} is the label, so it cannot be an auxiliary task.")
    numbers = np.array([_parse_number(value) for value, _ in rows])
    if name == "age" or (np.isfinite(numbers).all() and len(levels) > _MAX_NUMERIC_LEVELS):
        return _make_numeric_task(name, numbers)
    if len(levels) > MAX_LEVELS:
        raise DataError(
            f"The column {name!r} must be numeric or have at most {MAX_LEVELS} values, got {len(levels)}."
        )
    if len(set(rows)) == len(levels):
        raise DataError(f"The column {name!r} determines the diagnosis, so it cannot be an auxiliary task.")
    return Task(name=name, levels=tuple(levels))


@dataclass(frozen=True)
class _CohortVolumes:
    cohort: PreparedCohort
    preset_name: str | None

    def __getitem__(self, index: int, /) -> NDArray[np.floating]:
        return load_input(self.cohort.scans[index], self.preset_name)


def load_input(scan: PreparedScan, preset_name: str | None) -> NDArray[np.floating]:
    """Return a scan's volume as the networks of a preset take it.

    Affine registration removes the head size. Modulation restores it as the mean intensity of the brain: 1 for
    a typical adult, and for a scan that arrived in MNI space with no transform.
    """
    volume = scan.load_volume()
    if preset_name is None or not get_preset(preset_name).modulate_inputs:
        return volume
    to_mni = scan.result.to_mni
    head_size = 1 / abs(np.linalg.det(to_mni)) / _TYPICAL_HEAD_SIZE if to_mni else 1.0
    # NumPy converts float16 one value at a time, and torch with vector instructions.
    values = torch.tensor(volume).float().numpy()
    values *= np.float32(head_size / values[values > 0].mean())
    return values


def encode_labels(cohort: PreparedCohort, classes: Sequence[str]) -> list[int]:
    """Return each scan's index in `classes`. Raises `DataError` for a label that is not among them."""
    indices = {normalize_name(name): index for index, name in enumerate(classes)}
    labels = [str(prepared.scan.label) for prepared in cohort.scans]
    if unknown_labels := sorted({label for label in labels if normalize_name(label) not in indices}):
        raise DataError(
            f"The model's classes are {', '.join(classes)}, but the cohort also has {', '.join(unknown_labels)}."
        )
    return [indices[normalize_name(label)] for label in labels]


def _encode_task(cohort: PreparedCohort, task: Task) -> list[float]:
    values = [prepared.scan.get_column_value(task.name) for prepared in cohort.scans]
    if not task.levels:
        return [_parse_number(value) for value in values]
    indices = {level: float(index) for index, level in enumerate(task.levels)}
    return [
        math.nan if value is None else indices.get(normalize_name(str(value)), math.nan) for value in values
    ]


def make_samples(
    cohort: PreparedCohort,
    tasks: Sequence[Task] = (),
    classes: Sequence[str] = (),
    *,
    target: Task | None = None,
    preset_name: str | None = None,
) -> Samples:
    """Return the cohort as inputs for the networks of `preset_name`, or as plain volumes if that is None.

    Labels are read only if `classes` or the regression `target` is given.
    A missing value or unseen level of a task becomes NaN.
    """
    targets = {task.name: np.array(_encode_task(cohort, task), dtype=np.float32) for task in tasks}
    if classes:
        targets[LABEL_KEY] = np.array(encode_labels(cohort, classes), dtype=np.float32)
    if target:
        targets[LABEL_KEY] = np.zeros(len(cohort), dtype=np.float32)
        targets[VALUE_KEY] = ((encode_values(cohort) - target.mean) / target.scale).astype(np.float32)
    groups = np.unique(cohort.split_groups, return_inverse=True)[1]
    return Samples(_CohortVolumes(cohort, preset_name), np.arange(len(cohort)), targets, groups)


def make_labeled_samples(cohort: PreparedCohort, manifest: Manifest) -> Samples:
    """Return a labeled `cohort` as inputs and targets of the model with `manifest`."""
    preset_name = manifest.architecture.preset
    return make_samples(
        cohort, manifest.tasks, manifest.classes, target=manifest.target, preset_name=preset_name
    )


def encode_design(samples: Samples, class_count: int) -> NDArray[np.float64]:
    """Return the one-hot classes, or for regression a constant column and the standardized target."""
    one_hot = np.eye(class_count)[samples.labels]
    return np.column_stack([one_hot, samples.targets[VALUE_KEY]]) if VALUE_KEY in samples.targets else one_hot
