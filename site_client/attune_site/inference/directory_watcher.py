"""Predicts for scans as they arrive in a directory. Each arrival gets exactly one row.

It polls, because a network share sends no events. Each batch gets its own CSV, so no result is rewritten or
removed with its scan.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout

from attune.cohort.loader import load_cohort
from attune.cohort.options import DataOptions
from attune.cohort.records import Cohort, Problem
from attune.errors import ArgumentError, StateError
from attune.imaging.dataset.builder import prepare_cohort
from attune.imaging.dataset.cache import compute_file_stamp
from attune.schema.results import PredictionStatus
from attune.service.lifecycle import exit_process, install_stop_handlers, start_retry_thread
from attune.service.logging_setup import configure_logging
from attune.training.runtime import Runtime, create_runtime
from attune.training.tuning import tune_process
from attune.utils.clock import get_utc_now
from attune.utils.gc_tuning import restore_gc_frequency
from attune.utils.output_detection import mark_output_directory
from attune.utils.output_paths import check_writable
from attune.utils.permissions import create_directory
from attune.workflows.prediction_table import PredictionRow, write_predictions
from attune_site.config import SiteConfig, load_site_config
from attune_site.inference.arrivals import Arrival, list_arrivals, list_directory_files, score_scans
from attune_site.inference.service import monitor_drift, resolve_data_options
from attune_site.inference.watch_state import STATE_FILE_NAME, FileStatus, WatchStateStore
from attune_site.model_registry import ModelRegistry
from attune_site.privacy.tombstones import guard_scan_access, load_tombstones
from attune_site.state_directory import SiteDirectory
from attune_site.storage.output_index import OutputIndex

# A scan that cannot be scored is retried for this many polls, within these bounds in seconds.
_RETRY_POLL_COUNT = 20
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 30, 3600
# Another attempt on the same content may succeed.
_TRANSIENT_CODES = frozenset({"missing", "unreadable", "failed"})

ArrivalKey = frozenset[tuple[Path, FileStatus]]

log = logging.getLogger(__name__)


class DirectoryWatcher:
    """Writes one row for each scan in `input_directory` once its files are unchanged between two polls.

    Args:
        home: The site's state directory.
        config: The site's config.
        input_directory: Where scans arrive.
        output_directory: Receives the CSVs and the state.
        options: The options given on the command line.
        runtime: The compute device.
        retry_seconds: How long an unchanged scan that may be incomplete or briefly unreadable is retried
            before it gets a `rejected` row.
        reference: A model's name or id. None follows the default model.
    """

    def __init__(
        self,
        home: SiteDirectory,
        config: SiteConfig,
        input_directory: Path,
        output_directory: Path,
        options: DataOptions,
        runtime: Runtime,
        retry_seconds: float,
        reference: str | None = None,
    ) -> None:
        self._home, self._config, self._registry = home, config, ModelRegistry(home)
        self._input_directory, self._options, self._runtime = input_directory.absolute(), options, runtime
        OutputIndex(home).add_path(output_directory)
        self._store = WatchStateStore(self._input_directory, output_directory)
        self.retry_seconds, self._reference = retry_seconds, reference
        self._tombstones = load_tombstones(home)
        # The files at the last poll, or None if that poll raised.
        self._listing: dict[Path, FileStatus] | None = {}
        # The unreported arrivals at the last poll, each with the monotonic time of its first failure, if any.
        self._pending: dict[ArrivalKey, float | None] = {}
        self._logged_warnings: set[str] = set()

    def poll_directory(self) -> Path | None:
        """Report the arrivals that are ready. Returns the new CSV, if there is one."""
        with guard_scan_access(self._home) as tombstones:
            if tombstones != self._tombstones:  # An erasure has changed the state file.
                self._tombstones, self._listing = tombstones, None
            return self._find_and_report_arrivals()

    def _find_and_report_arrivals(self) -> Path | None:
        if self._listing is None:
            self._store.reload()
        listing = list_directory_files(self._input_directory)
        if listing == self._listing and not self._pending:
            return None
        self._listing = None
        model_id = self._registry.resolve_model_id(self._reference)
        options = resolve_data_options(
            self._home, self._config, model_id, self._input_directory, self._options
        )
        cohort = load_cohort(self._input_directory, options, labels=False, incremental=True)
        arrivals = list_arrivals(cohort)
        unreported = [arrival for arrival in arrivals if not self._is_reported(arrival)]
        self._store.mark_others_missing([*listing, *(path for arrival in arrivals for path in arrival.files)])
        self._store.save()
        notices = [problem for problem in cohort.problems if problem.scan is None]
        for notice in notices:
            self._log_warning_once(notice)
        unchanged = [arrival for arrival in unreported if arrival.key in self._pending]
        self._pending = {arrival.key: self._pending.get(arrival.key) for arrival in unreported}
        output = self._report_arrivals(model_id, cohort, unchanged) if unchanged else None
        # A read error during discovery can hide a scan, although no file changes afterwards.
        self._listing = {} if any(notice.code in _TRANSIENT_CODES for notice in notices) else listing
        return output

    def _is_reported(self, arrival: Arrival) -> bool:
        if all(self._store.is_reported(path, status) for path, status in arrival.files.items()):
            return True
        if self._store.remove_legacy_stamp(compute_file_stamp(arrival.scan)):
            self._mark_reported(arrival, arrival.compute_checksums())
            return True
        return False

    def _mark_reported(self, arrival: Arrival, checksums: Mapping[Path, str | None]) -> None:
        pseudonym = self._tombstones.hash_id(arrival.scan.participant_id)
        self._store.mark_reported(arrival.files, checksums, pseudonym)

    def _report_arrivals(self, model_id: str, cohort: Cohort, arrivals: Sequence[Arrival]) -> Path | None:
        model = self._registry.load_model(model_id)
        batch = replace(
            cohort, scans=tuple(item.scan for item in arrivals if item.problem is None), problems=()
        )
        cache, device = self._home.cache_directory, str(self._runtime.device)
        prepared = prepare_cohort(batch, model.manifest.recipe, cache=cache, device=device)
        outcomes: dict[Path | None, PredictionRow | Problem] = {}
        scored = []
        for subset, result in score_scans(model, prepared, self._runtime):
            if isinstance(result, Problem):
                outcomes[subset.scans[0].scan.path] = result
            else:
                outcomes |= {row.path: row for row in result.rows}
                scored.append((subset, result))
        for item in prepared.rejected:
            outcomes[item.scan.path] = Problem(
                item.result.code or "unreadable", str(item.scan.path), item.result.message
            )
        rows = []
        for arrival in arrivals:
            outcome = arrival.problem or outcomes[arrival.scan.path]
            failure = outcome if isinstance(outcome, Problem) else None
            if failure and self._should_retry(arrival, failure):
                continue
            is_transient = failure and failure.code in _TRANSIENT_CODES
            checksums = {} if is_transient else arrival.compute_checksums()
            if arrival.has_changed():  # since discovery, so the row may be of other content
                continue
            self._mark_reported(arrival, checksums)
            rows.append(_make_rejected_row(arrival, outcome) if isinstance(outcome, Problem) else outcome)
        if not rows:
            return None
        output = self._store.publish_output(
            f"{get_utc_now():%Y%m%dT%H%M%S.%fZ}_{model.id}.csv",
            lambda path: write_predictions(path, model.manifest.classes, model.id, rows),
        )
        log.info("Wrote %d rows to %s", len(rows), output)
        for subset, predictions in scored:
            advice = monitor_drift(self._home, model, subset, predictions)
            for warning in filter(None, [*predictions.warnings, advice]):
                log.warning("%s", warning)
        return output

    def _should_retry(self, arrival: Arrival, problem: Problem) -> bool:
        """A failure is final at once only if a complete image file was read and failed quality control."""
        self._log_warning_once(problem)
        if not (arrival.problem or arrival.scan.dicom_files or problem.code in _TRANSIENT_CODES):
            return False
        now = time.monotonic()
        first_failure_time = self._pending[arrival.key] = self._pending[arrival.key] or now
        return now - first_failure_time < self.retry_seconds

    def _log_warning_once(self, problem: Problem) -> None:
        if (text := f"{problem.subject}: {problem.message}") not in self._logged_warnings:
            self._logged_warnings.add(text)
            log.warning("%s", text)


def _make_rejected_row(arrival: Arrival, problem: Problem) -> PredictionRow:
    scan, reason = arrival.scan, f"{problem.code}: {problem.message}"
    return PredictionRow(scan.participant_id, scan.session_id, scan.path, PredictionStatus.REJECTED, reason)


def prepare_output_directory(input_directory: Path, output_directory: Path) -> None:
    if not input_directory.is_dir():
        raise ArgumentError(f"DIRECTORY must be an existing directory, got {input_directory}.")
    if output_directory.resolve().is_relative_to(input_directory.resolve()):
        raise ArgumentError(f"--out must not be inside {input_directory}, got {output_directory}.")
    check_writable(output_directory / STATE_FILE_NAME)
    if not output_directory.exists():
        create_directory(output_directory)
        mark_output_directory(output_directory)


def run_watcher(
    home: SiteDirectory,
    input_directory: Path,
    output_directory: Path,
    options: DataOptions,
    *,
    interval_seconds: float,
    device: str | None,
    reference: str | None,
) -> NoReturn:
    """Poll `input_directory` until SIGINT or SIGTERM. `device` overrides the config file's.

    Raises:
        ArgumentError: `input_directory` does not exist or contains `output_directory`, or the model is unknown.
        StateError: Another process is writing to `output_directory`.
        DeviceError: The device is not usable.
    """
    config, stop = load_site_config(home), install_stop_handlers()
    configure_logging(config.log_format)
    runtime = create_runtime(device or config.device)
    if reference:
        ModelRegistry(home).load_active_model(reference)
    prepare_output_directory(input_directory, output_directory)
    lock = FileLock(output_directory / ".watch.lock", mode=0o600)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise StateError(
            f"Another `watch` is writing to {output_directory}. Stop it, or choose another --out."
        ) from None
    retry_seconds = min(max(_RETRY_POLL_COUNT * interval_seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
    watcher = DirectoryWatcher(
        home, config, input_directory, output_directory, options, runtime, retry_seconds, reference
    )
    tune_process()
    restore_gc_frequency()
    log.info("Watching %s", input_directory)
    start_retry_thread("Watch", watcher.poll_directory, stop, interval_seconds)
    stop.wait()
    exit_process()
