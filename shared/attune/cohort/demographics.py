"""The age, sex and date that a DICOM header gives."""

import re
from datetime import date

from attune.cohort.dates import parse_dates
from attune.cohort.dicom import DicomHeader
from attune.cohort.tables.value_parsers import MAX_AGE, Sex, parse_age

# Anonymizers write these dates, or one before 1902.
_PLACEHOLDER_DATES = (date(1970, 1, 1), date(2000, 1, 1))
_MIN_YEAR = 1902
_DAYS_PER_YEAR = 365.25
_SEXES: dict[str, Sex] = {"F": "F", "M": "M"}


def parse_header_date(text: str) -> date | None:
    """Return the date, or None if it is invalid or a placeholder."""
    parsed = min(parse_dates(text), default=None)
    return parsed if parsed and parsed.year >= _MIN_YEAR and parsed not in _PLACEHOLDER_DATES else None


def compute_patient_age(header: DicomHeader) -> float | None:
    """Return the age in years from PatientAge, else from the dates, which anonymizers alter more often."""
    ages = [None if re.match(r"999", header.patient_age) else parse_age(header.patient_age, "years")]
    birth_date, study_date = (
        parse_header_date(header.patient_birth_date),
        parse_header_date(header.study_date),
    )
    if birth_date and study_date:
        ages.append((study_date - birth_date).days / _DAYS_PER_YEAR)
    return next((round(age, 2) for age in ages if age and 0.01 <= age <= MAX_AGE), None)


def get_patient_sex(header: DicomHeader) -> Sex | None:
    return _SEXES.get(header.patient_sex.upper())
