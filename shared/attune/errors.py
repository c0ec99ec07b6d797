"""Exception types for errors that the user can fix."""


class AttuneError(Exception):
    """Base class of all errors that are reported without a traceback.

    The message names the parameter or file, the offending value and the fix.

    Attributes:
        code: A stable identifier of the error category. It contains no user data.
    """

    code: str = "error"


class ArgumentError(AttuneError):
    """An argument or option is invalid, or conflicts with another."""

    code = "bad_argument"


class ConfigError(AttuneError):
    """A configuration file cannot be read or has an invalid value."""

    code = "bad_config"


class DataError(AttuneError):
    """A scan, table, atlas or cohort cannot be used."""

    code = "bad_data"


class DataUnavailableError(DataError):
    """An input path is missing or unreadable. The condition may be transient, as on a network share."""

    code = "data_unavailable"


class ModelError(AttuneError):
    """A model is invalid, or does not support the requested operation."""

    code = "bad_model"


class StorageError(AttuneError):
    """Stored state is corrupt or has an unsupported format version, or an output path cannot be written."""

    code = "bad_storage"


class StateError(AttuneError):
    """The operation is not allowed in the current state of a daemon, site, round or job."""

    code = "bad_state"


class DeviceError(AttuneError):
    """The requested compute device is not available."""

    code = "device_unavailable"


class DeviceOutOfMemoryError(DeviceError):
    """The computation does not fit in the device's memory."""

    code = "out_of_memory"


class DivergenceError(AttuneError):
    """Training or inference produced NaN or infinity."""

    code = "diverged"


def is_user_error(error: Exception) -> bool:
    """Return whether `error` is reported as a message instead of a traceback."""
    from pydantic_core import ValidationError

    return isinstance(error, AttuneError | OSError | ValidationError)


def format_error(error: Exception) -> str:
    """Return the error's message. A `ValidationError` becomes one line that lists each invalid field."""
    from pydantic_core import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        for problem in error.errors()
    )
