"""Group DICOM files into studies and series, and assess whether a series is a T1-weighted volume."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from attune.cohort.contrast_names import NameTerms, parse_series_description
from attune.cohort.dicom import DicomHeader, DicomHeaderReader
from attune.cohort.ids import is_placeholder_id
from attune.cohort.path_parsing import IdRank, parse_name
from attune.utils.text import format_count

# A volume has `_MIN_THIN_SLICES` slices, or at least `_MIN_THICK_SLICES` that span `_MIN_COVERAGE_MM`.
_MIN_THIN_SLICES = 30
_MIN_THICK_SLICES = 12
_MIN_COVERAGE_MM = 80
_MAX_THIN_SLICE_MM = 2
_MAX_T1_ECHO_TIME_MS = 30
_MAX_T1_SPIN_ECHO_REPETITION_TIME_MS = 1500
_T1_INVERSION_TIME_RANGE_MS = (300, 1500)
# The largest difference in a direction cosine between the slices of one volume.
_ORIENTATION_TOLERANCE = 0.01
_NON_MAGNITUDE_TYPES = frozenset({"P", "PHASE", "R", "REAL", "I", "IMAGINARY"})
_NON_ANATOMICAL_TYPES = frozenset(
    {"LOCALIZER", "DIFFUSION", "ADC", "PERFUSION", "FMRI", "MOSAIC", "MIP", "SUB", "SUBTRACTION"}
    | {"PROJECTION IMAGE", "SCREEN SAVE", "T1 MAP", "T1_MAP", "T2", "T2_STAR", "FLUID_ATTENUATED"}
)


@dataclass
class Stack:
    """The images of one series that have the same image type, echo, matrix and orientation."""

    header: DicomHeader
    # Keyed by SOPInstanceUID, so that an instance that was exported twice counts once.
    files: dict[bytes | Path, Path] = field(default_factory=dict)

    def accepts(self, header: DicomHeader) -> bool:
        first = self.header
        return header is first or (
            (header.image_type, header.echo_number, header.echo_time, header.shape[:2])
            == (first.image_type, first.echo_number, first.echo_time, first.shape[:2])
            and len(header.orientation) == len(first.orientation)
            and all(
                abs(a - b) < _ORIENTATION_TOLERANCE
                for a, b in zip(header.orientation, first.orientation, strict=True)
            )
        )

    @property
    def slice_count(self) -> int:
        return len(self.files) * self.header.shape[2] if all(self.header.shape) else 0


@dataclass
class Series:
    """A DICOM series. The cached properties are valid once all of its files have been added."""

    stacks: list[Stack] = field(default_factory=list)
    # Every file, including repeated instances and objects that are not images.
    files: list[Path] = field(default_factory=list)

    def add_file(self, path: Path, header: DicomHeader, instance_uid: bytes) -> None:
        stack = next((stack for stack in self.stacks if stack.accepts(header)), None)
        if stack is None:
            self.stacks.append(stack := Stack(header))
        stack.files.setdefault(instance_uid or path, path)
        self.files.append(path)

    @cached_property
    def volume(self) -> Stack:
        """The magnitude stack of the first echo, ignoring stray images."""
        max_slice_count = max(stack.slice_count for stack in self.stacks)
        return min(
            self.stacks,
            key=lambda stack: (
                2 * stack.slice_count < max_slice_count,
                not _NON_MAGNITUDE_TYPES.isdisjoint(stack.header.image_type),
                "DERIVED" in stack.header.image_type,
                stack.header.echo_time,
                stack.header.echo_number,
                -stack.slice_count,
                sorted(stack.header.image_type),
            ),
        )

    @property
    def header(self) -> DicomHeader:
        return self.volume.header

    @property
    def terms(self) -> NameTerms:
        return parse_series_description(self.header.description)

    @property
    def is_3d(self) -> bool:
        if self.header.acquisition_type:
            return self.header.acquisition_type == "3D"
        return self.header.slice_spacing_mm <= _MAX_THIN_SLICE_MM

    @property
    def is_original(self) -> bool:
        """Whether the series is not a reformat. The combined images of MP2RAGE and MEMPRAGE are not."""
        image_type = self.header.image_type
        is_combined = not image_type.isdisjoint({"UNI", "MEAN", "RMS"})
        return is_combined or image_type.isdisjoint({"DERIVED", "SECONDARY", "REFORMATTED"})

    @cached_property
    def t1_evidence(self) -> str | None:
        header = self.header
        if self.terms.is_t1:
            return "T1 by its description"
        min_inversion_time, max_inversion_time = _T1_INVERSION_TIME_RANGE_MS
        if (
            header.acquisition_contrast == "T1"
            or not header.image_type.isdisjoint({"T1", "UNI"})
            or re.search(r"tfl3d|efgre3d|t1tfe", header.sequence_name, re.IGNORECASE)
            or min_inversion_time <= header.inversion_time <= max_inversion_time
        ):
            return "T1 by its sequence attributes"
        return "T1 by its protocol name" if parse_series_description(header.protocol).is_t1 else None

    @property
    def contrast_evidence(self) -> str | None:
        if self.header.contrast_agent:
            return f"contrast agent '{self.header.contrast_agent}'"
        return self.terms.contrast_agent and f"post-contrast by the term '{self.terms.contrast_agent}'"

    @cached_property
    def defect(self) -> str | None:
        """The reason why the series is not a T1-weighted volume, apart from a contrast agent."""
        header, slice_count = self.header, self.volume.slice_count
        if header.modality != "MR":
            return f"modality '{header.modality}'"
        if not slice_count:
            return "no image"
        if term := self.terms.other_contrast or self.terms.derived_image:
            return f"described as {term}"
        if image_types := header.image_type & (_NON_MAGNITUDE_TYPES | _NON_ANATOMICAL_TYPES):
            return f"image type {min(image_types)}"
        if header.acquisition_contrast not in ("", "T1", "UNKNOWN", "MIXED"):
            return f"acquisition contrast {header.acquisition_contrast}"
        if header.echo_time > _MAX_T1_ECHO_TIME_MS:
            return f"echo time {header.echo_time:g} ms"
        if not self.t1_evidence and (
            "EP" in header.scanning_sequence
            or (
                "SE" in header.scanning_sequence
                and header.repetition_time > _MAX_T1_SPIN_ECHO_REPETITION_TIME_MS
            )
        ):
            return "not a T1 sequence"
        is_thick_volume = (
            slice_count >= _MIN_THICK_SLICES and slice_count * header.slice_spacing_mm >= _MIN_COVERAGE_MM
        )
        return None if slice_count >= _MIN_THIN_SLICES or is_thick_volume else "too few slices"

    def __str__(self) -> str:
        return f"{self.header.series_number} '{self.header.description}' ({format_count(len(self.files), 'file')})"


def _get_directory_id(directory: Path, root: Path) -> str:
    """Return the outermost id in the path, which separates patients whose PatientID is a placeholder."""
    candidates = (c for name in directory.relative_to(root).parts for c in parse_name(name).candidates)
    return next((candidate.text for candidate in candidates if candidate.rank >= IdRank.CODE), "")


def group_studies(files: Iterable[Path], root: Path) -> tuple[list[list[Series]], dict[Path, str]]:
    """Return the series of each study, and the error message of each file whose header is unreadable."""
    reader = DicomHeaderReader()
    studies: dict[tuple[object, ...], dict[object, Series]] = defaultdict(lambda: defaultdict(Series))
    errors = {}
    for path in files:
        try:
            header, instance_uid = reader.read(path)
        except Exception as error:  # pydicom has no common exception type for a corrupt file.
            errors[path] = str(error)[:200] or type(error).__name__
            continue
        if not (header.study_uid or header.series_uid or all(header.shape)):
            errors[path] = "it has no study, series or image attributes"
            continue
        directory_id = _get_directory_id(path.parent, root) if is_placeholder_id(header.patient_id) else ""
        study = studies[header.patient_id, directory_id, header.study_uid or header.study_date]
        study[header.series_uid or (header.series_number, path.parent)].add_file(path, header, instance_uid)
    return [list(study.values()) for study in studies.values()], errors
