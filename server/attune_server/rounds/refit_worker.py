"""Schedules the head refit for each received update, one at a time, in a worker process."""

import logging
import time
from functools import partial

from attune.errors import AttuneError
from attune.federation.protocol.error_codes import ErrorCode, get_error_code
from attune.progress import ProgressEvent
from attune.service.lifecycle import is_disk_full
from attune.service.prometheus import record_progress
from attune.service.worker_process import Worker
from attune.utils.atomic_io import write_atomically
from attune.utils.hashing import compute_sha256
from attune_server.context import CoordinatorContext
from attune_server.rounds.job_updates import apply_event, fail_attempt, postpone_job, reload_job
from attune_server.rounds.state_machine import Event
from attune_server.rounds.worker_tasks import refit_head
from attune_server.storage.entities import SiteJob, State

# After this long without an open job, the worker process exits to release its RAM and GPU memory.
_IDLE_TIMEOUT_SECONDS = 600
_PROGRESS_INTERVAL_SECONDS = 1
# The descriptions of the other codes refer to the site.
_SPECIFIC_CODES = (ErrorCode.OUT_OF_MEMORY, ErrorCode.DIVERGED, ErrorCode.CORRUPT_FILE)

log = logging.getLogger(__name__)


class _JobEndedError(Exception):
    """The job was cancelled, revoked, erased or expired during its refit."""


class RefitWorker:
    def __init__(self, context: CoordinatorContext, worker: Worker) -> None:
        self._context, self._worker = context, worker
        self._last_active_time = self._last_progress_time = time.monotonic()

    def run_next_refit(self) -> None:
        """Refit the job that has waited longest, if any is due. A full disk raises, and costs no attempt."""
        jobs = self._context.repository.list_open_jobs()
        if jobs:
            self._worker.start()  # It imports torch while the sites adapt.
            if due_jobs := [job for job in jobs if job.state is State.REFITTING and job.is_due]:
                self._attempt_refit(min(due_jobs, key=lambda job: job.timeline[-1].time))
            self._last_active_time = time.monotonic()
        elif time.monotonic() > self._last_active_time + _IDLE_TIMEOUT_SECONDS:
            self._worker.stop()

    def _attempt_refit(self, job: SiteJob) -> None:
        context = self._context
        round_, device = context.repository.get_round(job.round), context.load_config().device
        task = partial(refit_head, context.directory, round_, job, device)
        try:
            head, summary = self._worker.run(
                task, partial(self._save_progress, job), partial(self._check_job_open, job)
            )
            with context.repository.transaction():  # Excludes an erasure between the check and the write.
                self._check_job_open(job)
                write_atomically(context.directory.get_head_file(job.round, job.site), head, private=True)
        except _JobEndedError:
            return
        except Exception as error:
            if is_disk_full(error, context.directory.root):
                raise
            self._handle_failure(job, error)
        else:
            apply_event(
                context, job, Event.REFIT_COMPLETED, refit=summary, head=compute_sha256(head), code=None
            )

    def _handle_failure(self, job: SiteJob, error: Exception) -> None:
        code = get_error_code(error)
        if code in (ErrorCode.DATA_UNAVAILABLE, ErrorCode.BAD_STORAGE) or isinstance(error, OSError):
            if job.code is not ErrorCode.SOURCE_UNAVAILABLE:
                log.warning("Round %d, %s: the refit waits for the source: %s", job.round, job.site, error)
            postpone_job(self._context, job, ErrorCode.SOURCE_UNAVAILABLE)
            return
        is_unexpected = not isinstance(error, AttuneError)
        log.error("Round %d, %s: the refit failed: %s", job.round, job.site, error, exc_info=is_unexpected)
        fail_attempt(self._context, job, code if code in _SPECIFIC_CODES else ErrorCode.REFIT_FAILED)

    def _save_progress(self, job: SiteJob, event: ProgressEvent) -> None:
        record_progress(event)
        if time.monotonic() > self._last_progress_time + _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            apply_event(self._context, job, Event.REFIT_PROGRESSED, percent=event.percent)

    def _check_job_open(self, job: SiteJob) -> None:
        stored_job = reload_job(self._context, job)
        if not (stored_job and stored_job.state.is_open):
            raise _JobEndedError
