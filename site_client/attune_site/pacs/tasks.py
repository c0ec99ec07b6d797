"""The computations for one study and model. They run in a worker process, and import their dependencies there."""

import importlib
import io
import shutil
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune.progress import ProgressCallback
from attune.schema.results import PredictionStatus
from attune.utils.atomic_io import sync_to_disk
from attune.utils.clock import get_utc_now
from attune_site.config import SiteConfig
from attune_site.inference.service import monitor_drift, resolve_data_options
from attune_site.model_index import ModelRecord
from attune_site.model_registry import ModelRegistry
from attune_site.pacs.study_store import StudyRecord, StudyResult, StudyStore, create_durable_directory
from attune_site.privacy.tombstones import Tombstones
from attune_site.state_directory import SiteDirectory

if TYPE_CHECKING:
    from pydicom import Dataset

    from attune.imaging.dataset.records import PreparedCohort
    from attune.workflows.prediction_table import PredictionRow

_PRELOADED_MODULES = (
    "attune.workflows.explain",
    "attune_site.pacs.overlay",
    "attune_site.pacs.report",
    "shap",
)


@dataclass(frozen=True)
class ScoringRequest:
    home: SiteDirectory
    config: SiteConfig
    study: StudyRecord
    model: ModelRecord
    # Whether an unusable study gets a report. If not, it has no result.
    may_reject: bool
    tombstones: Tombstones


def preload_modules() -> None:
    warnings.simplefilter("ignore")  # pydicom's and highdicom's warnings would log patient names
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    from attune.imaging.preprocessing.raw_pipeline import preload_resources

    preload_resources()


@lru_cache(maxsize=8)
def _load_model(home: SiteDirectory, model_id: str) -> Bundle:
    return ModelRegistry(home).load_model(model_id)


def _make_result(record: ModelRecord, classes: Sequence[str], row: "PredictionRow") -> StudyResult:
    return StudyResult(
        model_name=record.name,
        model_id=record.id,
        time=get_utc_now(),
        status=row.status,
        reason=row.reason,
        scanner=row.scanner,
        prediction=row.prediction,
        probabilities=dict(zip(classes, row.probabilities or (), strict=True)) if row.prediction else {},
        estimate=row.estimate,
        estimate_low=row.estimate_low,
        estimate_high=row.estimate_high,
    )


def make_failure_result(record: ModelRecord) -> StudyResult:
    return StudyResult(
        model_name=record.name,
        model_id=record.id,
        time=get_utc_now(),
        status=PredictionStatus.REJECTED,
        reason="failed: Processing failed repeatedly. The site's log has the cause.",
    )


def _write_outbox(request: ScoringRequest, result: StudyResult, instances: Iterable["Dataset"]) -> None:
    directory = StudyStore(request.home).get_outbox_directory(request.study.key, result)
    shutil.rmtree(directory, ignore_errors=True)  # left by an interrupted attempt, and never sent
    create_durable_directory(directory)
    for index, instance in enumerate(instances):
        # Encoded in memory, because pydicom reports an invalid value as an OSError.
        instance.save_as(buffer := io.BytesIO(), enforce_file_format=True)
        file = directory / f"{index:05}.dcm"
        file.touch(0o600)
        file.write_bytes(buffer.getvalue())
        sync_to_disk(file)
    sync_to_disk(directory)


def _report_rejection(request: ScoringRequest, result: StudyResult) -> StudyResult:
    """The report refers to one image, because the study may have no usable series."""
    from attune_site.pacs.report import create_report
    from attune_site.pacs.source_headers import read_source_headers

    file = min(StudyStore(request.home).get_image_directory(request.study.key).iterdir())
    _write_outbox(request, result, [create_report(request.study, result, read_source_headers([file]))])
    return result


def report_failure(request: ScoringRequest, *, progress: ProgressCallback) -> StudyResult:
    """Write a rejection report without running the code that has failed."""
    return _report_rejection(request, make_failure_result(request.model))


def _prepare_study(home: SiteDirectory, config: SiteConfig, key: str, model_id: str) -> "PreparedCohort":
    from attune.cohort.loader import load_cohort
    from attune.imaging.dataset.builder import prepare_cohort

    store, recipe = StudyStore(home), _load_model(home, model_id).manifest.recipe
    directory = store.get_image_directory(key)
    options = resolve_data_options(home, config, model_id, directory, DataOptions(series=config.series))
    cohort = load_cohort(directory, options, labels=False, incremental=True)
    return prepare_cohort(cohort, recipe, cache=store.get_cache_directory(key), device=config.device)


def fill_cache(
    home: SiteDirectory, config: SiteConfig, key: str, model_id: str, *, progress: ProgressCallback
) -> None:
    """Preprocess the study as it is now, so that `score_study` finds the result in the cache."""
    _prepare_study(home, config, key, model_id)


def score_study(request: ScoringRequest, *, progress: ProgressCallback) -> StudyResult | None:
    """Score the study's T1 series, and write its report and overlay to the outbox.

    Returns:
        The result, or None if the study is unusable and `request.may_reject` is False.
    """
    from attune.imaging.io.reader import read_scan
    from attune.reports.model_card import build_model_card
    from attune.training.runtime import create_runtime
    from attune.workflows.explain import compute_native_evidence
    from attune.workflows.predict import predict
    from attune_site.pacs.overlay import create_overlay_series
    from attune_site.pacs.report import create_report
    from attune_site.pacs.source_headers import read_source_headers

    home, study, record = request.home, request.study, request.model
    model, runtime = _load_model(home, record.id), create_runtime(request.config.device)
    prepared = _prepare_study(home, request.config, study.key, record.id)
    predictions = predict(model, prepared, runtime)
    result = _make_result(record, model.manifest.classes, row := predictions.rows[0])
    if result.is_rejected:
        return _report_rejection(request, result) if request.may_reject else None
    scan = prepared.scans[0]
    overlay: Iterable[Dataset] = ()
    notes = {"Series": scan.scan.selection, "Measured accuracy": build_model_card(model).accuracy_text}
    with ThreadPoolExecutor(1) as pool:  # the headers are read while dcm2niix converts the series
        headers = pool.submit(read_source_headers, scan.scan.dicom_files)
        if row.status is not PredictionStatus.OUT_OF_DISTRIBUTION:
            anatomy = read_scan(scan.scan)[0]
            evidence = compute_native_evidence(model, scan, row.scanner_fit, runtime)
            overlay = create_overlay_series(study, result, headers.result(), anatomy, evidence)
            notes["Overlay colors"] = evidence.legend
    _write_outbox(request, result, chain([create_report(study, result, headers.result(), notes)], overlay))
    monitor_drift(home, model, prepared, predictions, request.tombstones)
    return result
