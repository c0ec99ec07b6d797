"""Reads the attributes of received images that a result refers to or repeats."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread
from pydicom.valuerep import DA, TM

from attune.imaging.volume import Affine
from attune_site.pacs.attribute_text import get_text

# A PACS files a result under these, so they are repeated exactly.
_IDENTIFYING_KEYWORDS = (
    "PatientID",
    "PatientName",
    "AccessionNumber",
    "StudyID",
    "ReferringPhysicianName",
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "SOPInstanceUID",
)
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")
# For attributes that a result omits if they are invalid. Each function returns a false value or raises then.
_VALIDATORS: dict[str, Callable[[str], object]] = {
    "PatientBirthDate": lambda text: re.fullmatch(r"\d{8}", text) and DA(text),
    "StudyDate": lambda text: re.fullmatch(r"\d{8}", text) and DA(text),
    "StudyTime": TM,
    "PatientSex": lambda text: text in ("F", "M", "O"),
}


@dataclass(frozen=True)
class SourceFrame:
    """One slice of a received image."""

    header: Dataset
    # Starts at 1. None in a single-frame image.
    number: int | None
    # ImagePositionPatient, ImageOrientationPatient and PixelSpacing.
    position: NDArray[np.float64]
    orientation: NDArray[np.float64]
    spacing: NDArray[np.float64]

    @property
    def normal(self) -> NDArray[np.float64]:
        return np.cross(self.orientation[:3], self.orientation[3:]).astype(np.float64)

    @property
    def affine(self) -> Affine:
        """From (row, column, 0) to right-anterior-superior coordinates in mm."""
        axes = self.orientation[3:] * self.spacing[0], self.orientation[:3] * self.spacing[1], self.normal
        to_patient = np.vstack([np.column_stack([*axes, self.position]), [0, 0, 0, 1]])
        return np.asarray(np.diag([-1.0, -1, 1, 1]) @ to_patient)


def read_source_headers(files: Sequence[Path]) -> list[Dataset]:
    return [dcmread(file, stop_before_pixels=True) for file in files]


def copy_study_attributes(header: Dataset) -> Dataset:
    """Return the patient and study attributes of `header`, decoded, and without values that highdicom refuses."""
    attributes = Dataset()
    attributes.SOPClassUID = header.file_meta.MediaStorageSOPClassUID
    for keyword in (
        *_IDENTIFYING_KEYWORDS,
        *(keyword for keyword in _OPTIONAL_KEYWORDS if keyword in header),
    ):
        setattr(attributes, keyword, get_text(header, keyword))
    for keyword, validate in _VALIDATORS.items():
        setattr(attributes, keyword, None)
        with suppress(ValueError):
            if validate(text := get_text(header, keyword)):
                setattr(attributes, keyword, text)
    return attributes


def _get_frame_vector(
    header: Dataset, number: int | None, sequence: str, keyword: str
) -> NDArray[np.float64]:
    groups = []
    if number:
        groups = [header.PerFrameFunctionalGroupsSequence[number - 1]]
        groups += header.get("SharedFunctionalGroupsSequence", [])
    items = [item for group in groups for item in group.get(sequence, [])]
    return np.array(next(item for item in [*items, header] if keyword in item)[keyword].value, dtype=float)


def list_frames(headers: Sequence[Dataset]) -> list[SourceFrame]:
    """Return the slices of a series of classic or enhanced images, in order along their normal."""
    frames = [
        SourceFrame(
            header,
            number,
            _get_frame_vector(header, number, "PlanePositionSequence", "ImagePositionPatient"),
            _get_frame_vector(header, number, "PlaneOrientationSequence", "ImageOrientationPatient"),
            _get_frame_vector(header, number, "PixelMeasuresSequence", "PixelSpacing"),
        )
        for header in headers
        for number in range(1, len(header.get("PerFrameFunctionalGroupsSequence", ())) + 1) or [None]
    ]
    normal = frames[0].normal
    return sorted(frames, key=lambda frame: float(frame.position @ normal))
