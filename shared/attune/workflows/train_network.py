"""Training of a single network on a labeled cohort."""

from dataclasses import replace
from pathlib import Path

from attune.bundle.serialization import Bundle, add_key_prefix
from attune.errors import ArgumentError, DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.drift import compute_image_descriptors
from attune.methods.harmonization.reference_model import ReferenceModel
from attune.methods.membership import measure_membership_auc
from attune.methods.registry import METHODS, TRAINERS, Trainer
from attune.methods.scoring import score_samples
from attune.methods.target_encoding import (
    check_objective_unambiguous,
    find_classes,
    find_target,
    find_tasks,
    make_samples,
)
from attune.methods.validation import validate_outputs
from attune.metrics.classification import (
    compute_task_metrics,
)
from attune.models.network import export_weights
from attune.presets.network_factory import build_network
from attune.presets.registry import get_preset, get_preset_package
from attune.schema.control_class import resolve_control_class
from attune.schema.manifest import Architecture, LineageEntry, Manifest, Task
from attune.schema.settings import TrainSettings
from attune.training.inference import run_inference
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.workflows.preparation import get_preparation
from attune.workflows.source_split import make_split, split_source
from attune.workflows.source_summary import describe_population, fit_source_profile
from attune.workflows.training_record import save_training_record


def make_schedule(settings: TrainSettings) -> Schedule:
    """Return the preset's schedule with the overrides in `settings`."""
    default = get_preset(settings.preset).schedule
    return replace(
        default,
        epochs=settings.epochs or default.epochs,
        min_steps=0 if settings.epochs else default.min_steps,
        batch_size=settings.batch_size or default.batch_size,
        learning_rate=settings.learning_rate or default.learning_rate,
        seed=settings.seed,
    )


def find_outputs(cohort: PreparedCohort, settings: TrainSettings) -> tuple[tuple[str, ...], Task | None]:
    """Return the classes of a classifier, or the target of a regression model."""
    if settings.objective == "regression":
        if settings.priors or settings.attention or settings.control_class:
            raise ArgumentError(
                "--priors, --attention and --control-class require --objective classification."
            )
        return (), find_target(cohort)
    if settings.objective is None:
        check_objective_unambiguous(cohort)
    return find_classes(cohort, settings.control_class), None


def train_network(
    cohort: PreparedCohort,
    settings: TrainSettings,
    runtime: Runtime,
    trainer: Trainer | None = None,
    *,
    genesis: Path | None = None,
    classes: tuple[str, ...] = (),
) -> Bundle:
    """Fit a new network with `trainer`, by default the preset's, then validate and calibrate it.

    `classes` fixes the order of a classifier's outputs. By default the control class comes first.
    """
    preset = get_preset(settings.preset)
    if genesis and not preset.load_pretrained_weights:
        raise ArgumentError(f"--genesis requires --preset unet, got {settings.preset!r}.")
    cohort = cohort.select_labeled()
    classes, target = (classes, None) if classes else find_outputs(cohort, settings)
    tasks = find_tasks(cohort, settings.tasks)
    samples = make_samples(cohort, tasks, classes, target=target, preset_name=preset.name)
    split = make_split(cohort, samples, settings)
    training, validation = split_source(cohort, samples, split)
    if classes and len(set(validation.labels)) < 2:
        raise DataError("The validation split has only one class. Add participants, or change --seed.")

    attention = preset.use_attention and not target if settings.attention is None else settings.attention
    architecture = Architecture(
        preset=preset.name, attention=attention, package=get_preset_package(preset.name)
    )
    output_count = len(classes) or 1
    network = runtime.move_to_device(
        build_network(architecture, cohort.recipe, output_count, tasks, seed=settings.seed)
    )
    if genesis and preset.load_pretrained_weights:
        preset.load_pretrained_weights(network.encoder, genesis)
    trainer = trainer or TRAINERS[preset.trainer]
    trainer(network, training, make_schedule(settings), replace(runtime, allow_cpu_bfloat16=True))

    tensors, volumes = export_weights(network), make_samples(cohort, tasks, classes, target=target)
    if METHODS[preset.default_method].needs_reference:
        reference = ReferenceModel(cohort.recipe, len(classes), tasks).to(runtime.device)
        reference.fit(volumes, cohort.split_groups, runtime)
        tensors |= add_key_prefix("reference", export_weights(reference))
    outputs = score_samples(network, validation, runtime, "validate")
    result = validate_outputs(outputs.logits, validation, target)
    metrics = result.metrics | compute_task_metrics(outputs.auxiliary_predictions, validation.targets)
    metrics["membership_auc"] = measure_membership_auc(network, training, validation, outputs, runtime)
    entry = LineageEntry(
        step="train",
        scans=len(training),
        participants=training.participant_count,
        settings=settings.model_dump(mode="json") | ({"start": "Models Genesis"} if genesis else {}),
        cohort_id=save_training_record(cohort),
        population=describe_population(cohort, classes),
    )
    manifest = Manifest(
        architecture=architecture,
        classes=classes,
        target=target,
        tasks=tasks,
        recipe=cohort.recipe,
        lineage=(entry,),
        metrics=metrics | {"validation_scans": len(validation)},
        learned=result.learned,
        split=split,
        calibration=result.calibration,
        profile=fit_source_profile(
            run_inference(compute_image_descriptors, volumes, runtime, parallel=True), cohort
        ),
        label_column=cohort.label_column,
        control_class=resolve_control_class(classes, settings.control_class),
        preparation=get_preparation(cohort),
    )
    return Bundle(manifest, tensors)
