"""The `finetune` command."""

from typing import Annotated

import typer

import attune
from attune.cli.arguments import DataArgument, DeviceOption, ModelArgument, OutputFileOption
from attune.cli.cohort_loading import load_cohort_for_model
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stdout, print_table
from attune.cli.runtime import open_runtime
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file


@expand_model_options
def finetune(
    model: ModelArgument,
    data: DataArgument,
    by: Annotated[str, typer.Option(metavar="COLUMN", help="age, sex, or any column of the table.")],
    out: OutputFileOption,
    options: "attune.DataOptions",
    edges: Annotated[
        list[float] | None,
        typer.Option("--edge", help="A boundary between two age bands; repeat for more (default: tertiles)."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of the batches.")] = 0,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune one model for each subgroup of a labeled cohort. `predict` selects each scan's model.

    Example: attune finetune base.attune study/source --by age --out by-age.attune
    """
    from attune.cli.commands.responses import FinetuneResponse
    from attune.workflows import finetune as workflow

    check_output_file(out, FileKind.MODEL, [model, data, options.table])
    base = attune.Bundle.load(model)
    with open_runtime(device) as runtime:
        cohort = load_cohort_for_model(base, data, options, runtime.progress, labels=True, device=device)
        tuned, results = workflow.finetune(base, cohort, by, runtime, edges=edges or (), seed=seed)
    tuned.save(out)
    if as_json:
        print_json(FinetuneResponse(out=out, model=tuned.id, groups=tuple(results)))
        return
    rows = []
    for result in results:
        accuracies = (
            None if value is None else f"{value:.1%}"
            for value in (result.base, result.finetuned, result.alone)
        )
        rows.append(
            (result.name, result.scans, result.held_out, "own" if result.has_model else "base", *accuracies)
        )
    print_table(["Group", "Scans", "Held out", "Model", "Base", "Fine-tuned", "Trained alone"], rows)
    print_stdout(f"Balanced accuracy on held-out scans, where these include two classes. Wrote {out}.")
