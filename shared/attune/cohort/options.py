"""Options that override the automatic detection of a cohort's table, columns and scans."""

from typing import Literal

from pydantic import Field, field_validator

from attune.cohort.path_pattern import compile_path_pattern
from attune.schema.record import Record


class DataOptions(Record):
    """How to read a cohort. Each field is a command-line option and a config key of the same name."""

    id_column: str | None = Field(None, description="Column with the participant id.")
    session_column: str | None = Field(None, description="Column with the session (visit) id.")
    age_column: str | None = Field(None, description="Column with the age in years.")
    sex_column: str | None = Field(None, description="Column with the sex.")
    label_column: str | None = Field(None, description="Column with the diagnosis.")
    scanner_column: str | None = Field(
        None,
        description="Column with the scanner. Default: `scanner`, else the DICOM header or JSON sidecar.",
    )
    table: str | None = Field(
        None, description="The participant table, if the directory has several or none."
    )
    sheet: str | None = Field(None, description="The sheet to read, if the workbook has several tables.")
    age_unit: Literal["years", "months", "weeks", "days"] | None = Field(
        None, description="Unit of the ages."
    )
    sex_codes: str | None = Field(None, description="Meaning of the sex codes, such as 1=M,2=F.")
    path_pattern: str | None = Field(
        None, description="Position of the ids in each scan's path, such as {id}/{session}/*.nii.gz."
    )
    series: str | None = Field(
        None,
        description="DICOM series to take: numbers or descriptions in order of preference, first or last.",
    )
    preprocessed: bool = Field(False, description="Scans are already brain-extracted and in MNI space.")

    @field_validator("path_pattern")
    @classmethod
    def _validate_path_pattern(cls, pattern: str | None) -> str | None:
        if pattern:
            compile_path_pattern(pattern)
        return pattern


DEFAULT_OPTIONS = DataOptions()
