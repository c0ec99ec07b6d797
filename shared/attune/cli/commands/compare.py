"""The `compare` command."""

from pathlib import Path
from typing import Annotated

import typer

import attune
from attune.cli import cohort_options
from attune.cli.arguments import DeviceOption, TasksOption, VoxelSizeOption
from attune.cli.cohort_loading import load_cohort_with_warnings
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, show_progress


@expand_model_options
def compare(
    source: Annotated[Path, typer.Option(help="The labeled cohort to train on.")],
    site: Annotated[Path, typer.Option(help="A labeled cohort from another scanner, to score on.")],
    settings: "attune.TrainSettings",
    options: "attune.DataOptions",
    site_options: "cohort_options.SiteOptions",
    source_options: "cohort_options.SourceOptions",
    tuning_options: "cohort_options.TuningOptions",
    methods: Annotated[
        list[str] | None, typer.Option("--method", help="A method to run; repeat for more (default: all).")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="The method from which differences are measured (default: the first).")
    ] = None,
    folds: Annotated[int, typer.Option(min=2, max=20, help="Folds of the site, by participant.")] = 5,
    tune_on: Annotated[
        Path | None, typer.Option(help="Another labeled site, on which each baseline's setting is selected.")
    ] = None,
    voxel_size: VoxelSizeOption = None,
    tasks: TasksOption = None,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Score the default method and the baselines by cross-validation on a site.

    Example: attune compare --source study/source --site study/north-test --method SrcOnly --method Attune
    """
    from attune.cli.analysis_responses import ComparisonResponse
    from attune.cli.evidence_output import print_comparison_results
    from attune.imaging.dataset.records import PreparedCohort
    from attune.presets.registry import get_preset_recipe
    from attune.training.tuning import tune_process

    def load_cohort(data: Path, data_options: "attune.DataOptions") -> PreparedCohort:
        return load_cohort_with_warnings(data, recipe, data_options, progress, labels=True, device=device)

    tune_process()
    recipe = get_preset_recipe(settings.preset, voxel_size)
    with show_progress() as progress:
        results = attune.compare(
            load_cohort(source, cohort_options.apply_overrides(options, source_options)),
            load_cohort(site, cohort_options.apply_overrides(options, site_options)),
            settings.replace(tasks=tasks or None),
            methods=methods,
            reference=reference,
            folds=folds,
            tune_on=load_cohort(tune_on, cohort_options.apply_overrides(options, tuning_options))
            if tune_on
            else None,
            device=device,
            progress=progress,
        )
    if as_json:
        print_json([ComparisonResponse.model_validate(result, from_attributes=True) for result in results])
    else:
        print_comparison_results(results)
