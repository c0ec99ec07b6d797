"""`models`, `model show`, `activate` and `rollback`. None needs the daemon."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attune.cli.daemon_output import format_timestamp
from attune.cli.output import JsonFlag, print_json, print_stdout, print_table
from attune.utils.text import format_count
from attune_site.cli.options import DEFAULT_HOME, HomeOption
from attune_site.state_directory import SiteDirectory

if TYPE_CHECKING:
    from attune_site.model_index import ModelResponse


def print_model_status(model: "ModelResponse") -> None:
    """Print an active or pending model, with a line for each scanner."""
    label = f"{model.name}{', default' if model.default else ''}; {model.task.description}"
    print_stdout(f"{model.state.capitalize()} model: {model.id} ({label}; {model.time:%Y-%m-%d})")
    drifted_names = {name for name, drift in model.scanner_drift.items() if drift.detected}
    for scanner in model.scanners:
        acceptance, estimate = scanner.acceptance, scanner.acceptance.estimated_accuracy
        facts = [
            format_count(scanner.participants, "participant"),
            "accepted" if acceptance.accepted else f"not accepted ({acceptance.reasons})",
            f"estimated accuracy {estimate.value:.2f}" if estimate else None,
            "drift detected" if scanner.name in drifted_names else None,
        ]
        print_stdout(f"  Scanner {scanner.name}: {', '.join(filter(None, facts))}")
    if model.scanners and drifted_names - {scanner.name for scanner in model.scanners}:
        print_stdout("  Other scanners: drift detected")
    if model.state == "pending":
        print_stdout(f"  Run `attune-site activate {model.name}` to use it.")


def list_models(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """List this site's models, each with its name, task, round and date.

    Example: attune-site models --json
    """
    from attune_site import model_overview

    models = model_overview.list_models(SiteDirectory.open(home))
    if as_json:
        print_json([model.model_dump(mode="json") for model in models])
        return
    rows = [
        (
            model.name,
            model.id,
            model.task.description,
            model.state,
            f"{model.estimated_accuracy.value:.2f}" if model.estimated_accuracy else None,
            model.job.round,
            format_timestamp(model.time),
        )
        for model in models
    ]
    print_table(["Name", "Model", "Predicts", "State", "Estimated accuracy", "Round", "Time (UTC)"], rows)
    for model in models:
        if model.state in ("active", "pending"):
            print_model_status(model)


def show_model(
    reference: Annotated[
        str | None, typer.Argument(metavar="[NAME|ID|FILE]", help="Default: the default model.")
    ] = None,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show a model's task, training population, accuracy and history.

    Example: attune-site model show ad-cn
    """
    from attune.bundle.serialization import Bundle
    from attune.cli.commands.model import print_model
    from attune_site.model_registry import ModelRegistry

    if reference and Path(reference).is_file():
        print_model(Bundle.load(reference), json=as_json)
    else:
        print_model(ModelRegistry(SiteDirectory.open(home)).load_active_model(reference), json=as_json)


def activate_model(
    reference: Annotated[str, typer.Argument(metavar="NAME|ID", help="A name selects its pending model.")],
    as_default: Annotated[
        bool, typer.Option("--default", help="Use this name when --model is not given.")
    ] = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Activate a model that awaits approval, or choose the default name.

    Example: attune-site activate ad-cn
    """
    from attune_site.model_registry import ModelRegistry

    record = ModelRegistry(SiteDirectory.open(home)).activate_model(reference, as_default=as_default)
    print_stdout(f"Model {record.id} is now active as {record.name}{', the default' if as_default else ''}.")


def roll_back_model(
    reference: Annotated[
        str | None, typer.Argument(metavar="[NAME|ID]", help="A name selects its previously active model.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Activate an earlier model. Without an argument, roll back the default name.

    Example: attune-site rollback
    """
    from attune_site.model_registry import ModelRegistry

    print_stdout(f"Model {ModelRegistry(SiteDirectory.open(home)).roll_back(reference)} is now active.")
