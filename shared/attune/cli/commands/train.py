"""The `train` command."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import attune
from attune.cli.arguments import DataArgument, DeviceOption, OutputFileOption, TasksOption, VoxelSizeOption
from attune.cli.cohort_loading import load_cohort_with_warnings
from attune.cli.commands.explain import AtlasNamesOption, AtlasOption, open_atlas
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout
from attune.cli.runtime import open_runtime
from attune.progress import ignore_progress
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file
from attune.utils.text import format_count
from attune.workflows.checkpoints import delete_checkpoint_on_success, get_checkpoint_path

if TYPE_CHECKING:
    from attune.metrics.evidence import Evidence


@expand_model_options
def train(
    data: DataArgument,
    out: OutputFileOption,
    settings: "attune.TrainSettings",
    options: "attune.DataOptions",
    voxel_size: VoxelSizeOption = None,
    tasks: TasksOption = None,
    folds: Annotated[
        int | None,
        typer.Option(min=2, max=20, help="Also cross-validate by participant, with this many folds."),
    ] = None,
    priors: Annotated[
        bool | None,
        typer.Option(
            help="Train a baseline, then a model whose attention follows the baseline's class maps "
            "(default: with compact, if the disease is focal)."
        ),
    ] = None,
    prior_weight: Annotated[
        float | None,
        typer.Option(min=0, max=1000, help="λ, the weight of the prior loss (default: the preset's)."),
    ] = None,
    attention: Annotated[
        bool | None, typer.Option(help="Class-wise attention (default: with priors or unet).")
    ] = None,
    genesis: Annotated[Path | None, typer.Option(help="A Models Genesis file that initializes unet.")] = None,
    atlas: AtlasOption = None,
    atlas_names: AtlasNamesOption = None,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Train a model on a labeled cohort. A neural preset resumes after an interruption.

    Example: attune train study/source --out base.attune
    """
    from attune.presets.registry import get_preset, get_preset_recipe
    from attune.training.distributed import is_main_process, join_process_group
    from attune.workflows import train as workflow
    from attune.workflows.adapt import cache_source_fit
    from attune.workflows.cross_validation import check_fold_count, cross_validate
    from attune.workflows.evaluate import evaluate

    check_output_file(out, FileKind.MODEL, [data, options.table, genesis, atlas, atlas_names])
    settings = settings.replace(
        tasks=tasks or None, attention=attention, priors=priors, prior_weight=prior_weight
    )
    if get_preset(settings.preset).trainer != "gradient" and (
        settings.epochs or settings.batch_size or settings.learning_rate
    ):
        print_stderr(f"--epochs, --batch-size and --learning-rate do not apply to preset {settings.preset}.")
    recipe, checkpoint = get_preset_recipe(settings.preset, voxel_size), get_checkpoint_path(out)
    regions = open_atlas(atlas, atlas_names, recipe)
    with open_runtime(device, checkpoint) as runtime, join_process_group(runtime.device):
        cohort = load_cohort_with_warnings(
            data, recipe, options, runtime.progress, labels=True, device=device
        )
        if folds:
            check_fold_count(folds, cohort.select_labeled())
        model = workflow.train(cohort, settings, runtime, genesis=genesis, atlas=regions)
        if is_main_process():
            with delete_checkpoint_on_success(checkpoint):
                model.save(out)
            if model.manifest.learned:
                cache_source_fit(model, cohort, runtime)
        cross_validation = (
            cross_validate(cohort, settings, folds, runtime, genesis=genesis) if folds else None
        )
    if is_main_process():
        # `evaluate` leaves out the training split, so this scores the validation split.
        evidence = evaluate(model, cohort, replace(runtime, progress=ignore_progress)).evidence
        _print_result(model, out, evidence, cross_validation, as_json=as_json)


def _warn_not_learned(metrics: dict[str, float]) -> None:
    scans = format_count(round(metrics["validation_scans"]), "validation scan")
    if "mean_absolute_error" in metrics:
        result = f"estimates for {scans} are not significantly correlated with the labels"
    else:
        result = f"balanced accuracy of {metrics['balanced_accuracy']:.0%} on {scans} is not significantly above chance"
    print_stderr(
        f"The model did not learn: its {result}. "
        "It is saved, but `adapt` and `round start` refuse it. Check the labels, or add scans or epochs."
    )


def _print_result(
    model: "attune.Bundle",
    out: Path,
    evidence: "Evidence",
    cross_validation: "Evidence | None",
    *,
    as_json: bool,
) -> None:
    from attune.cli.commands.responses import TrainResponse
    from attune.cli.evidence_output import print_evidence

    manifest = model.manifest
    if not manifest.learned:
        _warn_not_learned(manifest.metrics)
    response = TrainResponse(
        out=out,
        model=model.id,
        classes=manifest.classes,
        control_class=manifest.control_class,
        tasks=tuple(task.name for task in manifest.tasks),
        train_scans=manifest.lineage[-1].scans,
        attention=manifest.architecture.attention,
        priors=manifest.priors,
        learned=manifest.learned,
        metrics=manifest.metrics,
        target=manifest.target.name if manifest.target else None,
        evidence=evidence,
        cross_validation=cross_validation,
    )
    if as_json:
        print_json(response)
        return
    print_stdout(f"Validation on {format_count(evidence.participants, 'held-out participant')}:")
    print_evidence(evidence.replace(subgroups=()) if cross_validation else evidence, manifest.metrics)
    if cross_validation:
        print_stdout(f"\nCross-validation on {cross_validation.participants} participants:")
        print_evidence(cross_validation, {})
    if response.target:
        print_stdout(f"Target: {response.target}.")
    else:
        control_class = manifest.control_class or "not known (--control-class names it)"
        print_stdout(f"Classes: {', '.join(manifest.classes)}. Control class: {control_class}.")
    print_stdout(
        f"Trained model {model.id} on {response.train_scans} scans with preset {manifest.architecture.preset}. "
        f"Wrote {out}."
    )
