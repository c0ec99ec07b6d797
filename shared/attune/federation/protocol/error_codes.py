"""Reasons why a job failed or a message was rejected. Only the code is sent; each side has the descriptions."""

from enum import StrEnum

from attune.errors import ArgumentError, AttuneError


class ErrorCode(StrEnum):
    COHORT_TOO_SMALL = "cohort_too_small"
    COLUMN_NOT_ALLOWED = "column_not_allowed"
    TOO_MANY_EPOCHS = "too_many_epochs"
    MODEL_TOO_LARGE = "model_too_large"
    TOO_MANY_ROUNDS = "too_many_rounds"
    UNBOUNDED_NOT_ALLOWED = "unbounded_not_allowed"
    PRESET_NOT_INSTALLED = "preset_not_installed"
    PRESET_NOT_ALLOWED = "preset_not_allowed"
    NAME_CONFLICT = "name_conflict"
    EVALUATION_NOT_ALLOWED = "evaluation_not_allowed"
    NO_LABELS = "no_labels"
    BUDGET_EXHAUSTED = "budget_exhausted"
    MODEL_UNAVAILABLE = "model_unavailable"
    DECLINED = "declined"
    BAD_CONFIG = "bad_config"
    BAD_DATA = "bad_data"
    DATA_UNAVAILABLE = "data_unavailable"
    BAD_MODEL = "bad_model"
    BAD_STORAGE = "bad_storage"
    DEVICE_UNAVAILABLE = "device_unavailable"
    OUT_OF_MEMORY = "out_of_memory"
    DIVERGED = "diverged"
    CRASHED = "crashed"
    PROTOCOL_VERSION = "protocol_version"
    BAD_SIGNATURE = "bad_signature"
    REPLAYED = "replayed"
    MALFORMED = "malformed"
    OVERSIZE = "oversize"
    WRONG_TENSORS = "wrong_tensors"
    NOT_FINITE = "not_finite"
    WRONG_MODEL = "wrong_model"
    REFIT_FAILED = "refit_failed"
    SOURCE_UNAVAILABLE = "source_unavailable"
    CORRUPT_FILE = "corrupt_file"
    SUPERSEDED = "superseded"
    REVOKED = "revoked"

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]

    @property
    def is_retryable(self) -> bool:
        """Whether the coordinator starts another attempt of a job that failed with this code."""
        return self in _RETRYABLE_CODES


_RETRYABLE_CODES = frozenset(
    {
        ErrorCode.BAD_STORAGE,
        ErrorCode.CRASHED,
        ErrorCode.DATA_UNAVAILABLE,
        ErrorCode.OUT_OF_MEMORY,
        ErrorCode.REFIT_FAILED,
    }
)
_SITE_STATUS_HINT = "The site's operator can see the cause with `attune-site status`."
_DESCRIPTIONS = {
    ErrorCode.COHORT_TOO_SMALL: "The site has fewer usable participants than its policy's `min_participants`.",
    ErrorCode.COLUMN_NOT_ALLOWED: "The job trains on a column that is not in the site's `allowed_columns`.",
    ErrorCode.TOO_MANY_EPOCHS: "The job requests more epochs than the site's `max_epochs`.",
    ErrorCode.MODEL_TOO_LARGE: "The model is larger than the site's `max_model_megabytes`.",
    ErrorCode.TOO_MANY_ROUNDS: "The site has reached its `max_rounds_per_day`.",
    ErrorCode.UNBOUNDED_NOT_ALLOWED: (
        "The job's method has no privacy bound, and the site's `allow_unbounded` is false. Use `--method attune`."
    ),
    ErrorCode.PRESET_NOT_INSTALLED: "The package that provides the model's preset is not installed at the site.",
    ErrorCode.PRESET_NOT_ALLOWED: "The model's preset is a plug-in that is not in the site's `allowed_presets`.",
    ErrorCode.NAME_CONFLICT: (
        "The site has a model for another task under this name. Start a round with another `--name`."
    ),
    ErrorCode.EVALUATION_NOT_ALLOWED: (
        "The site's `share_evaluations` is false, or it requires approval. Its operator can run "
        "`attune-site evaluate --share`."
    ),
    ErrorCode.NO_LABELS: "The site has no labeled scans to evaluate on, or too few.",
    ErrorCode.BUDGET_EXHAUSTED: "The site's remaining privacy budget is too small for an evaluation.",
    ErrorCode.MODEL_UNAVAILABLE: "The site no longer has the model, or its base model.",
    ErrorCode.DECLINED: "The site's operator declined.",
    ErrorCode.BAD_CONFIG: f"The site's config file cannot be read. {_SITE_STATUS_HINT}",
    ErrorCode.BAD_DATA: f"The site's scans or table cannot be used for this job. {_SITE_STATUS_HINT}",
    ErrorCode.DATA_UNAVAILABLE: f"The site's data directory is missing or unreadable. {_SITE_STATUS_HINT}",
    ErrorCode.BAD_MODEL: f"The model is invalid or does not support this job. {_SITE_STATUS_HINT}",
    ErrorCode.BAD_STORAGE: f"A file at the site is corrupt or cannot be written. {_SITE_STATUS_HINT}",
    ErrorCode.DEVICE_UNAVAILABLE: "The site's `device` is not usable. Its operator can run `attune-site doctor`.",
    ErrorCode.OUT_OF_MEMORY: "Adaptation or the refit ran out of memory.",
    ErrorCode.DIVERGED: "Training produced NaN or infinity. Start a round with a lower learning rate.",
    ErrorCode.CRASHED: f"The job stopped at the site with an unexpected error. {_SITE_STATUS_HINT}",
    ErrorCode.PROTOCOL_VERSION: "The site and the coordinator use different protocol versions. Upgrade the older.",
    ErrorCode.BAD_SIGNATURE: "A message was not signed by the expected key.",
    ErrorCode.REPLAYED: "A message is out of sequence, or belongs to another federation, site, round or request.",
    ErrorCode.MALFORMED: "A message could not be parsed. Check that both sides run the same version of Attune.",
    ErrorCode.OVERSIZE: "A message exceeded its size limit.",
    ErrorCode.WRONG_TENSORS: "The weights do not have the model's tensor names, shapes and types.",
    ErrorCode.NOT_FINITE: "The weights contain NaN or infinity.",
    ErrorCode.WRONG_MODEL: "The weights belong to a model other than the job's.",
    ErrorCode.REFIT_FAILED: "Refitting the head on the source cohort failed. See the coordinator's log.",
    ErrorCode.SOURCE_UNAVAILABLE: (
        "The coordinator cannot read the source cohort. The refit is retried until the round's deadline."
    ),
    ErrorCode.CORRUPT_FILE: (
        "A model file at the coordinator does not match its checksum. Restore a backup, or start a new round."
    ),
    ErrorCode.SUPERSEDED: (
        "The site has cancelled this round or seen a later one. The coordinator was restored from a backup: "
        "start a new round."
    ),
    ErrorCode.REVOKED: "The site was revoked.",
}


class JobError(AttuneError):
    """Raised when a policy or validation check fails.

    `code` may be sent to the peer; `detail` can contain paths and stays local.
    """

    code: ErrorCode

    def __init__(self, code: ErrorCode, detail: str = "") -> None:
        super().__init__(detail or code.description)
        self.code = code

    def __reduce__(self) -> tuple[type["JobError"], tuple[ErrorCode, str]]:
        return type(self), (self.code, str(self))


def get_error_code(error: BaseException) -> ErrorCode:
    """Return the code to report for a job that `error` ended. It contains no user data."""
    # torch.OutOfMemoryError is matched by name, to avoid importing torch.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return ErrorCode.OUT_OF_MEMORY
    if isinstance(error, ArgumentError):  # The job's settings do not fit the site's cohort.
        return ErrorCode.BAD_DATA
    if isinstance(error, AttuneError) and error.code in set(ErrorCode):
        return ErrorCode(error.code)
    return ErrorCode.CRASHED
