"""The tasks that run in a worker process. They receive no key and do not open the database."""

from typing import TYPE_CHECKING

from attune.bundle.serialization import Bundle, deserialize_weights, serialize_weights
from attune.errors import DataError, DataUnavailableError
from attune.progress import ProgressCallback
from attune.schema.results import RefitSummary
from attune.service.prometheus import record_cohort
from attune.service.worker_process import call_in_parent
from attune.workflows.preflight import check_round_inputs
from attune_server.rounds.spec import RoundSpec
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage import model_files
from attune_server.storage.entities import Round, SiteJob

if TYPE_CHECKING:
    from attune.imaging.dataset.records import PreparedCohort

# The inputs of the round that was refitted last, which its other jobs reuse.
_cached_inputs: dict[Round, "tuple[Bundle, PreparedCohort]"] = {}


def preload_imaging() -> None:
    """Initialize a worker that only prepares scans. It imports torch only if a scan is raw."""
    import attune.imaging.dataset.builder
    import attune.imaging.dataset.scan_preparation  # noqa: F401


def _open_source(
    base: Bundle, round_: Round | RoundSpec, device: str, progress: ProgressCallback
) -> "PreparedCohort":
    from attune.workflows.cohort_loading import open_cohort_for_model

    source = open_cohort_for_model(
        base, round_.source, round_.options, labels=True, device=device, progress=progress
    )
    call_in_parent(record_cohort, len(source), [scan.result.code for scan in source.rejected])
    return source


def prepare_source(base: Bundle, spec: RoundSpec, device: str, *, progress: ProgressCallback) -> int:
    """Prepare the source cohort into the cache, run the pre-flight checks, and return its number of scans."""
    source = _open_source(base, spec, device, progress)
    check_round_inputs(base, source, spec.settings, allow_unlearned=spec.allow_unlearned)
    return len(source)


def _reopen_source(base: Bundle, round_: Round, device: str, progress: ProgressCallback) -> "PreparedCohort":
    """The source was valid when the round started, so any defect now is treated as transient."""
    try:
        source = _open_source(base, round_, device, progress)
        check_round_inputs(base, source, round_.settings, allow_unlearned=True)
    except DataError as error:
        raise DataUnavailableError(str(error)) from error
    if len(source) < (round_.source_scan_count or 0):
        raise DataUnavailableError(
            f"{round_.source} has {len(source)} usable scans, but had {round_.source_scan_count} when the round "
            "started. Restore them, or cancel the round and start another."
        )
    return source


def refit_head(
    directory: CoordinatorDirectory, round_: Round, job: SiteJob, device: str, *, progress: ProgressCallback
) -> tuple[bytes, RefitSummary]:
    """Refit the diagnosis head to the job's update. Return the serialized head and its summary."""
    from attune.service.device_report import log_device
    from attune.training.runtime import create_runtime
    from attune.workflows.adapt import refit_on_source

    inputs = _cached_inputs.pop(round_, None)
    _cached_inputs.clear()
    if inputs is None:
        log_device(device)
        base = model_files.load_base_model(directory, round_.base)
        inputs = base, _reopen_source(base, round_, device, progress)
    base, source = inputs
    update = deserialize_weights(model_files.get_encoder(directory, job).read_verified())
    refit = refit_on_source(base, update, source, round_.settings, create_runtime(device, progress))
    # Stored only after a success, so that a retry opens the source again.
    _cached_inputs[round_] = inputs
    return serialize_weights(refit.head), refit.summary
