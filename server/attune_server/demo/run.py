"""The steps of the demo: simulate, train, run a round and score."""

import csv
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from attune.bundle.serialization import Bundle
from attune.cli.output import print_stderr, show_progress
from attune.errors import ModelError
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.target_encoding import encode_labels
from attune.metrics.classification import compute_balanced_accuracy
from attune.presets.registry import get_preset_recipe
from attune.schema.settings import TrainSettings
from attune.service.control_rpc import DaemonNotRunningError, EmptyRequest
from attune.simulate.settings import StudySettings
from attune.simulate.study import make_hospitals, write_study
from attune.training.runtime import create_runtime
from attune.utils.output_paths import check_directory_empty
from attune.utils.permissions import create_directory, set_permissions
from attune.utils.sockets import find_free_port
from attune.workflows.predict import predict
from attune.workflows.train import train
from attune_server.control.api import GET_ROUND, GET_STATUS, RoundRequest
from attune_server.demo.processes import COORDINATOR_PACKAGE, SITE_PACKAGE, ProcessManager
from attune_server.demo.report import write_report
from attune_server.demo.results import DemoResult, SiteResult
from attune_server.state_directory import CoordinatorDirectory

REPORT_FILE_NAME = "report.html"


def _start_federation(processes: ProcessManager, homes_directory: Path, sites: dict[str, Path]) -> Path:
    """Start a coordinator and a daemon for each of `sites`. Return the coordinator's home directory."""
    home = homes_directory / "coordinator"
    processes.run_command(COORDINATOR_PACKAGE, home, "init", "--address", f"127.0.0.1:{find_free_port()}")
    processes.start_daemon(COORDINATOR_PACKAGE, home, "serve")
    invites = {name: homes_directory / f"{name}.invite" for name in sites}
    for name, invite in invites.items():
        processes.run_command(COORDINATOR_PACKAGE, home, "site", "add", name, "--out", invite)
    while True:
        processes.check_daemons()
        with suppress(DaemonNotRunningError):
            if CoordinatorDirectory.open(home).get_control_client().call(GET_STATUS, EmptyRequest()).ready:
                break
        time.sleep(0.2)
    for name, data in sites.items():
        processes.run_command(SITE_PACKAGE, homes_directory / name, "join", invites[name], "--data", data)
        processes.start_daemon(SITE_PACKAGE, homes_directory / name, "run")
    return home


def _read_probabilities(path: Path, cohort: PreparedCohort, model: Bundle) -> list[list[float]]:
    """Return the class probabilities of each scan of `cohort` from a predictions table."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = {(row["participant_id"], row["session_id"]): row for row in csv.DictReader(file)}
    ordered_rows = (rows[p.scan.participant_id, p.scan.session_id or ""] for p in cohort.scans)
    return [[float(row[f"p_{name}"]) for name in model.manifest.classes] for row in ordered_rows]


def run_demo(
    output_directory: Path, settings: StudySettings, anatomy: Path | None, device: str
) -> DemoResult:
    """Run the demo in the new or empty `output_directory`, and write its report there.

    Raises:
        ArgumentError: `output_directory` is not empty.
        ModelError: The base model did not learn.
        StateError: A daemon or one of its commands failed.
    """
    check_directory_empty(output_directory)
    create_directory(output_directory)
    set_permissions(output_directory)
    sites, homes_directory, cache = (
        make_hospitals(settings),
        output_directory / "homes",
        output_directory / "cache",
    )
    train_settings = TrainSettings(seed=settings.seed)
    recipe, runtime = get_preset_recipe(train_settings.preset, settings.voxel_size), create_runtime(device)
    print_stderr("1/4 Simulating a source and three hospitals, and training on the source")
    with show_progress() as progress:
        data = write_study(output_directory / "study", settings, anatomy=anatomy, progress=progress)
        source = open_cohort(data["source"], recipe, cache=cache, progress=progress)
        model = train(source, train_settings, replace(runtime, progress=progress))
    model.save(model_path := output_directory / "base.attune")
    if not model.manifest.learned:
        raise ModelError("The model stayed at chance on validation. Increase --source-scans.")

    site_results, example_volumes = [], {"source": source.scans[0].load_volume()}
    thread_count = max(1, (os.cpu_count() or 1) // len(sites))
    with ProcessManager(
        output_directory / "logs", cache=cache, thread_count=thread_count, device=device
    ) as processes:
        print_stderr("2/4 Starting a coordinator and three site daemons")
        home = _start_federation(processes, homes_directory, {site.name: data[site.name] for site in sites})
        print_stderr("3/4 Running a round")
        arguments = ("round", "start", model_path, "--source", data["source"], "--seed", settings.seed)
        processes.run_command(COORDINATOR_PACKAGE, home, *arguments, "--json", show_stderr=True)
        client = CoordinatorDirectory.open(home).get_control_client()
        jobs = {job.site: job for job in client.call(GET_ROUND, RoundRequest(round_id=None)).sites}
        print_stderr("4/4 Predicting at each site")
        for site in sites:
            job, test_directory = jobs[site.name], data[f"{site.name}-test"]
            test = open_cohort(test_directory, recipe, cache=cache)
            labels = np.array(encode_labels(test, model.manifest.classes))
            before = after = predict(model, test, runtime).probabilities
            if job.state == "delivered":
                path = output_directory / f"{site.name}-predictions.csv"
                processes.run_command(
                    SITE_PACKAGE, homes_directory / site.name, "predict", test_directory, "--out", path
                )
                after = np.array(_read_probabilities(path, test, model))
            site_results.append(
                SiteResult(
                    name=site.name,
                    accuracy_before=compute_balanced_accuracy(labels, before.argmax(1)),
                    accuracy_after=compute_balanced_accuracy(labels, after.argmax(1)),
                    state=job.state,
                    scan_count=site.scan_count,
                    patient_fraction=site.patient_fraction,
                    bytes_sent=job.bytes_from_site,
                    protection=job.protection,
                    privacy=job.privacy,
                )
            )
            example_volumes[site.name] = test.scans[0].load_volume()
    result = DemoResult(settings, model.manifest.metrics["balanced_accuracy"], site_results, example_volumes)
    write_report(output_directory / REPORT_FILE_NAME, result)
    return result
