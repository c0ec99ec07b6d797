"""The UIDs and labels that identify Attune's results in a PACS."""

import uuid
from typing import Any

from attune.federation.protocol.enrollment import get_software_version
from attune_site.pacs.study_store import StudyRecord, StudyResult

MANUFACTURER = "Attune"
RESEARCH_NOTICE = "RESEARCH USE ONLY. Not a medical device, and not for diagnosis."
_NAMESPACE = uuid.UUID("5d0f2c0e-6c1b-4d0a-9a57-3f6f1b7a8e21")
# High numbers put the results after the acquired series.
_SERIES_NUMBERS = {"report": 9001, "overlay": 9002}


def derive_uid(study: StudyRecord, result: StudyResult, kind: str, instance_number: int = 0) -> str:
    """Return the UID of an instance of the `kind` series, or for `instance_number` 0 that of the series.

    It depends only on the study and the model, so a PACS stores a repeated result once.
    """
    return f"2.25.{uuid.uuid5(_NAMESPACE, f'{study.key}/{result.key}/{kind}/{instance_number}').int}"


def get_series_arguments(study: StudyRecord, result: StudyResult, kind: str) -> dict[str, Any]:
    """Return highdicom's arguments for the `report` or `overlay` series."""
    return {
        "series_instance_uid": derive_uid(study, result, kind),
        "series_number": _SERIES_NUMBERS[kind],
        "series_description": f"RESEARCH ONLY: Attune {kind}, {result.model_name}"[:64],
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": f"{result.model_name[:40]} {result.model_id}",
        "software_versions": get_software_version(),
        "specific_character_set": "ISO_IR 192",
    }
