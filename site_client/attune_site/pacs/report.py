"""The structured report of one result."""

import re
from collections.abc import Iterator, Mapping, Sequence

from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset
from pydicom.uid import EnhancedSRStorage

from attune.schema.results import PredictionStatus
from attune_site.pacs.result_identity import RESEARCH_NOTICE, derive_uid, get_series_arguments
from attune_site.pacs.source_headers import copy_study_attributes
from attune_site.pacs.study_store import StudyRecord, StudyResult

_CODING_SCHEME = "99ATTUNE"
# The code value of each concept, by its meaning.
_CODE_VALUES = {
    "Attune research result": "RESULT",
    "Notice": "NOTICE",
    "Model": "MODEL",
    "Status": "STATUS",
    "Reason": "REASON",
    "Conclusion": "CONCLUSION",
    "Prediction": "PREDICTION",
    "Probability": "PROBABILITY",
    "Class": "CLASS",
    "Estimate": "ESTIMATE",
    "Lower end of the 90% interval": "ESTIMATE_LOW",
    "Upper end of the 90% interval": "ESTIMATE_HIGH",
    "Scanner": "SCANNER",
    "Series": "SERIES",
    "Measured accuracy": "ACCURACY",
    "Overlay colors": "OVERLAY",
    "Replaces": "REPLACES",
}
_CONTAINS = sr.RelationshipTypeValues.CONTAINS


def _make_concept(meaning: str) -> sr.CodedConcept:
    return sr.CodedConcept(_CODE_VALUES[meaning], _CODING_SCHEME, meaning)


def _make_text(
    meaning: str, text: str, relationship: sr.RelationshipTypeValues = _CONTAINS
) -> sr.ContentItem:
    return sr.TextContentItem(_make_concept(meaning), re.sub(r"[\x00-\x1f\x7f]", " ", text), relationship)


def _make_number(meaning: str, value: float) -> sr.ContentItem:
    unit = sr.CodedConcept("1", "UCUM", "no units")
    return sr.NumContentItem(_make_concept(meaning), float(f"{value:.4g}"), unit, relationship_type=_CONTAINS)


def _list_findings(result: StudyResult) -> Iterator[sr.ContentItem]:
    if result.status in (PredictionStatus.REJECTED, PredictionStatus.OUT_OF_DISTRIBUTION):
        yield _make_text("Conclusion", "The model gives no result for this study.")
    if result.prediction:
        yield _make_text("Prediction", result.prediction)
    for name, probability in result.probabilities.items():
        item = _make_number("Probability", round(probability, 4))
        item.ContentSequence = sr.ContentSequence(
            [_make_text("Class", name, sr.RelationshipTypeValues.HAS_CONCEPT_MOD)]
        )
        yield item
    for meaning, value in {
        "Estimate": result.estimate,
        "Lower end of the 90% interval": result.estimate_low,
        "Upper end of the 90% interval": result.estimate_high,
    }.items():
        if value is not None:
            yield _make_number(meaning, value)


def _make_reference(study: StudyRecord, series_uid: str, sop_class_uid: str, instance_uid: str) -> Dataset:
    reference = Dataset()
    reference.StudyInstanceUID, reference.SeriesInstanceUID = study.study_uid, series_uid
    reference.SOPClassUID, reference.SOPInstanceUID = sop_class_uid, instance_uid
    return reference


def create_report(
    study: StudyRecord,
    result: StudyResult,
    headers: Sequence[Dataset],
    notes: Mapping[str, str | None] | None = None,
) -> Dataset:
    """Return an Enhanced SR document in the study. It names the model's earlier rejection as its predecessor.

    Args:
        study: The study, without `result`.
        result: What to report.
        headers: The images that the result is based on. There is at least one.
        notes: Further texts, by their meaning in `_CODE_VALUES`.
    """
    predecessors = [
        _make_reference(
            study,
            derive_uid(study, other, "report"),
            EnhancedSRStorage,
            derive_uid(study, other, "report", 1),
        )
        for other in study.results
        if other.model_name == result.model_name and other.is_rejected and other.delivery != "failed"
    ]
    leading_texts = {
        "Notice": RESEARCH_NOTICE,
        "Model": f"{result.model_name} ({result.model_id})",
        "Status": result.status.value,
        "Reason": result.reason,
        "Replaces": "The earlier report that rejected this study." if predecessors else None,
    }
    trailing_texts = {"Scanner": result.scanner, **(notes or {})}
    root = sr.ContainerContentItem(_make_concept("Attune research result"), is_content_continuous=False)
    root.ContentSequence = sr.ContentSequence(
        [
            *(_make_text(meaning, text) for meaning, text in leading_texts.items() if text),
            *_list_findings(result),
            *(_make_text(meaning, text) for meaning, text in trailing_texts.items() if text),
        ]
    )
    references = [
        _make_reference(study, h.SeriesInstanceUID, h.file_meta.MediaStorageSOPClassUID, h.SOPInstanceUID)
        for h in headers[1:]
    ]
    return sr.EnhancedSR(
        [copy_study_attributes(headers[0]), *references],
        root,
        sop_instance_uid=derive_uid(study, result, "report", 1),
        instance_number=1,
        is_complete=True,
        previous_versions=predecessors or None,
        coding_schemes=[
            CodingSchemeIdentificationItem(_CODING_SCHEME, name="Attune", responsible_organization="Attune")
        ],
        **get_series_arguments(study, result, "report"),
    )
