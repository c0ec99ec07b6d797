"""A job's computations. They run in the worker process, and never load the site's keys."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from attune.bundle.serialization import Bundle, Weights, deserialize_weights, serialize_weights
from attune.cohort.participant_filter import exclude_participants
from attune.errors import StorageError
from attune.imaging.dataset.records import PreparedCohort
from attune.progress import ProgressCallback
from attune.service.prometheus import record_cohort
from attune.service.worker_process import call_in_parent
from attune.utils.text import format_count
from attune.workflows.preflight import check_prevalence
from attune_site.config import SiteConfig
from attune_site.model_index import ScanOptions
from attune_site.model_registry import ModelRegistry
from attune_site.privacy.tombstones import Tombstones
from attune_site.state_directory import SiteDirectory
from attune_site.storage.cohort_snapshot import load_snapshot, save_snapshot
from attune_site.storage.job_directory import JobDirectory
from attune_site.storage.job_state import CohortSnapshot, JobState, JobStateChanges

if TYPE_CHECKING:
    from attune.training.runtime import Runtime

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskInputs:
    home: SiteDirectory
    config: SiteConfig
    job_state: JobState
    tombstones: Tombstones

    @property
    def directory(self) -> JobDirectory:
        return JobDirectory(self.home, self.job_state.job)

    def load_base_model(self) -> Bundle:
        """Load the job's base model, and check the job against the current policy."""
        base = ModelRegistry(self.home).load_model(self.job_state.job.base)
        self.config.check_job(self.job_state.job, base.manifest)
        return base

    def load_cohort(self, base: Bundle, snapshot: CohortSnapshot) -> PreparedCohort:
        """Load the job's snapshot, and check it against the current policy."""
        cohort = load_snapshot(self.directory.snapshot_directory, snapshot.checksum, base.manifest.recipe)
        if any(self.tombstones.contains(item.scan.participant_id) for item in cohort.scans):
            raise StorageError("The job's snapshot contains an erased participant.")
        self.config.check_cohort(cohort, self.job_state.columns)
        return cohort


def create_task_runtime(
    home: SiteDirectory, config: SiteConfig, progress: ProgressCallback, checkpoint: Path | None = None
) -> "Runtime":
    from attune.service.device_report import log_device
    from attune.training.runtime import create_runtime

    log_device(config.device)
    runtime = create_runtime(config.device, progress)
    return replace(runtime, checkpoint=checkpoint, cache_directory=home.cache_directory)


def prepare_snapshot(inputs: TaskInputs, *, progress: ProgressCallback) -> CohortSnapshot:
    """Preprocess the site's scans, check them against the policy, and save them as the job's snapshot.

    An intact snapshot from before a restart or an earlier attempt is kept.
    """
    from attune_site.jobs.site_cohort import open_site_cohort

    config, state, base = inputs.config, inputs.job_state, inputs.load_base_model()
    check_prevalence(base, state.job.settings, config.prevalence)
    if state.snapshot:
        try:
            inputs.load_cohort(base, state.snapshot)
            return state.snapshot
        except StorageError as error:
            log.warning("Preparing the cohort again: %s", error)
    with exclude_participants(inputs.tombstones.contains):
        cohort = open_site_cohort(config, base.manifest.recipe, inputs.home.cache_directory, progress)
    call_in_parent(record_cohort, len(cohort), [rejected.result.code for rejected in cohort.rejected])
    if cohort.problems:
        log.warning(
            "The cohort has %s: see `attune-site check`", format_count(len(cohort.problems), "problem")
        )
    config.check_cohort(cohort, state.columns)
    return CohortSnapshot(
        checksum=save_snapshot(inputs.directory.snapshot_directory, cohort, state.columns),
        scan_options=ScanOptions(
            preprocessed=config.preprocessed or cohort.origin == "external", series=config.series
        ),
    )


def compute_update(
    inputs: TaskInputs, snapshot: CohortSnapshot, *, progress: ProgressCallback
) -> tuple[Weights, JobStateChanges]:
    """Run step 2. Returns the exact update, which is not saved, and the other results."""
    from attune.workflows.adapt import adapt_at_site

    base, directory = inputs.load_base_model(), inputs.directory
    runtime = create_task_runtime(inputs.home, inputs.config, progress, directory.checkpoint_file)
    result = adapt_at_site(base, inputs.load_cohort(base, snapshot), inputs.job_state.job.settings, runtime)
    return result.update, JobStateChanges(
        auxiliary=directory.write_weights("auxiliary", serialize_weights(result.auxiliary)),
        summary=result.summary,
    )


def assemble_model(
    inputs: TaskInputs, snapshot: CohortSnapshot, salt: str, *, progress: ProgressCallback
) -> tuple[Bundle, dict[str, str]]:
    """Run step 4 with the update that was sent. Returns the model, and each scan's pseudonym by its digest."""
    from attune.workflows.adapt import AdaptationResult, RefitResult, assemble_site_model

    state, base, directory = inputs.job_state, inputs.load_base_model(), inputs.directory
    assert state.summary
    assert state.refit
    cohort = inputs.load_cohort(base, snapshot)
    update = deserialize_weights(directory.read_weights("encoder", state.encoder))
    auxiliary = deserialize_weights(directory.read_weights("auxiliary", state.auxiliary))
    head = deserialize_weights(directory.read_weights("head", state.head))
    model = assemble_site_model(
        base,
        state.job.settings,
        AdaptationResult(update, auxiliary, state.summary),
        RefitResult(head, state.refit),
        cohort,
        create_task_runtime(inputs.home, inputs.config, progress),
        prevalence=inputs.config.prevalence,
        previous=ModelRegistry(inputs.home).find_previous_model(state.job, base.manifest),
    )
    pseudonyms = {item.digest: inputs.tombstones.hash_id(item.scan.participant_id) for item in cohort.scans}
    return model.with_manifest(salt=salt), pseudonyms
