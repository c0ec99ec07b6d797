"""The overlay series: the attribution map in color on the scan's own slices."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from highdicom.sc import SCImage
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian
from pydicom.valuerep import format_number_as_ds

from attune.imaging.volume import Volume, Voxels
from attune.reports.color_scale import blend_overlay
from attune_site.pacs.result_identity import RESEARCH_NOTICE, derive_uid, get_series_arguments
from attune_site.pacs.source_headers import SourceFrame, copy_study_attributes, list_frames
from attune_site.pacs.study_store import StudyRecord, StudyResult

if TYPE_CHECKING:
    from attune.workflows.explain import NativeEvidence

# Slices are left out up to this spacing. No map has finer detail.
_MAX_SLICE_SPACING_MM = 3
# A narrower image has no room for legible text.
_MIN_ANNOTATED_COLUMNS = 128


def _select_frames(frames: Sequence[SourceFrame]) -> Sequence[SourceFrame]:
    spacing_mm = np.linalg.norm(frames[-1].position - frames[0].position) / (len(frames) - 1)
    return frames[:: max(int(_MAX_SLICE_SPACING_MM / spacing_mm + 0.01), 1)]


def _extract_plane(volume: Volume, frame: SourceFrame) -> Voxels:
    """The frame's pixels are one slice of `volume`, up to the order and the direction of the axes."""
    to_volume = np.rint(np.linalg.inv(volume.affine) @ frame.affine)[:3].astype(np.intp)
    row_axis, column_axis = np.abs(to_volume[:, :2]).argmax(axis=0)
    slice_axis = 3 - row_axis - column_axis
    planes = volume.data.transpose(slice_axis, row_axis, column_axis)
    index = np.clip(to_volume[slice_axis, 3], 0, len(planes) - 1)
    plane: Voxels = planes[index, :: to_volume[row_axis, 0], :: to_volume[column_axis, 1]].copy()
    return plane


def _sample_plane(volume: Volume, frame: SourceFrame) -> Voxels:
    # The normal is the first axis, because the resampler is fastest along long rows.
    return volume.sample((1, frame.header.Rows, frame.header.Columns), frame.affine[:, [2, 0, 1, 3]]).squeeze(
        0
    )


def _draw_annotations(width: int, height: int, end_labels: tuple[str, str]) -> Image.Image:
    """Return an RGBA layer with the research notice at the top, and the color scale with `end_labels` at the bottom."""
    layer = Image.new("RGBA", (width, height))
    if width < _MIN_ANNOTATED_COLUMNS:
        return layer
    draw, font_size = ImageDraw.Draw(layer), max(width // 24, 9)
    font, bar_width = ImageFont.load_default(font_size), width // 4
    levels = np.tile(np.linspace(-1, 1, bar_width, dtype=np.float32), (font_size // 2, 1))
    left, middle = (width - bar_width) // 2, height - font_size
    layer.paste(
        Image.fromarray(blend_overlay(np.full_like(levels, 0.5), levels)), (left, middle - font_size // 4)
    )
    for position, text, anchor in (
        ((width // 2, font_size), "RESEARCH USE ONLY", "mm"),
        ((left - 3, middle), end_labels[0], "rm"),
        ((left + bar_width + 3, middle), end_labels[1], "lm"),
    ):
        draw.text(position, text, "white", font, anchor, stroke_width=1, stroke_fill="black")
    return layer


def _get_direction_letter(direction: NDArray[np.float64]) -> str:
    axis = int(np.abs(direction).argmax())
    return ("LPH" if direction[axis] > 0 else "RAF")[axis]


def _set_geometry(image: Dataset, frame: SourceFrame) -> None:
    """Set what a viewer needs to link the image to the source slice. The Secondary Capture IOD omits it."""
    image.ImagePositionPatient = list(map(format_number_as_ds, frame.position.tolist()))
    image.ImageOrientationPatient = list(map(format_number_as_ds, frame.orientation.tolist()))
    image.SliceThickness = None
    if frame_of_reference := frame.header.get("FrameOfReferenceUID"):
        image.FrameOfReferenceUID, image.PositionReferenceIndicator = frame_of_reference, None
    source = Dataset()
    source.ReferencedSOPClassUID = frame.header.file_meta.MediaStorageSOPClassUID
    source.ReferencedSOPInstanceUID = frame.header.SOPInstanceUID
    if frame.number:
        source.ReferencedFrameNumber = frame.number
    image.SourceImageSequence = [source]


def _create_template(study: StudyRecord, result: StudyResult, frame: SourceFrame) -> Dataset:
    """Return a black image with the attributes that all slices share. Creating one for each slice is slow."""
    attributes, (row_direction, column_direction) = (
        copy_study_attributes(frame.header),
        frame.orientation.reshape(2, 3),
    )
    image = SCImage.from_ref_dataset(
        attributes,
        np.zeros((frame.header.Rows, frame.header.Columns, 3), np.uint8),
        "RGB",
        8,
        "PATIENT",
        sop_instance_uid=derive_uid(study, result, "overlay", 1),
        instance_number=1,
        pixel_spacing=tuple(frame.spacing.tolist()),
        patient_orientation=(_get_direction_letter(row_direction), _get_direction_letter(column_direction)),
        transfer_syntax_uid=ExplicitVRLittleEndian,
        **get_series_arguments(study, result, "overlay"),
    )
    image.copy_patient_and_study_information(attributes)
    image.BodyPartExamined = "BRAIN"
    return image


def create_overlay_series(
    study: StudyRecord,
    result: StudyResult,
    headers: Sequence[Dataset],
    anatomy: Volume,
    evidence: "NativeEvidence",
) -> Iterator[Dataset]:
    """Yield RGB Secondary Capture images, each with the matrix and position of a slice of `headers`.

    `anatomy` is the volume of those slices. Slices outside the map are left out. One data set is reused,
    so each image is valid until the next is yielded.
    """
    sample = anatomy.data[::4, ::4, ::4]
    black, white = sample.min(), np.quantile(sample[sample > sample.min()], 0.995)
    planes = [
        (frame, _sample_plane(evidence.levels, frame)) for frame in _select_frames(list_frames(headers))
    ]
    planes = [(frame, plane) for frame, plane in planes if plane.any()] or planes
    image = _create_template(study, result, planes[0][0])
    image.ImageComments = f"{RESEARCH_NOTICE} {evidence.legend}"
    annotations = _draw_annotations(image.Columns, image.Rows, (evidence.negative, evidence.positive))
    for number, (frame, plane) in enumerate(planes, 1):
        pixels = Image.fromarray(
            blend_overlay((_extract_plane(anatomy, frame) - black) / (white - black), plane)
        )
        pixels.paste(annotations, mask=annotations)
        image.PixelData, image.InstanceNumber = pixels.tobytes(), number
        image.SOPInstanceUID = derive_uid(study, result, "overlay", number)
        image.file_meta.MediaStorageSOPInstanceUID = image.SOPInstanceUID
        _set_geometry(image, frame)
        yield image
