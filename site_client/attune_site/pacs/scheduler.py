"""Decides when each received study is scored, and by which models."""

import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from attune.errors import AttuneError, DataError, DeviceOutOfMemoryError, DivergenceError
from attune.service.worker_process import Result, Worker, WorkerCrashedError, WorkerTask
from attune_site.config import SiteConfig
from attune_site.model_index import ModelRecord
from attune_site.model_registry import ModelRegistry
from attune_site.pacs import metrics, tasks
from attune_site.pacs.retry_schedule import RetrySchedule
from attune_site.pacs.study_store import StudyRecord, StudyResult, StudyStore
from attune_site.privacy.tombstones import guard_scan_access
from attune_site.state_directory import SiteDirectory

# A study that would be rejected may only be incomplete, so its report waits for this many quiet periods.
REJECTION_QUIET_PERIODS = 10
_MAX_ATTEMPTS = 3
_TASK_TIMEOUT_SECONDS = 900
# Preprocessing starts this long into the quiet period if no other study is due.
_EARLY_PREPARATION_SECONDS = 1

log = logging.getLogger(__name__)


class StudyScheduler:
    """Gives each complete study one result for each active model.

    A score is final. A rejection is replaced, at most once, if later instances make the study usable.
    """

    def __init__(self, home: SiteDirectory, worker: Worker) -> None:
        self._home, self._worker, self._store = home, worker, StudyStore(home)
        self._schedule = RetrySchedule()
        self._latest_cached_change_time = 0.0

    def score_next_study(self, config: SiteConfig, listening_since: float) -> bool:
        """Score the complete study that has waited longest, and return whether there was one.

        Args:
            config: The site's config.
            listening_since: The Unix time at which the DICOM port opened. Senders cannot complete a study
                while it is closed, so no quiet period starts earlier.
        """
        due = self._schedule.select_due(self._store.list_queue("scoring"))
        if not (models := ModelRegistry(self._home).load_index().active_records if due else ()):
            return False
        key, change_time = next(iter(due.items()))
        quiet_seconds = time.time() - max(change_time, listening_since)
        if quiet_seconds >= config.pacs_quiet_seconds:
            rejection_delay = REJECTION_QUIET_PERIODS * config.pacs_quiet_seconds - quiet_seconds
            self._score_study(config, key, change_time, models, rejection_delay)
            return True
        # Not for a study from before a restart, which it may have caused: these attempts are not counted.
        is_new = change_time > max(listening_since, self._latest_cached_change_time)
        if is_new and quiet_seconds >= _EARLY_PREPARATION_SECONDS:
            self._latest_cached_change_time = change_time
            # `_score_study` repeats the work, and reports the error.
            with guard_scan_access(self._home), suppress(AttuneError, OSError, WorkerCrashedError):
                self._run_task(partial(tasks.fill_cache, self._home, config, key, models[0].id))
        return False

    def _run_task(self, task: WorkerTask[Result]) -> Result:
        deadline = time.monotonic() + _TASK_TIMEOUT_SECONDS

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise WorkerCrashedError(f"Processing exceeded {_TASK_TIMEOUT_SECONDS} s.")

        return self._worker.run(task, check_cancelled=check_deadline)

    def _score_study(
        self,
        config: SiteConfig,
        key: str,
        change_time: float,
        models: Sequence[ModelRecord],
        rejection_delay: float,
    ) -> None:
        has_failed, is_finished = False, True
        for model in models:
            try:
                with guard_scan_access(self._home) as tombstones:
                    if study := self._store.load_study(key):
                        may_reject = rejection_delay <= 0 and not study.has_result(model.name)
                        request = tasks.ScoringRequest(
                            self._home, config, study, model, may_reject, tombstones
                        )
                        is_finished &= self._apply_model(request)
            except Exception as error:
                is_expected = isinstance(error, AttuneError | OSError)
                message = "Study %s, model %s: %s (trying again)"
                log.warning(message, key, model.name, error, exc_info=not is_expected)
                has_failed = True
        if has_failed:
            self._schedule.record_failure(key, change_time)
        elif not is_finished:
            self._schedule.postpone(key, change_time, rejection_delay)
        else:
            shutil.rmtree(self._store.get_cache_directory(key), ignore_errors=True)
            self._store.dequeue("scoring", key, change_time)

    def _apply_model(self, request: tasks.ScoringRequest) -> bool:
        """Return whether the study now has a result under the model's name."""
        study, model = request.study, request.model
        if any(result.model_id == model.id and not result.is_rejected for result in study.results):
            return True
        # An attempt is counted before it starts, because the study may terminate the whole daemon.
        attempt_count = study.attempt_counts.get(model.id, 0)
        self._set_attempt_count(study.key, model.id, attempt_count + 1)
        try:
            result = self._run_attempt(request, attempt_count)
        except (AttuneError, OSError) as error:
            # A full disk, a damaged model or a missing device does not count against the study.
            if not isinstance(error, DataError | DeviceOutOfMemoryError | DivergenceError):
                self._set_attempt_count(study.key, model.id, attempt_count)
            raise
        if result:
            self._store.add_result(study.key, result)
            metrics.RESULTS.labels(result.status.value).inc()
        is_finished = bool(result) or study.has_result(model.name)
        self._set_attempt_count(study.key, model.id, 0 if is_finished else attempt_count)
        return is_finished

    def _run_attempt(self, request: tasks.ScoringRequest, attempt_count: int) -> StudyResult | None:
        if attempt_count < _MAX_ATTEMPTS:
            return self._run_task(partial(tasks.score_study, request))
        if not request.may_reject:
            return None
        if attempt_count < 2 * _MAX_ATTEMPTS:
            return self._run_task(partial(tasks.report_failure, request))
        return tasks.make_failure_result(request.model).replace(delivery="failed")

    def _set_attempt_count(self, key: str, model_id: str, count: int) -> None:
        def update_counts(study: StudyRecord) -> StudyRecord:
            counts = study.attempt_counts | {model_id: count}
            return study.replace(attempt_counts={name: value for name, value in counts.items() if value})

        self._store.update_study(key, update_counts)
