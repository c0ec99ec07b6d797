"""Fine-tuning of one model for each subgroup of a labeled cohort, stored in one bundle."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from attune.bundle.serialization import Bundle, add_key_prefix
from attune.errors import ArgumentError, DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.calibration import compute_probabilities
from attune.methods.registry import TRAINERS
from attune.methods.subgroup_finetuning import finetune_subgroup
from attune.methods.target_encoding import make_samples
from attune.metrics.classification import compute_balanced_accuracy
from attune.models.network import Network, export_weights
from attune.presets.network_factory import build_network, restore_network
from attune.presets.registry import get_preset
from attune.schema.manifest import MAX_LEVELS, LineageEntry, Subgroup, Subgroups
from attune.schema.names import normalize_name
from attune.schema.results import Calibration, SubgroupResult
from attune.schema.settings import TrainSettings
from attune.training.dataset import Samples
from attune.training.inference import run_inference
from attune.training.runtime import Runtime, create_runtime
from attune.utils.device import translate_out_of_memory
from attune.workflows.scanner_routing import select_scanner
from attune.workflows.source_split import split_source
from attune.workflows.subgroup_routing import get_subgroup_mask, remove_subgroup_weights
from attune.workflows.train_network import make_schedule
from attune.workflows.training_record import save_training_record

# The paper's proximal weight, for a subgroup as large as the cohort. It is divided by the subgroup's fraction.
_ALPHA = 0.01
_EPOCHS = 10
_MIN_SCANS_PER_CLASS = 5


def _make_subgroups(
    cohort: PreparedCohort, column: str, edges: Sequence[float], calibration: Calibration
) -> list[Subgroup]:
    values = [value for item in cohort.scans if (value := item.scan.get_column_value(column)) is not None]
    names = {normalize_name(str(value)): str(value) for value in values}
    if len(names) < 2:
        raise DataError(f"The column {column!r} is missing or constant, so it defines no subgroups.")
    if column == "age":
        edges = sorted(set(edges or np.quantile(np.array(values), [1 / 3, 2 / 3]).round().tolist()))
        labels = [
            f"under {edges[0]:g}",
            *(f"{low:g} to {high:g}" for low, high in pairwise(edges)),
            f"{edges[-1]:g} and over",
        ]
        bands = zip(labels, pairwise([None, *edges, None]), strict=True)
        return [
            Subgroup(name=name, low=low, high=high, calibration=calibration) for name, (low, high) in bands
        ]
    if edges:
        raise ArgumentError(f"--edge requires --by age, got --by {column}. Omit --edge.")
    if len(names) > MAX_LEVELS:
        raise DataError(f"The column {column!r} must have at most {MAX_LEVELS} values, got {len(names)}.")
    return [Subgroup(name=name, calibration=calibration) for name in sorted(names.values())]


@translate_out_of_memory()
def finetune(
    model: Bundle,
    cohort: PreparedCohort,
    by: str,
    runtime: Runtime | None = None,
    *,
    edges: Sequence[float] = (),
    seed: int = 0,
) -> tuple[Bundle, list[SubgroupResult]]:
    """Fine-tune `model` on each subgroup. `attune.api.finetune` documents the arguments."""
    if model.manifest.target or len(model.manifest.scanners) > 1:
        raise ArgumentError(f"finetune requires a classifier for one scanner, which model {model.id} is not.")
    parent_id, model = model.id, select_scanner(model, None)
    manifest, column, runtime = model.manifest, normalize_name(by), runtime or create_runtime()
    cohort = cohort.select_labeled()
    cohort.check_recipe(manifest.recipe)
    preset = get_preset(manifest.architecture.preset)
    samples = make_samples(cohort, classes=manifest.classes, preset_name=preset.name)
    training, validation = split_source(cohort, samples, manifest.split)
    schedule = make_schedule(TrainSettings(preset=preset.name, seed=seed))
    finetune_schedule = replace(
        schedule, epochs=_EPOCHS, min_steps=0, learning_rate=preset.finetune_learning_rate
    )

    def compute_accuracy(network: Network, samples: Samples) -> float | None:
        if len(set(samples.labels)) < 2:
            return None
        probabilities = compute_probabilities(run_inference(network, samples, runtime), manifest.calibration)
        return compute_balanced_accuracy(samples.labels, probabilities.argmax(1))

    tensors = remove_subgroup_weights(model.tensors)
    tuned_groups: list[Subgroup] = []
    results = []
    for group in _make_subgroups(cohort, column, edges, manifest.calibration):
        mask = get_subgroup_mask(cohort, column, group)
        group_training, group_validation = training[mask[training.rows]], validation[mask[validation.rows]]
        result = SubgroupResult(name=group.name, scans=len(group_training), held_out=len(group_validation))
        class_counts = np.bincount(group_training.labels, minlength=len(manifest.classes))
        if len(group_validation) and class_counts.min() >= _MIN_SCANS_PER_CLASS:
            network = runtime.move_to_device(restore_network(manifest, tensors))
            base_accuracy = compute_accuracy(network, group_validation)
            alpha = _ALPHA * len(training) / len(group_training)
            finetune_subgroup(network, group_training, finetune_schedule, runtime, alpha=alpha)
            from_scratch = runtime.move_to_device(
                build_network(manifest.architecture, manifest.recipe, len(manifest.classes), (), seed=seed)
            )
            TRAINERS[preset.trainer](
                from_scratch, group_training, schedule, replace(runtime, allow_cpu_bfloat16=True)
            )
            result = result.replace(
                has_model=True,
                base=base_accuracy,
                finetuned=compute_accuracy(network, group_validation),
                alone=compute_accuracy(from_scratch, group_validation),
            )
            for part in ("encoder", "diagnosis"):
                weights = export_weights(network.get_submodule(part))
                tensors |= add_key_prefix(f"subgroups.{len(tuned_groups)}.{part}", weights)
            tuned_groups.append(group)
        results.append(result)
    if not tuned_groups:
        raise DataError(
            f"No subgroup by {column!r} has {_MIN_SCANS_PER_CLASS} training scans of every class."
        )
    entry = LineageEntry(
        step="finetune",
        parent=parent_id,
        scans=len(training),
        settings={"by": column, "seed": seed},
        cohort_id=save_training_record(cohort),
    )
    subgroups = Subgroups(column=column, groups=tuple(tuned_groups))
    return Bundle(manifest.replace(lineage=(*manifest.lineage, entry), subgroups=subgroups), tensors), results
