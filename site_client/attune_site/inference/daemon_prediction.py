"""`attune-site predict` in the daemon's idle worker, which has already loaded what a command takes seconds to load.

The command lists the scans and writes the table, so both follow its own directory and permissions. Whenever the
daemon does not answer, the command computes the same result itself.
"""

import importlib
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from attune.cli.commands.responses import PredictResponse
from attune.cohort.records import Cohort, Problem, Scan
from attune.errors import AttuneError, StateError
from attune.federation.protocol.enrollment import get_software_version
from attune.imaging.dataset.cache import compute_file_stamp
from attune.progress import ProgressCallback
from attune.schema.record import Record
from attune.service import worker_process
from attune.service.control_rpc import RpcMethod
from attune.workflows.prediction_table import PredictionRow
from attune_site.inference.service import InferenceInputs, monitor_drift
from attune_site.model_registry import ModelRegistry
from attune_site.privacy.tombstones import Tombstones, guard_scan_access
from attune_site.state_directory import SiteDirectory

# More scans take long enough to need a progress bar, and would delay a round.
MAX_SCANS = 8

log = logging.getLogger(__name__)


class PredictionRequest(Record):
    software: str
    model: str
    device: str
    out: Path
    # Its paths are absolute.
    cohort: Cohort
    # The command's `compute_file_stamp` of each scan. In a sandbox, the daemon may find other files at its paths.
    file_stamps: tuple[str, ...]


class PredictionResult(Record):
    summary: PredictResponse
    rows: tuple[PredictionRow, ...]
    problems: tuple[Problem, ...]
    advice: str | None


PREDICT = RpcMethod("Predict", PredictionRequest, PredictionResult, timeout_seconds=60)


def _make_paths_absolute(scan: Scan) -> Scan:
    dicom_files = tuple(file.absolute() for file in scan.dicom_files)
    return replace(scan, path=scan.path and scan.path.absolute(), dicom_files=dicom_files)


def request_prediction(
    home: SiteDirectory, inputs: InferenceInputs, cohort: Cohort, out: Path
) -> PredictionResult | None:
    """In the command: return the daemon's result for `cohort`, or None if there is none for any reason."""
    if len(cohort.scans) > MAX_SCANS:
        return None
    problems = [replace(item, scan=item.scan and _make_paths_absolute(item.scan)) for item in cohort.problems]
    scans = tuple(map(_make_paths_absolute, cohort.scans))
    try:
        request = PredictionRequest.model_validate(
            {
                "software": get_software_version(),
                "model": inputs.model.id,
                "device": inputs.device,
                "out": out,
                "cohort": replace(cohort, scans=scans, problems=tuple(problems), skipped=()),
                "file_stamps": list(map(compute_file_stamp, scans)),
            }
        )
        return home.get_control_client().call(PREDICT, request)
    except (AttuneError, ValueError) as error:  # a ValueError: a file is missing, or its name is not UTF-8
        log.debug("The daemon did not predict: %s", error)
        return None


def serve_prediction(
    home: SiteDirectory, worker: worker_process.WorkerProcess, request: PredictionRequest
) -> PredictionResult:
    """In the daemon: run `request` in `worker`. Raises `StateError` if the command has to compute it."""
    if request.software != get_software_version():
        raise StateError(f"The daemon runs {get_software_version()}, and the command {request.software}.")
    with guard_scan_access(home) as tombstones, worker.reserve():
        return worker.run(partial(_compute_prediction, home, tombstones, request))


def preload_worker(home: SiteDirectory) -> None:
    """In the worker: load what a round needs and, if a model is active, what a raw scan needs."""
    worker_process.preload_modules()
    with suppress(AttuneError, OSError):
        if ModelRegistry(home).load_index().active_records:
            from attune.imaging.preprocessing.raw_pipeline import preload_resources

            preload_resources()
            importlib.import_module("attune.workflows.predict")


def _compute_prediction(
    home: SiteDirectory, tombstones: Tombstones, request: PredictionRequest, *, progress: ProgressCallback
) -> PredictionResult:
    from attune.imaging.dataset.builder import prepare_cohort
    from attune.training.runtime import create_runtime
    from attune.workflows.predict import predict

    if tuple(map(compute_file_stamp, request.cohort.scans)) != request.file_stamps:
        raise StateError("The daemon does not find the same files as the command.")
    model, runtime = ModelRegistry(home).load_model(request.model), create_runtime(request.device)
    cohort = prepare_cohort(
        request.cohort, model.manifest.recipe, cache=home.cache_directory, device=request.device
    )
    if not cohort.scans or any(item.result.code in ("unreadable", "failed") for item in cohort.rejected):
        raise StateError(
            "A scan is unusable, which the daemon's permissions or memory limit may have caused."
        )
    predictions = predict(model, cohort, runtime)
    return PredictionResult(
        summary=PredictResponse.from_predictions(request.out, predictions),
        rows=predictions.rows,
        problems=cohort.problems,
        advice=monitor_drift(home, model, cohort, predictions, tombstones),
    )
