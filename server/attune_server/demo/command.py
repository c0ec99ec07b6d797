"""The `demo` command."""

import signal
import time
from pathlib import Path
from typing import Annotated

import typer

import attune
from attune.cli.arguments import AnatomyOption, DeviceOption
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stdout, print_table


@expand_model_options
def demo(
    settings: "attune.StudySettings",
    out: Annotated[
        Path | None, typer.Option(help="A new or empty directory (default: attune-demo/DATE-TIME).")
    ] = None,
    anatomy: AnatomyOption = None,
    device: DeviceOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Train on simulated scans, and adapt to three simulated hospitals through real daemons.

    Example: attune demo --out demo
    """
    from attune.training.tuning import tune_process
    from attune_server.demo.results import DemoResponse
    from attune_server.demo.run import REPORT_FILE_NAME, run_demo

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tune_process()
    out = out or Path("attune-demo", time.strftime("%Y%m%d-%H%M%S"))
    result, report = run_demo(out.absolute(), settings, anatomy, device), out / REPORT_FILE_NAME
    source_accuracy, gain = result.source_accuracy, result.mean_gain
    if as_json:
        print_json(
            DemoResponse(source_accuracy=source_accuracy, sites=result.sites, gain=gain, report=report)
        )
        return
    print_stdout("\nSimulated data. Balanced accuracy on test participants whose diagnoses no daemon saw:\n")
    print_table(
        ["Site", "Before", "After", "Gain (points)", "Adapted model"],
        [
            (s.name, f"{s.accuracy_before:.1%}", f"{s.accuracy_after:.1%}", f"{100 * s.gain:+.1f}", s.state)
            for s in result.sites
        ],
    )
    print_stdout(
        f"\nMean gain: {100 * gain:+.1f} points. On the source's own scanner: {source_accuracy:.1%}."
    )
    print_stdout("Each site sent one update, with differential privacy for each of its participants:")
    for site in result.sites:
        if site.protection and site.privacy:
            print_stdout(f"  {site.name}: {site.protection.description}, ε {site.privacy.description} spent")
    print_stdout(f"Report: {report}")
