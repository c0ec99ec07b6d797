"""Commands on this site's scans. None needs the daemon, and only `evaluate --share` needs the network."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import attune
from attune.cli.arguments import (
    LabelMapOption,
    OnlyLabelsOption,
    OutputDirectoryOption,
    OutputFileOption,
    PageOption,
)
from attune.cli.cohort_loading import print_cohort_problems
from attune.cli.commands.check import report_cohort
from attune.cli.commands.explain import AtlasNamesOption, AtlasOption, NeurologicalFlag, report_explanations
from attune.cli.commands.predict import (
    load_prediction_cohort,
    print_prediction_summary,
    report_evaluation,
    report_predictions,
)
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_stderr
from attune_site.cli.options import DEFAULT_HOME, DataArgument, DeviceOption, HomeOption, ModelOption
from attune_site.state_directory import SiteDirectory


@expand_model_options
def check_data(
    data: DataArgument = None,
    *,
    options: "attune.DataOptions",
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show how Attune reads the data, and what it excludes and why.

    Example: attune-site check
    """
    from attune_site.config import load_site_config
    from attune_site.inference.service import resolve_own_data
    from attune_site.privacy.tombstones import guard_scan_access

    site = SiteDirectory.at(home)
    if data is None:
        data, options = resolve_own_data(load_site_config(SiteDirectory.open(home)), options)
    with guard_scan_access(site) if site.is_set_up() else nullcontext():
        report_cohort(data, options, json=as_json)


@expand_model_options
def predict_scans(
    data: DataArgument = None,
    *,
    out: OutputFileOption,
    model: ModelOption = None,
    device: DeviceOption = None,
    options: "attune.DataOptions",
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Write each scan's prediction as CSV, using this site's model.

    Example: attune-site predict /srv/mri/new --out predictions.csv
    """
    from attune.workflows.prediction_table import write_predictions
    from attune_site.inference.daemon_prediction import request_prediction
    from attune_site.inference.service import monitor_drift, resolve_inference_inputs
    from attune_site.privacy.tombstones import guard_scan_access
    from attune_site.storage.output_index import OutputIndex

    site = SiteDirectory.open(home)
    inputs = resolve_inference_inputs(site, data, options, reference=model, device=device)
    with guard_scan_access(site):
        OutputIndex(site).add_path(out)
        cohort = load_prediction_cohort(inputs.data, out, inputs.options)
        if result := request_prediction(site, inputs, cohort, out):
            print_cohort_problems(result.problems)
            write_predictions(out, inputs.model.manifest.classes, inputs.model.id, result.rows)
            print_prediction_summary(result.summary, as_json=as_json)
            advice = result.advice
        else:
            predictions, prepared = report_predictions(
                inputs.model,
                inputs.data,
                cohort,
                out,
                as_json=as_json,
                cache=site.cache_directory,
                device=inputs.device,
            )
            advice = monitor_drift(site, inputs.model, prepared, predictions)
    if advice:
        print_stderr(advice)


@expand_model_options
def explain_scans(
    data: DataArgument = None,
    *,
    out: OutputDirectoryOption,
    model: ModelOption = None,
    atlas: AtlasOption = None,
    atlas_names: AtlasNamesOption = None,
    neurological: NeurologicalFlag = False,
    device: DeviceOption = None,
    options: "attune.DataOptions",
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Explain this site's predictions: attribution maps, regional scores and a page for each scan.

    Example: attune-site explain /srv/mri/new --out why
    """
    from attune_site.inference.service import resolve_inference_inputs
    from attune_site.privacy.tombstones import guard_scan_access
    from attune_site.storage.output_index import OutputIndex

    site = SiteDirectory.open(home)
    inputs = resolve_inference_inputs(site, data, options, reference=model, device=device)
    with guard_scan_access(site):
        OutputIndex(site).add_path(out)
        report_explanations(
            inputs.model,
            inputs.data,
            out,
            inputs.options,
            atlas=atlas,
            atlas_names=atlas_names,
            neurological=neurological,
            as_json=as_json,
            cache=site.cache_directory,
            device=inputs.device,
        )


@expand_model_options
def watch_directory(
    input_directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="Where new scans arrive.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives one CSV for each batch of arrivals.")],
    options: "attune.DataOptions",
    interval: Annotated[
        float,
        typer.Option(
            min=0.1, max=86400, help="Seconds between polls. A scan must be unchanged for this long."
        ),
    ] = 30,
    model: ModelOption = None,
    device: DeviceOption = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Predict for each scan that arrives in a directory, until stopped. A restart skips processed scans.

    Example: attune-site watch /srv/mri/inbox --out /srv/mri/predictions
    """
    from attune_site.inference.directory_watcher import run_watcher

    run_watcher(
        SiteDirectory.open(home),
        input_directory,
        out,
        options,
        interval_seconds=interval,
        device=device,
        reference=model,
    )


@expand_model_options
def evaluate_model(
    data: DataArgument = None,
    *,
    model: ModelOption = None,
    share: Annotated[
        bool, typer.Option("--share", help="Send the scores before and after adaptation, with noise.")
    ] = False,
    out: PageOption = None,
    label_map: LabelMapOption = None,
    only_labels: OnlyLabelsOption = None,
    device: DeviceOption = None,
    options: "attune.DataOptions",
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Score this site's model on scans with known diagnoses. Nothing is sent without --share.

    Example: attune-site evaluate /srv/mri/reviewed --share
    """
    from attune_site.config import load_site_config
    from attune_site.formatting import format_paired_result
    from attune_site.inference.service import resolve_inference_inputs
    from attune_site.jobs.evaluation import EvaluationInputs, share_evaluation
    from attune_site.privacy.tombstones import guard_scan_access

    site = SiteDirectory.open(home)
    if share:  # fail before the computation
        load_site_config(site).check_evaluation_sharing()
    inputs = resolve_inference_inputs(site, data, options, reference=model, device=device)
    with guard_scan_access(site) as tombstones:
        evaluation = report_evaluation(
            inputs.model,
            inputs.data,
            inputs.options,
            as_json=as_json,
            cache=site.cache_directory,
            device=inputs.device,
            out=out,
            label_map=label_map,
            only_labels=only_labels,
        )
        if share:
            config = load_site_config(site).model_copy(update={"device": inputs.device})
            result = share_evaluation(
                EvaluationInputs(site, config, tombstones, inputs.model.id, evaluation.cohort)
            )
            print_stderr(
                f"Shared: {format_paired_result(result)}. `attune-site audit show` lists what was sent."
            )
