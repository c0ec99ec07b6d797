"""The `preprocess` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import attune
from attune.cli.arguments import DeviceOption
from attune.cli.commands.check import DATA_HELP, print_problems
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stdout, show_progress
from attune.utils.text import format_count


@expand_model_options
def preprocess(
    data: Annotated[Path, typer.Argument(help=DATA_HELP)],
    out: Annotated[Path, typer.Option(help="Directory for the BIDS derivative. A second run updates it.")],
    options: "attune.DataOptions",
    voxel_size: Annotated[
        float, typer.Option(help="Voxel size in mm, at most the model's.", min=1, max=16)
    ] = 4,
    grid: Annotated[
        Literal["mni2009c", "mni152"], typer.Option(help="Bounding box of the output in MNI space.")
    ] = "mni2009c",
    device: DeviceOption = "auto",
    json: JsonFlag = False,
) -> None:
    """Extract each brain, correct its bias field, align it to MNI space and run quality control.

    Other commands preprocess scans automatically; use this one to inspect or keep the results.

    Example: attune preprocess /data/study --out /data/study-mni --voxel-size 2
    """
    from attune.schema.recipe import Recipe
    from attune.workflows import preprocess as workflow

    recipe = Recipe(grid=grid, voxel_size=voxel_size)
    with show_progress() as progress:
        derivative = workflow.preprocess(data, out, recipe, options, device=device, progress=progress)
    if json:
        print_json(workflow.build_preprocess_response(out, derivative))
        return
    cohort = derivative.cohort
    scan_count = format_count(len(cohort), "scan")
    print_stdout(f"Wrote {scan_count} to {out}; quality control rejected {len(cohort.rejected)}.")
    print_stdout(f"Quality report: {derivative.report}")
    print_problems(cohort.problems)
