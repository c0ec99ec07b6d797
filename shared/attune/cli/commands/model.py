"""The `model import` and `model show` commands, which work on files and need no daemon."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import attune
from attune.cli.arguments import DeviceOption, OutputFileOption, TasksOption
from attune.cli.cohort_loading import load_cohort_with_warnings
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout, show_progress
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file


def print_model(model: "attune.Bundle", *, json: bool) -> None:
    """Print a model's card."""
    from attune.reports.model_card import build_model_card, format_model_card

    card = build_model_card(model)
    if json:
        print_json(card)
    else:
        print_stdout(format_model_card(card))


def show_model(
    file: Annotated[Path, typer.Argument(help="A model bundle.")], as_json: JsonFlag = False
) -> None:
    """Show a model's id, task, training population and measured accuracy.

    Example: attune model show base.attune
    """
    print_model(attune.Bundle.load(file), json=as_json)


@expand_model_options
def import_model(
    weights: Annotated[Path, typer.Argument(help="A safetensors file, or a PyTorch state dict.")],
    preset: Annotated[str, typer.Option(help="The installed preset that builds the network.")],
    source: Annotated[Path, typer.Option(help="Labeled scans from the scanner that trained the weights.")],
    out: OutputFileOption,
    options: "attune.DataOptions",
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", help="A diagnosis; repeat for each output of the network, in order."),
    ] = None,
    objective: Annotated[
        Literal["classification", "regression"],
        typer.Option(help="With regression, the network's one output is in the unit of the label."),
    ] = "classification",
    control_class: Annotated[
        str | None, typer.Option(help="The healthy class (default: one with a usual name, such as CN).")
    ] = None,
    tasks: TasksOption = None,
    key: Annotated[
        str | None, typer.Option(help="The set of weights to read, if the file has several.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seed of the split.")] = 0,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Wrap the weights of your own network as a model, without retraining it.

    Example: attune model import net.pt --preset my-net --source study --class CN --class AD --out base.attune
    """
    from attune.workflows import import_model as workflow

    check_output_file(out, FileKind.MODEL, [weights, source, options.table])
    # Preparing the scans can take hours, so the weights are checked first.
    recipe = workflow.load_classifier(preset, weights, classes or (), objective, key)[0].recipe
    with show_progress() as progress:
        model = workflow.import_model(
            weights,
            load_cohort_with_warnings(source, recipe, options, progress, labels=True, device=device),
            preset,
            classes or (),
            objective=objective,
            control_class=control_class,
            tasks=tasks or None,
            key=key,
            seed=seed,
            progress=progress,
            device=device,
        )
    model.save(out)
    if not model.manifest.learned:
        print_stderr(
            "The network is not significantly better than chance on the source, so `adapt` and `round start` "
            "refuse it. Check the order of --class, the unit of a regression output and the preset's recipe."
        )
    print_model(model, json=as_json)
    print_stderr(f"Wrote {out}.")
