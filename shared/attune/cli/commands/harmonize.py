"""The `harmonize` command."""

from pathlib import Path
from typing import Annotated

import typer

import attune
from attune.cli import cohort_options
from attune.cli.arguments import DataArgument, DeviceOption, OutputDirectoryOption
from attune.cli.cohort_loading import load_cohort_with_warnings
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout, show_progress
from attune.errors import ArgumentError
from attune.utils.output_paths import check_directory_empty
from attune.utils.text import format_count


@expand_model_options
def harmonize(
    data: DataArgument,
    out: OutputDirectoryOption,
    options: "attune.DataOptions",
    reference_options: "cohort_options.ReferenceOptions",
    reference: Annotated[
        Path | None, typer.Option(help="A cohort to map each scanner to (default: the pooled data).")
    ] = None,
    preserve: Annotated[
        list[str] | None,
        typer.Option(help="A column to preserve beside age and sex, such as diagnosis; repeat for more."),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="An adapted neural model, whose scanner correction replaces ComBat.")
    ] = None,
    voxel_size: Annotated[
        float | None, typer.Option(help="Voxel size in mm (default: 4).", min=1, max=16)
    ] = None,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Write images without their scanners' effects, as a BIDS derivative in MNI space.

    Example: attune harmonize /data/study --out /data/study-harmonized --preserve diagnosis
    """
    from attune.workflows import harmonize as workflow

    if model and (reference or preserve or voxel_size):
        raise ArgumentError(
            "--reference, --preserve and --voxel-size apply to ComBat. Omit them, or omit --model."
        )
    check_directory_empty(out)
    bundle, recipe = None, attune.Recipe(voxel_size=voxel_size) if voxel_size else attune.Recipe()
    if model:
        bundle = attune.Bundle.load(model)
        recipe = bundle.manifest.recipe
        workflow.load_corrections(bundle)  # fails before the scans are prepared
    with show_progress() as progress:
        cohort = load_cohort_with_warnings(data, recipe, options, progress, labels=True, device=device)
        reference_cohort = None
        if reference:
            overridden = cohort_options.apply_overrides(options, reference_options)
            reference_cohort = load_cohort_with_warnings(
                reference, recipe, overridden, progress, labels=bool(preserve), device=device
            )
        result = workflow.harmonize(
            cohort,
            out,
            reference=reference_cohort,
            model=bundle,
            preserve=preserve or (),
            progress=progress,
            device=device,
        )
    for problem in result.problems[len(cohort.problems) :]:
        print_stderr(f"{problem.subject}: {problem.message}")
    if as_json:
        print_json(result)
        return
    scanners = format_count(len({scan.scanner for scan in result.scans}), "scanner")
    print_stdout(f"Wrote {format_count(len(result.scans), 'scan')} from {scanners} to {out}.")
    if preserved := result.harmonization.preserved:
        print_stdout(f"Preserved: {', '.join(preserved)}.")
