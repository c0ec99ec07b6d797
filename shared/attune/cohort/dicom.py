"""Read the attributes of classic and enhanced DICOM objects that the cohort loader needs."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from attune.cohort.device_names import format_device_name

if TYPE_CHECKING:  # pydicom takes 0.25 s to import, so it is imported only if there is a DICOM file.
    from pydicom.dataset import Dataset, FileDataset
    from pydicom.tag import BaseTag

PREFIX_BYTES = 132

_SOP_INSTANCE_UID = 0x00080018
_NUMBER_OF_FRAMES = 0x00280008
_COLUMNS = 0x00280011
_PER_FRAME_GROUPS = 0x52009230
_KEYWORDS = """
    SOPInstanceUID PatientID PatientSex PatientBirthDate StudyInstanceUID StudyDate SeriesInstanceUID
    SeriesNumber SeriesDescription ProtocolName Modality ImageType ComplexImageComponent AcquisitionContrast
    MRAcquisitionType ScanningSequence SequenceName PulseSequenceName EchoNumbers EchoTime RepetitionTime
    InversionTime ContrastBolusAgent ContrastBolusAgentSequence ContrastBolusVolume ContrastBolusIngredient
    SliceThickness SpacingBetweenSlices ImageOrientationPatient NumberOfFrames Rows Columns PatientAge
"""
_DEVICE_KEYWORDS = (
    "Manufacturer",
    "ManufacturerModelName",
    "DeviceSerialNumber",
    "StationName",
    "MagneticFieldStrength",
)
_NO_AGENT_VALUES = ("", "0", "-", "n", "no", "none", "n/a", "na", "off", "no contrast", "without", "native")


@dataclass(frozen=True)
class DicomHeader:
    """The attributes that the slices of one volume share. An absent attribute is empty or 0."""

    patient_id: str
    patient_sex: str
    patient_birth_date: str
    patient_age: str
    device_name: str | None
    study_uid: str
    study_date: str
    series_uid: str
    series_number: str
    description: str
    protocol: str
    modality: str
    # The values of ImageType and ComplexImageComponent.
    image_type: frozenset[str]
    acquisition_contrast: str
    acquisition_type: str
    scanning_sequence: frozenset[str]
    sequence_name: str
    echo_number: float
    # Times are in ms.
    echo_time: float
    repetition_time: float
    inversion_time: float
    contrast_agent: str
    slice_spacing_mm: float
    orientation: tuple[float, ...]
    # (columns, rows, frames). Columns and rows are 0 for an object that is not an image.
    shape: tuple[int, int, int]


def has_dicom_prefix(prefix: bytes) -> bool:
    """Return whether a file's first `PREFIX_BYTES` bytes start a DICOM object, with or without a preamble."""
    if prefix[128:132] == b"DICM" or prefix.startswith(b"DICM"):
        return True
    # Without a preamble, the file starts with an early element of group 0002 or 0008, and a VR or short length.
    has_vr_or_length = prefix[4:6].isupper() or prefix[5:8] == b"\0\0\0"
    return prefix[:2] in (b"\x02\0", b"\x08\0") and prefix[3:4] == b"\0" and has_vr_or_length


def names_contrast_agent(value: str) -> bool:
    return value.strip().casefold() not in _NO_AGENT_VALUES


@cache
def _get_tags() -> list["BaseTag | int"]:
    from pydicom.tag import Tag

    return list(map(Tag, [*_KEYWORDS.split(), *_DEVICE_KEYWORDS]))


def _read_dataset(stream: BinaryIO) -> "FileDataset":
    from pydicom.filereader import read_partial

    # int.__gt__ avoids BaseTag's comparison, which is implemented in Python and runs for each element.
    return read_partial(
        stream, lambda tag, *_: int.__gt__(tag, _COLUMNS), force=True, specific_tags=_get_tags()
    )


def _read_functional_groups(stream: BinaryIO, dataset: "FileDataset") -> list["Dataset"]:
    """Continue reading `stream`, and return the shared functional groups and those of the first frame."""
    from pydicom.filereader import read_dataset, read_sequence_item

    is_implicit, is_little_endian = map(bool, dataset.original_encoding)
    remainder = read_dataset(
        stream, is_implicit, is_little_endian, stop_when=lambda tag, *_: tag >= _PER_FRAME_GROUPS
    )
    items = list(remainder.get("SharedFunctionalGroupsSequence") or [])
    # Parsing every frame would take about 0.1 s for each file. The stream is at the start of an element.
    element_header = stream.read(8 if is_implicit else 12)
    if element_header.startswith(b"\x00\x52\x30\x92") and any(element_header[-4:]):
        items.append(read_sequence_item(stream, is_implicit, is_little_endian, "iso8859") or [])
    return [
        element.value[0]
        for item in items
        for element in item
        if element.VR == "SQ" and element.value and not element.is_private
    ]


class _AttributeReader:
    """Looks up an attribute at the top level, then in the functional groups."""

    def __init__(self, datasets: Sequence["Dataset"]) -> None:
        self._datasets = datasets

    def get_values(self, *keywords: str) -> list[Any]:
        for keyword in keywords:
            for dataset in self._datasets:
                try:
                    value = dataset.get(keyword)
                except ValueError:  # One malformed number does not make the file unreadable.
                    continue
                if value:
                    return (
                        list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
                    )
        return []

    def get_text(self, *keywords: str) -> str:
        return "\\".join(map(str, self.get_values(*keywords))).strip()

    def get_terms(self, keyword: str) -> frozenset[str]:
        return frozenset(str(value).strip().upper() for value in self.get_values(keyword))

    def get_numbers(self, *keywords: str) -> tuple[float, ...]:
        try:
            return tuple(filter(math.isfinite, map(float, self.get_values(*keywords))))
        except (TypeError, ValueError):
            return ()

    def get_number(self, *keywords: str) -> float:
        return next(iter(self.get_numbers(*keywords)), 0.0)


def _get_contrast_agent(attributes: _AttributeReader) -> str:
    if attributes.get_text("ContrastBolusAgentAdministered") == "NO":
        return ""
    coded_agents = attributes.get_values("ContrastBolusAgentSequence")
    agents = [
        attributes.get_text("ContrastBolusAgent", "ContrastBolusIngredient"),
        *(str(item.get("CodeMeaning") or "unnamed") for item in coded_agents),
        "unnamed" if attributes.get_number("ContrastBolusVolume") > 0 else "",
    ]
    return next(filter(names_contrast_agent, agents), "")


def _create_header(attributes: _AttributeReader) -> DicomHeader:
    columns, rows, frames = (
        int(attributes.get_number(name)) for name in ("Columns", "Rows", "NumberOfFrames")
    )
    return DicomHeader(
        patient_id=attributes.get_text("PatientID"),
        patient_sex=attributes.get_text("PatientSex"),
        patient_birth_date=attributes.get_text("PatientBirthDate"),
        patient_age=attributes.get_text("PatientAge"),
        device_name=format_device_name(*map(attributes.get_text, _DEVICE_KEYWORDS)),
        study_uid=attributes.get_text("StudyInstanceUID"),
        study_date=attributes.get_text("StudyDate"),
        series_uid=attributes.get_text("SeriesInstanceUID"),
        series_number=f"{attributes.get_number('SeriesNumber'):.0f}",
        description=attributes.get_text("SeriesDescription", "ProtocolName"),
        protocol=attributes.get_text("ProtocolName"),
        modality=attributes.get_text("Modality"),
        image_type=attributes.get_terms("ImageType") | attributes.get_terms("ComplexImageComponent"),
        acquisition_contrast=attributes.get_text("AcquisitionContrast"),
        acquisition_type=attributes.get_text("MRAcquisitionType"),
        scanning_sequence=attributes.get_terms("ScanningSequence"),
        sequence_name=attributes.get_text("SequenceName", "PulseSequenceName"),
        echo_number=attributes.get_number("EchoNumbers"),
        echo_time=round(attributes.get_number("EchoTime", "EffectiveEchoTime"), 1),
        repetition_time=attributes.get_number("RepetitionTime"),
        inversion_time=attributes.get_number("InversionTime", "InversionTimes"),
        contrast_agent=_get_contrast_agent(attributes),
        slice_spacing_mm=abs(attributes.get_number("SpacingBetweenSlices", "SliceThickness")),
        orientation=attributes.get_numbers("ImageOrientationPatient"),
        shape=(columns, rows, max(frames, 1)),
    )


class DicomHeaderReader:
    """Reads headers, and decodes the attributes only once for files in which their bytes are equal."""

    def __init__(self) -> None:
        self._headers: dict[tuple[object, ...], DicomHeader] = {}

    def read(self, path: Path) -> tuple[DicomHeader, bytes]:
        """Return the file's header and its undecoded SOPInstanceUID.

        Raises:
            Exception: The file is unreadable or corrupt. pydicom has no common exception type.
        """
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            if not has_dicom_prefix(stream.read(PREFIX_BYTES)):
                raise ValueError("it does not start as a DICOM file does")
            stream.seek(0)
            dataset = _read_dataset(stream)
            raw_values = {int(element.tag): element.value for element in dataset.values()}
            instance_uid = raw_values.pop(_SOP_INSTANCE_UID, None) or b""
            if _NUMBER_OF_FRAMES in raw_values:
                groups = _read_functional_groups(stream, dataset)
                return _create_header(_AttributeReader([dataset, *groups])), instance_uid
            key = tuple(item for item in raw_values.items() if isinstance(item[1], bytes))
            if key not in self._headers:
                self._headers[key] = _create_header(_AttributeReader([dataset]))
            return self._headers[key], instance_uid


def read_series_shape(files: Sequence[Path]) -> tuple[int, int, int]:
    """Return the series' shape according to the first file's header."""
    columns, rows, frames = DicomHeaderReader().read(files[0])[0].shape
    return max(columns, 1), max(rows, 1), frames * len(files)
