"""Rejection codes of quality control."""

from typing import Literal, get_args

from attune.errors import DataError

RejectionCode = Literal[
    "unreadable",
    "too_large",
    "not_3d",
    "no_orientation",
    "too_coarse",
    "blank",
    "not_t1",
    "no_brain",
    "cut_off",
    "misaligned",
    "not_mni",
    "failed",
]
REJECTION_CODES: tuple[RejectionCode, ...] = get_args(RejectionCode)


class ScanRejectedError(DataError):
    """Raised when one scan is unusable. Callers exclude that scan and continue with the cohort."""

    def __init__(self, code: RejectionCode, message: str) -> None:
        super().__init__(message)
        self.code: RejectionCode = code
