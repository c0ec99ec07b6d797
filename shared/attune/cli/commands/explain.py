"""The `explain` and `priors` commands. `attune-site explain` shares `report_explanations`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import attune
from attune.cli.arguments import DataArgument, DeviceOption, ModelArgument, OutputDirectoryOption
from attune.cli.cohort_loading import load_cohort_for_model
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout
from attune.cli.runtime import open_runtime
from attune.errors import ArgumentError
from attune.utils.output_paths import check_directory_empty
from attune.utils.text import format_count

if TYPE_CHECKING:
    from attune.bundle.serialization import Bundle
    from attune.explain.atlas import Atlas
    from attune.schema.recipe import Recipe

AtlasOption = Annotated[
    Path | None, typer.Option("--atlas", metavar="NIFTI", help="Numbered regions in MNI space, to score.")
]
AtlasNamesOption = Annotated[
    Path | None,
    typer.Option("--atlas-names", help="The regions' names (default: the table beside the atlas)."),
]
NeurologicalFlag = Annotated[
    bool, typer.Option("--neurological", help="Show the patient's left on the left (default: on the right).")
]


def open_atlas(path: Path | None, names_path: Path | None, recipe: "Recipe") -> "Atlas | None":
    from attune.explain.atlas import read_atlas

    if names_path and not path:
        raise ArgumentError("--atlas-names needs --atlas.")
    atlas = read_atlas(path, recipe, names_path) if path else None
    if atlas and not atlas.has_names:
        print_stderr(f"No names were found for the regions of {path}. Give their table with --atlas-names.")
    return atlas


def report_explanations(
    model: "Bundle",
    data: Path,
    out: Path,
    options: "attune.DataOptions",
    *,
    atlas: Path | None = None,
    atlas_names: Path | None = None,
    neurological: bool = False,
    as_json: bool,
    cache: Path | None = None,
    device: str = "auto",
) -> None:
    from attune.cli.analysis_responses import ExplainResponse
    from attune.workflows import explain as workflow

    check_directory_empty(out)
    regions = open_atlas(atlas, atlas_names, model.manifest.recipe)
    with open_runtime(device) as runtime:
        cohort = load_cohort_for_model(
            model, data, options, runtime.progress, labels=False, cache=cache, device=device
        )
        predictions = workflow.explain(
            model,
            cohort,
            out,
            runtime,
            atlas=regions,
            orientation="neurological" if neurological else "radiological",
        )
    table = out / workflow.REGIONS_FILE_NAME if regions or model.manifest.regions else None
    page = out / workflow.INDEX_FILE_NAME
    for warning in predictions.warnings:
        print_stderr(warning)
    if not table:
        print_stderr("The model has no atlas. Give one with --atlas, for named regions and regional scores.")
    rejected_count = len(predictions.rows) - len(cohort)
    if as_json:
        print_json(
            ExplainResponse(
                out=out,
                model=model.id,
                scans=len(cohort),
                page=page,
                regions=table,
                rejected=rejected_count,
                warnings=predictions.warnings,
            )
        )
    else:
        left_out = f", and left out {rejected_count}" if rejected_count else ""
        print_stdout(f"Explained {format_count(len(cohort), 'scan')}{left_out}. Open {page}")


@expand_model_options
def explain(
    model: ModelArgument,
    data: DataArgument,
    out: OutputDirectoryOption,
    options: "attune.DataOptions",
    atlas: AtlasOption = None,
    atlas_names: AtlasNamesOption = None,
    neurological: NeurologicalFlag = False,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Explain each prediction with maps, regional scores and a page.

    Example: attune explain north.attune study/north-test --out why --atlas cerebra/atlas.nii.gz
    """
    from attune.bundle.serialization import Bundle

    report_explanations(
        Bundle.load(model),
        data,
        out,
        options,
        atlas=atlas,
        atlas_names=atlas_names,
        neurological=neurological,
        as_json=as_json,
        device=device,
    )


def priors(model: ModelArgument, out: OutputDirectoryOption, as_json: JsonFlag = False) -> None:
    """Export the class priors of a model trained with them, as NIfTI in MNI space.

    Example: attune priors base.attune --out priors
    """
    from attune.bundle.serialization import Bundle
    from attune.cli.analysis_responses import PriorsResponse
    from attune.workflows.prior_io import export_priors

    files = export_priors(Bundle.load(model), out)
    if as_json:
        print_json(PriorsResponse(out=out, priors=files))
    else:
        print_stdout(f"Wrote the priors of {', '.join(files)} to {out}.")
