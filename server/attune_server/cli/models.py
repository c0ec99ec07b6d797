"""`attune model`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import attune
from attune.cli.commands.model import import_model, print_model
from attune.cli.model_options import create_command_group
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout, print_table
from attune.utils.output_detection import FileKind, detect_file_kind
from attune_server.cli.options import DEFAULT_HOME, HomeOption, open_context

app = create_command_group("Import, list, inspect and export models.")
ModelArgument = Annotated[str, typer.Argument(help="A model's id, or a site's name for its latest model.")]


@app.command("list")
def list_models(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Show the base models, and the models that each site adapted from them.

    Example: attune model list
    """
    from attune_server.rounds import model_catalog

    models = model_catalog.list_models(open_context(home))
    if as_json:
        print_json(models)
        return
    rows = [
        (
            model.id,
            model.name,
            model.task and model.task.description,
            model.kind,
            model.site,
            model.round,
            f"{model.time:%Y-%m-%d}",
        )
        for model in models
    ]
    print_table(["Model", "Name", "Task", "Kind", "Site", "Round", "Date"], rows)
    for model in models:
        if isinstance(model, model_catalog.SiteModelEntry):
            for copy_id in model.copies:
                print_stdout(
                    f"Model {copy_id} is an exported copy of {model.id}, without the site's own fit."
                )


app.command("import")(import_model)


@app.command("show")
def show_model(
    model: Annotated[str, typer.Argument(help="A model file, a model's id, or a site's name.")],
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show the card of a model file, or the base model, job and settings of a model from a round.

    Example: attune model show base.attune
    """
    path = Path(model)
    if (
        "/" in model
        or path.suffix == ".attune"
        or (path.is_file() and detect_file_kind(path) is FileKind.MODEL)
    ):
        print_model(attune.Bundle.load(path), json=as_json)
        return
    from attune_server.rounds import model_catalog

    entry = model_catalog.get_model(open_context(home), model)
    if isinstance(entry, model_catalog.SiteModelEntry) and model in entry.copies:
        print_stderr(f"Model {model} is an exported copy of model {entry.id}, which is shown here.")
    if as_json:
        print_json(entry)
        return
    for key, value in entry.model_dump(mode="json").items():
        print_stdout(f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")


@app.command("export")
def export_model(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The bundle to write.")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Write a model as a bundle. For a site's model it is a copy, without what the site fitted itself.

    Example: attune model export st-marys --out st-marys.attune
    """
    from attune_server.rounds import model_catalog

    entry, bundle_id = model_catalog.export_model(open_context(home), model, out.absolute())
    if entry.site is None:
        print_stdout(f"Wrote model {bundle_id} to {out}.")
        return
    print_stdout(f"Wrote model {bundle_id} to {out}. It is a copy of model {entry.id} at {entry.site}.")
    print_stdout("It lacks the scanner corrections and calibration that stay at the site, so its id differs.")
