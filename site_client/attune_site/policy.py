"""The limits that a site sets on jobs and on outgoing data. They override the coordinator's request."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pydantic import Field, field_validator

from attune.cohort.records import count_participants
from attune.errors import ConfigError
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.messages import Job
from attune.federation.protocol.model_names import ModelName
from attune.presets.registry import is_preset_available
from attune.privacy.accountant import DEFAULT_DELTA, DEFAULT_EPSILON
from attune.schema.manifest import Architecture, Manifest
from attune.schema.names import normalize_name
from attune.schema.preset_name import BUILTIN_PRESET_NAMES
from attune.schema.record import Record

if TYPE_CHECKING:
    from attune.imaging.dataset.records import PreparedCohort


def _normalize_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(normalize_name, names))


def get_job_columns(job: Job, manifest: Manifest | None) -> tuple[str, ...]:
    """Return the columns that `job` reads. Without `manifest`, only those that its settings name are known."""
    if job.settings.tasks is not None:
        return _normalize_names(job.settings.tasks)
    return tuple(task.name for task in manifest.tasks) if manifest else ()


class Policy(Record):
    """Each `check_*` method raises if the policy forbids the action."""

    epsilon_budget: float = Field(
        DEFAULT_EPSILON,
        ge=0,
        le=100,
        description="The total ε of all that this site sends. 0 sends no statistic.",
    )
    delta: float = Field(DEFAULT_DELTA, ge=1e-12, le=0.01, description="The δ of the privacy guarantee.")
    allow_unbounded: bool = Field(
        False, description="Allow results without a privacy bound, such as those of the method `paper`."
    )
    allowed_presets: tuple[str, ...] = Field(
        (), description="Presets from other packages that a job may use."
    )
    min_participants: int = Field(30, ge=1, description="Refuse to adapt on fewer participants than this.")
    min_count: int = Field(
        5, ge=1, description="Send no statistic computed from fewer participants than this."
    )
    allowed_columns: tuple[str, ...] = Field(("age", "sex"), description="Columns that a job may train on.")
    max_epochs: int = Field(100, ge=1, description="Refuse a job with more epochs.")
    max_model_megabytes: int = Field(1000, ge=1, le=8000, description="Refuse a larger model.")
    max_rounds_per_day: int = Field(10, ge=0, description="Refuse more jobs than this in any 24 hours.")
    approve_jobs: bool = Field(False, description="Wait for `attune-site approve` before a job reads a scan.")
    approve_results: bool = Field(
        False, description="Wait for `attune-site approve` before sending a result."
    )
    approve_models: bool | tuple[ModelName, ...] = Field(
        False,
        description="Wait for `attune-site activate` before using a new model: true, or a list of names.",
    )
    share_evaluations: bool = Field(
        False, description="Send scores on labeled scans, on request and for `attune-site evaluate --share`."
    )
    share_drift: bool = Field(
        True, description="Report whether scans have drifted. Outside the privacy bound."
    )
    share_accuracy_estimate: bool = Field(
        False, description="Report each model's estimated accuracy. Outside the privacy bound."
    )

    _normalize_columns = field_validator("allowed_columns")(lambda names: _normalize_names(names))

    @property
    def max_model_bytes(self) -> int:
        return self.max_model_megabytes * 10**6

    def needs_model_approval(self, name: str) -> bool:
        return self.approve_models if isinstance(self.approve_models, bool) else name in self.approve_models

    def check_privacy_bound(self, *, is_bounded: bool) -> None:
        if not (is_bounded or self.allow_unbounded):
            detail = "The result would have no privacy bound, and allow_unbounded is false."
            raise JobError(ErrorCode.UNBOUNDED_NOT_ALLOWED, detail)

    def check_preset(self, architecture: Architecture) -> None:
        """Check a model's preset without loading a plug-in's code."""
        preset, package = architecture.preset, architecture.package
        if preset in BUILTIN_PRESET_NAMES:
            return
        allow_step = f"add {preset!r} to allowed_presets in config.toml"
        if not is_preset_available(preset):
            subject = f"the package {package}" if package else "the package that provides it"
            detail = (
                f"The model needs the preset {preset!r}. Install {subject} from a source that you trust, "
                f"{allow_step}, and restart the daemon."
            )
            raise JobError(ErrorCode.PRESET_NOT_INSTALLED, detail)
        if preset not in self.allowed_presets:
            detail = f"The model needs the plug-in preset {preset!r}. To allow it, {allow_step}."
            raise JobError(ErrorCode.PRESET_NOT_ALLOWED, detail)

    def check_job_rate(self, recent_job_count: int) -> None:
        if recent_job_count >= self.max_rounds_per_day:
            detail = (
                f"{recent_job_count} jobs ran in 24 hours; max_rounds_per_day is {self.max_rounds_per_day}."
            )
            raise JobError(ErrorCode.TOO_MANY_ROUNDS, detail)

    def check_evaluation_sharing(self) -> None:
        if not self.share_evaluations:
            raise ConfigError("--share requires `share_evaluations = true` in config.toml, but it is false.")

    def check_job(self, job: Job, manifest: Manifest | None = None) -> None:
        if (epochs := job.settings.epochs) > self.max_epochs:
            detail = f"The job requests {epochs} epochs; max_epochs is {self.max_epochs}."
            raise JobError(ErrorCode.TOO_MANY_EPOCHS, detail)
        if job.base_bytes > self.max_model_bytes:
            detail = f"The model is {job.base_bytes / 1e6:.0f} MB; max_model_megabytes is {self.max_model_megabytes}."
            raise JobError(ErrorCode.MODEL_TOO_LARGE, detail)
        if manifest:
            self.check_preset(manifest.architecture)
        for column in get_job_columns(job, manifest):
            if column not in self.allowed_columns:
                detail = f"The job trains on {column!r}, which is not in allowed_columns."
                raise JobError(ErrorCode.COLUMN_NOT_ALLOWED, detail)

    def check_cohort(self, cohort: "PreparedCohort", columns: Sequence[str]) -> None:
        """Count participants, not scans. Training on a column that few participants have could identify them."""
        count = min(cohort.participant_count, count_participants(item.scan for item in cohort.scans))
        if count < self.min_participants:
            detail = (
                f"{count} identified participants have a usable scan; min_participants is {self.min_participants}. "
                "Scans that match no row of the table do not count: see `attune-site check`."
            )
            raise JobError(ErrorCode.COHORT_TOO_SMALL, detail)
        for column in columns:
            count = len(
                {item.split_group for item in cohort.scans if item.scan.get_column_value(column) is not None}
            )
            if 0 < count < self.min_count:
                detail = (
                    f"Only {count} participants have a value for {column!r}; min_count is {self.min_count}."
                )
                raise JobError(ErrorCode.COHORT_TOO_SMALL, detail)
