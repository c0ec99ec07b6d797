import pickle
from pathlib import Path

import pytest

from attune import errors
from attune.federation.protocol.error_codes import ErrorCode, JobError, get_error_code


def test_every_error_code_has_description():
    assert [code for code in ErrorCode if not code.description.endswith(".")] == []


def test_runbook_lists_every_error_code():
    runbook = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    assert [code for code in ErrorCode if f"`{code}`" not in runbook] == []


@pytest.mark.parametrize(
    ("error", "expected_code", "is_retryable"),
    [
        (JobError(ErrorCode.DECLINED), "declined", False),
        (errors.ArgumentError(), "bad_data", False),
        (errors.ConfigError(), "bad_config", False),
        (errors.DataError(), "bad_data", False),
        (errors.DataUnavailableError(), "data_unavailable", True),
        (errors.ModelError(), "bad_model", False),
        (errors.StorageError(), "bad_storage", True),
        (errors.DeviceError(), "device_unavailable", False),
        (errors.DeviceOutOfMemoryError(), "out_of_memory", True),
        (errors.DivergenceError(), "diverged", False),
        (MemoryError(), "out_of_memory", True),
        (errors.StateError(), "crashed", True),
        (KeyError("sub-01"), "crashed", True),
    ],
)
def test_get_error_code_maps_exception_type(error, expected_code, is_retryable):
    code = get_error_code(error)
    assert (code, code.is_retryable) == (ErrorCode(expected_code), is_retryable)


def test_job_error_survives_pickling():
    error = pickle.loads(pickle.dumps(JobError(ErrorCode.COHORT_TOO_SMALL, "12 participants")))
    assert (error.code, str(error)) == (ErrorCode.COHORT_TOO_SMALL, "12 participants")
