"""The `tsne` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import attune
from attune.cli import cohort_options
from attune.cli.arguments import DeviceOption, OutputFileOption, SourceOption
from attune.cli.cohort_loading import load_cohort_for_model, load_cohort_with_warnings
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stdout, print_table
from attune.cli.runtime import open_runtime
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file


def _assign_names(paths: Sequence[Path]) -> dict[str, Path]:
    """Use the last path component, or the absolute paths if that is ambiguous or equal to `source`."""
    by_name = {path.resolve().name: path for path in paths}
    is_unique = len(by_name.keys() - {"source"}) == len(paths)
    return by_name if is_unique else {str(path.absolute()): path for path in paths}


@expand_model_options
def tsne(
    models: Annotated[
        list[Path], typer.Argument(help="Base models, such as one with priors and one without.")
    ],
    source: SourceOption,
    sites: Annotated[list[Path], typer.Option("--site", help="A site's cohort; repeat for more.")],
    out: OutputFileOption,
    options: "attune.DataOptions",
    site_options: "cohort_options.SiteOptions",
    source_options: "cohort_options.SourceOptions",
    adapt: Annotated[bool, typer.Option(help="Also adapt each model to each site, and plot that.")] = True,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of the sample and the layout.")] = 0,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Plot features by site and class, before and after adaptation, for scans on this machine.

    Example: attune tsne plain.attune priors.attune --source study/source --site study/north --out tsne.html
    """
    from attune.bundle.serialization import Bundle
    from attune.cli.analysis_responses import TsneResponse, TsneViewResponse
    from attune.workflows.tsne import TsneCohorts, plot_tsne

    def load_cohorts(model: Bundle) -> TsneCohorts:
        recipe, progress = model.manifest.recipe, runtime.progress
        return TsneCohorts(
            load_cohort_for_model(model, source, source_data, progress, labels=True, device=device),
            {
                name: load_cohort_with_warnings(path, recipe, site_data, progress, labels=True, device=device)
                for name, path in _assign_names(sites).items()
            },
        )

    check_output_file(out, FileKind.PAGE, [*models, source, *sites])
    source_data = cohort_options.apply_overrides(options, source_options)
    site_data = cohort_options.apply_overrides(options, site_options)
    bundles = {name: Bundle.load(path) for name, path in _assign_names(models).items()}
    with open_runtime(device) as runtime:
        views = plot_tsne(bundles, load_cohorts, out, runtime, include_adapted=adapt, seed=seed)
    rows = [
        TsneViewResponse(
            model=view.model_name,
            priors=view.has_priors,
            adaptation=view.stage,
            same_site=round(by_site.observed, 3) if (by_site := view.agreement["site"]) else None,
            same_class=round(by_class.observed, 3) if (by_class := view.agreement["class"]) else None,
        )
        for view in views
    ]
    if as_json:
        print_json(TsneResponse(out=out, views=rows))
    else:
        header = ["Model", "Priors", "Adaptation", "Same site", "Same class"]
        print_table(header, [list(dict(row).values()) for row in rows])
        print_stdout(f"Wrote {out}.")
