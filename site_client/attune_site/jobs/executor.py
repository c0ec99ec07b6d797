"""Runs the current job's computing phases in the worker, and records their results."""

import logging
import shutil
import threading
from functools import partial
from typing import TypeVar

from attune.errors import AttuneError, ConfigError, DataUnavailableError
from attune.federation.protocol.messages import Phase
from attune.progress import ProgressEvent
from attune.service.lifecycle import is_disk_full
from attune.service.prometheus import record_progress
from attune.service.worker_process import Worker, WorkerTask
from attune.utils.clock import get_utc_now
from attune.workflows.preflight import is_model_usable
from attune_site.config import load_site_config
from attune_site.inference.drift_monitor import DriftMonitor
from attune_site.jobs import tasks
from attune_site.jobs.state_machine import COMPUTING_PHASES, OPEN_PHASES, JobEvent
from attune_site.jobs.state_store import JobStateStore, StaleJobStateError
from attune_site.model_registry import ModelRegistry, get_model_name
from attune_site.privacy.ledger import PrivacyLedger
from attune_site.privacy.tombstones import guard_scan_access
from attune_site.privacy.update_protection import protect_update
from attune_site.state_directory import SiteDirectory
from attune_site.storage.job_state import JobState

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class JobExecutor:
    """Runs step 2 before the coordinator's refit, and step 4 after it.

    Args:
        home: The site's state directory.
        store: The job state.
        worker: Runs the computations.
        stop: Set when the daemon shuts down.
    """

    def __init__(
        self, home: SiteDirectory, store: JobStateStore, worker: Worker, stop: threading.Event
    ) -> None:
        self._home, self._store, self._worker, self._stop = home, store, worker, stop
        self._last_logged_pause: tuple[str, str] | None = None

    def run_next_step(self, timeout_seconds: float = 2) -> None:
        """Wait up to `timeout_seconds` for a job in a computing phase, and run that phase.

        An invalid config or unavailable data pauses the job until the next call. A full disk is raised, so that
        the caller retries. Any other error fails the job.
        """
        self._worker.start()  # so that torch is imported before a job arrives
        store = self._store
        store.wait_until(
            lambda state: state.phase in COMPUTING_PHASES and not store.pause_cause, timeout_seconds
        )
        self._cancel_expired_job()
        state = self._store.job_state
        self._release_resources(state)
        if state is None or state.phase not in COMPUTING_PHASES:
            return
        try:
            with guard_scan_access(self._home) as tombstones:
                self._store.check_current(state)
                inputs = tasks.TaskInputs(self._home, load_site_config(self._home), state, tombstones)
                (self._assemble_model if state.phase is Phase.CHECKING else self._compute_update)(inputs)
        except StaleJobStateError:
            log.info("Round %d: computation stopped", state.job.round)
        except (ConfigError, DataUnavailableError) as error:
            self._pause_job(state, error)
        except Exception as error:
            # A service manager signals the worker too. That is no failure: the job resumes at the next start.
            if self._stop.is_set() or is_disk_full(error, self._home.root):
                raise
            self._store.fail_job(state.job, error)

    def _pause_job(self, state: JobState, cause: AttuneError) -> None:
        if (pause := (state.job.nonce, str(cause))) != self._last_logged_pause:
            self._last_logged_pause = pause
            log.warning("Round %d is paused. %s", state.job.round, cause, extra={"round": state.job.round})
        self._store.pause_cause = cause

    def _cancel_expired_job(self) -> None:
        if (state := self._store.job_state) and state.job.deadline < get_utc_now():
            self._store.cancel_job(state.job, "The round's deadline passed.")

    def _release_resources(self, state: JobState | None) -> None:
        """Remove the files of jobs that cannot resume, and free GPU memory between jobs."""
        is_open = state is not None and state.phase in OPEN_PHASES
        can_resume = is_open or (
            state and state.code and state.code.is_retryable and state.job.deadline > get_utc_now()
        )
        for directory in self._home.jobs_directory.glob("*"):
            if not (state and can_resume and directory.name == state.job.nonce):
                shutil.rmtree(directory, ignore_errors=True)
        if not is_open and self._worker.uses_gpu:
            self._worker.stop()

    def _run_task(self, state: JobState, task: WorkerTask[Result]) -> Result:
        def report_progress(event: ProgressEvent) -> None:
            self._store.percent, self._store.pause_cause = event.percent, None
            record_progress(event)

        def check_cancelled() -> None:
            self._cancel_expired_job()
            self._store.check_current(state)

        return self._worker.run(task, report_progress, check_cancelled)

    def _compute_update(self, inputs: tasks.TaskInputs) -> None:
        snapshot = self._run_task(inputs.job_state, partial(tasks.prepare_snapshot, inputs))
        state = self._store.apply_event(inputs.job_state, JobEvent.COHORT_PREPARED, snapshot=snapshot)
        update, changes = self._run_task(state, partial(tasks.compute_update, inputs, snapshot))
        self._store.check_current(state)
        content, changes["protection"] = protect_update(
            PrivacyLedger(self._home),
            load_site_config(self._home),
            state.job,
            inputs.load_base_model(),
            update,
        )
        changes["encoder"] = inputs.directory.write_weights("encoder", content)
        self._store.apply_event(state, JobEvent.ENCODER_ADAPTED, **changes)

    def _assemble_model(self, inputs: tasks.TaskInputs) -> None:
        state = inputs.job_state
        # A job that version 0.1.0 adapted has no snapshot.
        snapshot = state.snapshot or self._run_task(state, partial(tasks.prepare_snapshot, inputs))
        # The model's id is sent. Without a salt, a holder of candidate scans could recompute it.
        salt = self._home.load_keys().derive_secret(f"model/{state.job.nonce}")
        model, pseudonyms = self._run_task(state, partial(tasks.assemble_model, inputs, snapshot, salt))
        needs_approval = load_site_config(self._home).needs_model_approval(
            get_model_name(state.job, model.manifest)
        )
        acceptance, accepted = model.manifest.acceptance, is_model_usable(model)
        assert acceptance

        def register_model() -> None:
            if accepted:
                DriftMonitor(self._home).reset(model.id, pseudonyms)
            ModelRegistry(self._home).add_model(
                model, state.job, snapshot.scan_options, accepted=accepted, needs_approval=needs_approval
            )

        self._store.apply_event(
            state,
            JobEvent.MODEL_ACCEPTED if accepted else JobEvent.MODEL_REJECTED,
            before_commit=register_model,
            acceptance=acceptance,
            model=model.id,
            detail=acceptance.reasons or None,
        )
