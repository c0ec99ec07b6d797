"""The `predict` and `evaluate` commands. `attune-site` shares the `report_*` functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import attune
from attune.cli.arguments import (
    DataArgument,
    DeviceOption,
    LabelMapOption,
    ModelArgument,
    OnlyLabelsOption,
    OutputFileOption,
    PageOption,
)
from attune.cli.cohort_loading import load_cohort_for_model, print_cohort_problems
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout
from attune.cli.runtime import open_runtime
from attune.errors import ArgumentError
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file
from attune.utils.text import format_count

if TYPE_CHECKING:
    from attune.cli.commands.responses import PredictResponse
    from attune.cohort.records import Cohort
    from attune.imaging.dataset.records import PreparedCohort
    from attune.workflows.evaluate import Evaluation
    from attune.workflows.predict import Predictions


def report_predictions(
    model: "attune.Bundle",
    data: Path,
    cohort: "Cohort",
    out: Path,
    *,
    as_json: bool,
    cache: Path | None = None,
    device: str = "auto",
) -> tuple["Predictions", "PreparedCohort"]:
    """Predict for the `cohort` in `data`, write the CSV to `out`, and print the warnings and a summary."""
    from attune.cli.commands.responses import PredictResponse
    from attune.imaging.dataset.builder import prepare_cohort, require_scans
    from attune.workflows import predict as workflow

    with open_runtime(device) as runtime:
        prepared = prepare_cohort(
            cohort, model.manifest.recipe, cache=cache, device=device, progress=runtime.progress
        )
        print_cohort_problems(require_scans(prepared, data).problems)
        predictions = workflow.predict(model, prepared, runtime)
    predictions.save(out)
    print_prediction_summary(PredictResponse.from_predictions(out, predictions), as_json=as_json)
    return predictions, prepared


def load_prediction_cohort(data: Path, out: Path, options: "attune.DataOptions") -> "Cohort":
    """Check that `out` may be written, and list the scans in `data`."""
    from attune.cohort.loader import load_scans

    check_output_file(out, FileKind.PREDICTIONS, [data, options.table])
    return load_scans(data, options, labels=False)


def print_prediction_summary(response: "PredictResponse", *, as_json: bool) -> None:
    for warning in response.warnings:
        print_stderr(warning)
    if as_json:
        print_json(response)
    else:
        rejected = f" Rejected scans, each with a row that gives the reason: {response.rejected}."
        written = f"Wrote {format_count(response.scans, 'prediction')} to {response.out}."
        print_stdout(written + rejected if response.rejected else written)


def _parse_label_map(pairs: Sequence[str]) -> dict[str, str]:
    label_map: dict[str, str] = {}
    for pair in pairs:
        old, _, new = (part.strip().upper() for part in pair.rpartition("="))
        if not (old and new) or label_map.setdefault(old, new) != new:
            raise ArgumentError(f"--map-label must be OLD=NEW, with one NEW for each OLD, got {pair!r}.")
    return label_map


def report_evaluation(
    model: "attune.Bundle",
    data: Path,
    options: "attune.DataOptions",
    *,
    as_json: bool,
    cache: Path | None = None,
    device: str = "auto",
    out: Path | None = None,
    against: "attune.Bundle | None" = None,
    label_map: Sequence[str] | None = None,
    only_labels: Sequence[str] | None = None,
) -> "Evaluation":
    """Evaluate `model` on `data`, print the warnings and the metrics, and write the page `out` if given."""
    from attune.cli.commands.responses import EvaluateResponse
    from attune.cli.evidence_output import print_evidence
    from attune.workflows import evaluate as workflow

    new_labels = _parse_label_map(label_map or ())
    if out:
        check_output_file(out, FileKind.PAGE, [data, options.table])
    with open_runtime(device) as runtime:
        cohort = load_cohort_for_model(
            model, data, options, runtime.progress, labels=True, cache=cache, device=device
        )
        evaluation = workflow.evaluate(
            model, cohort, runtime, against=against, label_map=new_labels, only_labels=only_labels or ()
        )
    if out:
        evaluation.save(out)
    for warning in evaluation.warnings:
        print_stderr(warning)
    if as_json:
        details = {"evidence": evaluation.evidence, "comparison": evaluation.comparison, "out": out}
        print_json(EvaluateResponse.model_validate(evaluation.metrics | details))
    else:
        print_evidence(evaluation.evidence, evaluation.metrics, evaluation.comparison)
        if out:
            print_stdout(f"Wrote {out}.")
    return evaluation


@expand_model_options
def predict(
    model: ModelArgument,
    data: DataArgument,
    out: OutputFileOption,
    options: "attune.DataOptions",
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Write each scan's diagnosis and probabilities, or its estimate and interval, as CSV.

    Example: attune predict north.attune study/north-test --out predictions.csv
    """
    bundle, cohort = attune.Bundle.load(model), load_prediction_cohort(data, out, options)
    report_predictions(bundle, data, cohort, out, as_json=as_json, device=device)


@expand_model_options
def evaluate(
    model: ModelArgument,
    data: DataArgument,
    options: "attune.DataOptions",
    out: PageOption = None,
    against: Annotated[
        Path | None, typer.Option(help="Another model for the same task, to compare with on the same scans.")
    ] = None,
    label_map: LabelMapOption = None,
    only_labels: OnlyLabelsOption = None,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Score a model on scans whose labels are known, with 95% intervals and results by subgroup.

    Example: attune evaluate north.attune study/north-test --against base.attune --out north.html
    """
    report_evaluation(
        attune.Bundle.load(model),
        data,
        options,
        as_json=as_json,
        device=device,
        out=out,
        against=attune.Bundle.load(against) if against else None,
        label_map=label_map,
        only_labels=only_labels,
    )
