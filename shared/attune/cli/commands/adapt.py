"""The `adapt` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import attune
from attune.cli import cohort_options
from attune.cli.arguments import DeviceOption, ModelArgument, OutputFileOption, SourceOption, TasksOption
from attune.cli.cohort_loading import load_cohort_for_model
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stdout, print_table
from attune.cli.runtime import open_runtime
from attune.errors import ModelError
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file
from attune.utils.text import format_count
from attune.workflows.checkpoints import delete_checkpoint_on_success, get_checkpoint_path

if TYPE_CHECKING:
    from attune.schema.results import Acceptance

_CHECK_RESULTS = {True: "passed", False: "FAILED", None: "not checked"}


@expand_model_options
def adapt(
    model: ModelArgument,
    site: Annotated[Path, typer.Option(help="The site's cohort. Its diagnoses, if any, are not read.")],
    source: SourceOption,
    out: OutputFileOption,
    settings: "attune.AdaptSettings",
    options: "attune.DataOptions",
    site_options: "cohort_options.SiteOptions",
    source_options: "cohort_options.SourceOptions",
    tasks: TasksOption = None,
    prevalence: Annotated[
        tuple[float, float] | None,
        typer.Option(help="Lowest and highest plausible fraction of patients, 0 to 1."),
    ] = None,
    force: Annotated[
        bool, typer.Option(help="Accept a base model at chance, and write a model that fails acceptance.")
    ] = False,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Adapt a model to a site whose scans are on this machine.

    Example: attune adapt base.attune --site study/north --source study/source --out north.attune
    """
    from attune.cli.commands.responses import AdaptResponse
    from attune.workflows import adapt as workflow
    from attune.workflows import preflight

    check_output_file(out, FileKind.MODEL, [model, site, source])
    base, settings = attune.Bundle.load(model), settings.replace(tasks=tasks or None)
    # These checks need no cohort, so they fail before any scan is prepared.
    try:
        preflight.check_base_model(base, settings, allow_unlearned=force)
    except preflight.UnlearnedModelError as error:
        raise ModelError(f"{error} To adapt it anyway, pass --force.") from error
    preflight.check_prevalence(base, settings, prevalence)
    with (
        open_runtime(device, get_checkpoint_path(out)) as runtime,
        delete_checkpoint_on_success(runtime.checkpoint),
    ):
        source_cohort = load_cohort_for_model(
            base,
            source,
            cohort_options.apply_overrides(options, source_options),
            runtime.progress,
            labels=True,
            device=device,
        )
        preflight.check_round_inputs(base, source_cohort, settings, allow_unlearned=force)
        site_cohort = load_cohort_for_model(
            base,
            site,
            cohort_options.apply_overrides(options, site_options),
            runtime.progress,
            labels=False,
            device=device,
        )
        adapted = workflow.adapt(
            base, site_cohort, source_cohort, settings, runtime, prevalence=prevalence, allow_unlearned=force
        )
    acceptance = adapted.manifest.acceptance
    assert acceptance is not None
    if not (preflight.is_model_usable(adapted) or force):
        raise ModelError(
            f"The adapted model was not accepted: {acceptance.reasons}. Keep {model}, or pass --force."
        )
    adapted.save(out)
    control_class = adapted.manifest.control_class
    if as_json:
        print_json(
            AdaptResponse(
                out=out,
                model=adapted.id,
                base=base.id,
                control_class=control_class,
                acceptance=acceptance,
                scanners={fit.name: fit.acceptance for fit in adapted.manifest.scanners},
            )
        )
        return
    scanners = adapted.manifest.scanners
    for fit in scanners:
        if len(scanners) > 1 or not fit.detected:
            outcome = "accepted" if fit.acceptance.accepted else "NOT accepted, so its scans get no result"
            origin = ", detected from the images" if fit.detected else ""
            print_stdout(
                f"Scanner {fit.name} ({format_count(fit.participants, 'participant')}{origin}): {outcome}."
            )
        _print_acceptance(fit.acceptance)
    control_text = f"Control class: {control_class or 'not known'}. " if adapted.manifest.classes else ""
    print_stdout(f"{control_text}Wrote {out}.")


def _print_acceptance(acceptance: "Acceptance") -> None:
    rows = [
        (
            check.name,
            None if check.value is None else f"{check.value:.2f}",
            f"{check.limit:.2f}",
            _CHECK_RESULTS[check.passed],
        )
        for check in acceptance.checks
    ]
    print_table(["Check", "Value", "Limit", "Result"], rows)
    if estimate := acceptance.estimated_accuracy:
        print_stdout(
            f"Balanced accuracy, estimated without labels: {estimate.value:.0%} "
            f"(90% interval {estimate.low:.0%} to {estimate.high:.0%})."
        )
