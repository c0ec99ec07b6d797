"""Evaluation of a model on labeled scans that did not train it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.target_encoding import encode_labels, encode_values, make_samples
from attune.metrics.bootstrap import ScoredScans
from attune.metrics.classification import METRIC_NAMES, compute_task_metrics
from attune.metrics.evidence import Comparison, Evidence, compute_comparison, compute_evidence
from attune.metrics.regression import REGRESSION_METRIC_NAMES
from attune.schema.names import normalize_name
from attune.training.runtime import Runtime
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file
from attune.utils.text import format_count
from attune.workflows.label_selection import select_labels
from attune.workflows.predict import Predictions, predict
from attune.workflows.source_identity import find_training_participants


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        metrics: The counts and the metrics, by name. None means undefined, or not checked.
        cohort: The scans that were scored.
        warnings: Messages about conditions that make the metrics unreliable.
        model: The model that was evaluated.
        scored: Its output and the true label of each scan of `cohort`.
        reference: The id and the outputs of the model that it is compared against, if any.
    """

    metrics: dict[str, float | None]
    cohort: PreparedCohort
    warnings: tuple[str, ...]
    model: Bundle
    scored: ScoredScans
    reference: tuple[str, ScoredScans] | None = None

    @cached_property
    def evidence(self) -> Evidence:
        """The metrics with their intervals, overall and by sex, age band and scanner."""
        return compute_cohort_evidence(self.scored, self.cohort)

    @cached_property
    def comparison(self) -> Comparison | None:
        """The paired differences from the reference model, if there is one."""
        return self.reference and compute_comparison(self.scored, self.reference[1], self.reference[0])

    def save(self, path: Path | str) -> None:
        """Write the tables and plots as one HTML page.

        Args:
            path: A new file, or an earlier page to replace.

        Raises:
            AttuneError: `path` is a file of another kind, or cannot be written.
        """
        from attune.reports.evaluation import write_evaluation_page  # Imports matplotlib.

        check_output_file(Path(path), FileKind.PAGE)
        write_evaluation_page(
            Path(path),
            self.model,
            self.scored,
            self.evidence,
            self.warnings,
            reference=self.reference and self.reference[1],
            comparison=self.comparison,
        )


def encode_targets(cohort: PreparedCohort, classes: Sequence[str]) -> NDArray[Any]:
    """Return each scan's index in `classes`, or its numeric label if there are no classes."""
    return np.array(encode_labels(cohort, classes), np.intp) if classes else encode_values(cohort)


def get_outputs(predictions: Predictions) -> NDArray[np.float64]:
    """Return the (scans, classes) probabilities, or the (scans,) estimates of a regression model."""
    return predictions.probabilities if predictions.classes else predictions.estimates[:, 0]


def compute_cohort_evidence(scored: ScoredScans, cohort: PreparedCohort) -> Evidence:
    """Return `compute_evidence` for the scans of `cohort`. If the target is the age, it defines the age bands."""
    scans = [prepared.scan for prepared in cohort.scans]
    if not scored.classes and re.match(r"age(?![a-z])", normalize_name(cohort.label_column or "")):
        scans = [
            replace(scan, age=scan.age or age)
            for scan, age in zip(scans, scored.targets.tolist(), strict=True)
        ]
    return compute_evidence(scored, scans)


def _find_reference_columns(model: Bundle, against: Bundle) -> list[int]:
    """Return the index in the classes of `against` of each class of `model`. Both must have the same task."""
    manifests = model.manifest, against.manifest
    tasks = [
        [item.target.name] if item.target else list(map(normalize_name, item.classes)) for item in manifests
    ]
    if sorted(tasks[0]) != sorted(tasks[1]):
        raise ArgumentError(
            f"--against must predict what the model predicts ({', '.join(tasks[0])}), got {', '.join(tasks[1])}."
        )
    if not manifests[0].recipe.is_equivalent(manifests[1].recipe):
        raise ArgumentError(
            f"--against must have the model's recipe ({manifests[0].recipe}), got ({manifests[1].recipe})."
        )
    return [tasks[1].index(name) for name in tasks[0]]


def _exclude_training_participants(
    models: Sequence[Bundle], cohort: PreparedCohort
) -> tuple[PreparedCohort, int | None, list[str]]:
    """Return the remaining scans, the number of excluded participants (None if unknown), and warnings."""
    results = [find_training_participants(model, cohort) for model in models]
    excluded, is_complete = set().union(*(groups for groups, _ in results)), all(flag for _, flag in results)
    remaining = cohort.subset(
        index for index, group in enumerate(cohort.split_groups) if group not in excluded
    )
    if not remaining.scans:
        raise DataError(
            f"Every participant with a label trained model {' or '.join(model.id for model in models)}. "
            "Evaluate it on other participants."
        )
    warnings = []
    if excluded:
        trained = "this model" if len(models) == 1 else "one of the models"
        warnings.append(f"Left out {format_count(len(excluded), 'participant')} who trained {trained}.")
    if not is_complete:
        warnings.append(
            "Overlap with the model's training participants was not checked for each participant: "
            "this machine has no record of them."
        )
    return remaining, len(excluded) or (0 if is_complete else None), warnings


def _describe_absent_classes(scored: ScoredScans) -> list[str]:
    absent = [name for index, name in enumerate(scored.classes) if index not in scored.targets]
    has_several = len(np.unique(scored.targets)) > 1
    effect = "cover the other classes only" if has_several else "across classes are undefined"
    return [f"No scan has the diagnosis {' or '.join(absent)}, so the metrics {effect}."] if absent else []


def evaluate(
    model: Bundle,
    cohort: PreparedCohort,
    runtime: Runtime | None = None,
    *,
    against: Bundle | None = None,
    label_map: Mapping[str, str] | None = None,
    only_labels: Sequence[str] = (),
) -> Evaluation:
    """Score the labeled scans of participants who did not train `model`. `attune.api` has the details."""
    manifest, cohort = model.manifest, select_labels(cohort, label_map or {}, only_labels)
    cohort.check_recipe(manifest.recipe)
    reference_columns = _find_reference_columns(model, against) if against else []
    try:
        encode_targets(cohort, manifest.classes)
    except DataError as error:
        advice = "`evaluate` renames a label with --map-label OLD=NEW, and selects labels with --only-label."
        raise DataError(f"{error} {advice}") from error
    cohort, excluded_count, warnings = _exclude_training_participants(
        [model, against] if against else [model], cohort
    )
    predictions, targets = predict(model, cohort, runtime), encode_targets(cohort, manifest.classes)
    scored = ScoredScans(
        targets,
        get_outputs(predictions),
        np.array(cohort.split_groups),
        manifest.classes,
        manifest.get_control_class(),
    )
    metric_names = (
        REGRESSION_METRIC_NAMES if manifest.target else (*METRIC_NAMES, "sensitivity", "specificity")
    )
    metrics: dict[str, float | None] = {"scans": len(cohort), **dict.fromkeys(metric_names)}
    metrics |= scored.compute_metrics()
    if manifest.target:
        _, low, high = predictions.estimates.T
        metrics["interval_coverage"] = float(np.mean((low <= targets) & (targets <= high)))
    metrics |= compute_task_metrics(
        predictions.auxiliary_predictions, make_samples(cohort, manifest.tasks).targets
    )
    metrics |= {
        "training_participants_excluded": excluded_count,
        "unusual_scans": int(predictions.unusual.sum()),
    }
    reference = None
    if against:
        outputs = get_outputs(predict(against, cohort, runtime))
        reference = (
            against.id,
            replace(scored, outputs=outputs if manifest.target else outputs[:, reference_columns]),
        )
    warnings = [*predictions.warnings, *warnings, *_describe_absent_classes(scored)]
    return Evaluation(metrics, cohort, tuple(warnings), model, scored, reference)
