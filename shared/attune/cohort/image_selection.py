"""Select the T1-weighted scans among NIfTI and MGH files, by name and by JSON sidecar."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from attune.cohort.contrast_names import NameTerms, parse_file_name, parse_series_description
from attune.cohort.dicom import names_contrast_agent
from attune.cohort.path_pattern import compile_path_pattern
from attune.cohort.records import Problem
from attune.cohort.sources import Exclusion, ScanSource, select_common_variants

_BIDS_STEM = re.compile(r"sub-[^_]+((?:_[a-z]+-[^_]+)*)_([a-zA-Z0-9]+)")
_BIDS_DATATYPE_DIRECTORY = re.compile(
    r"(?:^|/)(?:sub|ses)-[^/]+/(anat|func|dwi|fmap|perf|pet|mrs|meg|i?eeg)/[^/]+$"
)
# Files that differ only in these entities are variants of one acquisition.
_VARIANT_ENTITY = re.compile(r"_(?:echo|rec|part|space|res|desc)-[^_]+|_(?:UNIT1|T1w)$")
# The suffixes that dcm2niix appends to the further files of one series.
_CONVERTER_SUFFIXES = re.compile(r"(?:_(?:e\d|ph|real|imaginary|ROI\d+|(?:Eq|Tilt|Crop)_\d|ND|RMS))+$")
_NON_MAGNITUDE_SUFFIX = re.compile(r"_(ph|real|imaginary|ROI\d+)(?=_|$)")
_FREESURFER_PATH = re.compile(r"((?:[^/]+/)*?)mri/(.+)\.mgz")
# In order of preference. All of them show the same acquisition.
_FREESURFER_T1_VOLUMES = ("rawavg", "orig", "orig/001", "nu", "T1", "brainmask", "norm", "brain")
_FREESURFER_DERIVED_SUBJECT = re.compile(r"(?:^|/)(?:fsaverage\w*|[^/]+\.long\.[^/]+)/$")


def parse_entities(stem: str) -> dict[str, str]:
    """Return the entities of a BIDS file name, other than `sub` and `ses`."""
    match = _BIDS_STEM.fullmatch(stem)
    pairs = re.findall(r"_([a-z]+)-([^_]+)", match[1]) if match else []
    return {key: value for key, value in pairs if key not in ("ses", "sess")}


def _exclude_by_terms(terms: NameTerms, origin: str) -> Exclusion | None:
    if term := terms.derived_image or terms.other_contrast:
        return Exclusion("not_t1", f"Its {origin} says {term}, not T1.")
    if terms.contrast_agent:
        return Exclusion(
            "post_contrast", f"Its {origin} says {terms.contrast_agent}, so it is post-contrast."
        )
    return None


def _check_sidecar(path: Path, *, is_named_t1: bool) -> Exclusion | None:
    try:
        sidecar = json.loads(path.read_bytes())
        agent = str(sidecar.get("ContrastBolusAgent") or sidecar.get("ContrastBolusIngredient") or "")
        terms = parse_series_description(str(sidecar.get("SeriesDescription") or ""))
    except (OSError, ValueError, AttributeError):  # A sidecar is optional, so a broken one is ignored.
        return None
    if names_contrast_agent(agent):
        return Exclusion("post_contrast", f"{path.name} names the contrast agent '{agent}'.")
    if is_named_t1:
        terms = replace(terms, other_contrast=None, derived_image=None)
    return _exclude_by_terms(terms, "sidecar's SeriesDescription")


def _check_bids_name(source: ScanSource, suffix: str, datatype: str | None) -> Exclusion | None:
    if (part := source.entities.get("part", "mag")) != "mag":
        return Exclusion("not_t1", f"Its name says part-{part}, not a magnitude image.")
    terms = parse_file_name(suffix)
    if datatype not in (None, "anat") or (suffix == "MP2RAGE" and "inv" in source.entities):
        return Exclusion("not_t1", f"Its name says {suffix}, not T1.")
    agent = source.entities.get("ce", "")
    if terms.is_t1 and names_contrast_agent(agent) and not agent.startswith(("pre", "no")):
        return Exclusion("post_contrast", f"Its name says ce-{agent}, so it is post-contrast.")
    if datatype and not terms.is_t1:
        return _exclude_by_terms(terms, "name") or Exclusion("not_t1", f"Its name says {suffix}, not T1.")
    return _exclude_by_terms(terms, "name")


def _check_names(names: Sequence[str]) -> Exclusion | None:
    """Check the file name, then its directories up to the first one that names a contrast."""
    if (suffixes := _CONVERTER_SUFFIXES.search(names[-1])) and (
        part := _NON_MAGNITUDE_SUFFIX.search(suffixes[0])
    ):
        return Exclusion("not_t1", f"Its name says {part[1]}, not a magnitude image.")
    terms = parse_file_name(names[-1])
    if exclusion := _exclude_by_terms(terms, "name"):
        return exclusion
    is_t1 = terms.is_t1
    for name in reversed(names[:-1]):
        terms = parse_file_name(name)
        # `masks/P01_T1.nii` is a mask and `T1_Gd/T1.nii` is post-contrast, but `fmri_study/P01_T1.nii` is a T1.
        overrides_t1 = name.casefold() == terms.derived_image or (terms.is_t1 and terms.contrast_agent)
        if (overrides_t1 or not is_t1) and (exclusion := _exclude_by_terms(terms, "directory")):
            return exclusion
        is_t1 = is_t1 or terms.is_t1
    return None


def _remove_placeholders(source: ScanSource, path_pattern: str | None) -> Sequence[str]:
    """Return the source's names without the text that `path_pattern` declares to be an id."""
    match = path_pattern and compile_path_pattern(path_pattern).fullmatch(source.relative_path)
    if not match:
        return source.names
    text = "/".join(source.names)
    for group in match.groupdict():
        start, end = match.span(group)
        text = text[:start] + "0" * (end - start) + text[end:]
    return text.split("/")


def classify_image(source: ScanSource, json_paths: Collection[str], path_pattern: str | None) -> ScanSource:
    stem = source.names[-1]
    directory_match = _BIDS_DATATYPE_DIRECTORY.search(source.relative_path)
    datatype = directory_match[1] if directory_match else None
    if (match := _BIDS_STEM.fullmatch(stem)) and (datatype or match[2] == "T1w" or match[1]):
        source = replace(source, entities=parse_entities(stem)) if match[1] else source
        exclusion = _check_bids_name(source, match[2], datatype)
    elif datatype not in (None, "anat"):
        exclusion = Exclusion("not_t1", f"It is in the BIDS directory {datatype}, not anat.")
    else:
        exclusion = _check_names(_remove_placeholders(source, path_pattern))
    if not exclusion and json_paths:
        sidecar_path = f"{str(source.path).removesuffix(source.path.name)}{stem}.json"
        if sidecar_path in json_paths:
            exclusion = _check_sidecar(Path(sidecar_path), is_named_t1=parse_file_name(stem).is_t1)
    return replace(source, exclusion=exclusion) if exclusion else source


def _select_freesurfer_volumes(
    images: Sequence[ScanSource], skipped: list[Problem], *, incremental: bool
) -> tuple[list[ScanSource], list[ScanSource]]:
    """Return one volume of each FreeSurfer subject, and the images that are outside such subjects."""
    volumes_by_subject: dict[str, dict[str, ScanSource]] = defaultdict(dict)
    for source in images:
        match = source.relative_path.endswith(".mgz") and _FREESURFER_PATH.fullmatch(source.relative_path)
        if match and match[2] in _FREESURFER_T1_VOLUMES:
            volumes_by_subject[match[1]][match[2]] = source
    subjects = [subject for subject in volumes_by_subject if not _FREESURFER_DERIVED_SUBJECT.search(subject)]
    volume_names = select_common_variants(
        [volumes_by_subject[subject] for subject in subjects],
        lambda name: (_FREESURFER_T1_VOLUMES.index(name),),
        incremental=incremental,
    )
    selected = [
        replace(
            volumes_by_subject[subject][name],
            names=tuple(subject.split("/")[:-1]),
            selection=f"mri/{name}.mgz: the least processed FreeSurfer volume that the cohort shares.",
        )
        for subject, name in zip(subjects, volume_names, strict=True)
    ]
    selected_paths, other_images = {source.relative_path for source in selected}, []
    for source in images:
        match = (
            re.match(r"((?:[^/]+/)*?)(?:mri|surf|label)/", source.relative_path)
            if volumes_by_subject
            else None
        )
        if not match or match[1] not in volumes_by_subject:
            other_images.append(source)
        elif source.relative_path not in selected_paths:
            skipped.append(Problem("other_volume", str(source.path), "It is a further output of FreeSurfer."))
    return selected, other_images


def _split_variant(stem: str) -> tuple[str, str]:
    """Return the part of `stem` that identifies the acquisition, and the part that identifies the variant."""
    pattern = _VARIANT_ENTITY if _BIDS_STEM.fullmatch(stem) else _CONVERTER_SUFFIXES
    variant = "".join(pattern.findall(stem))
    return pattern.sub("", stem) if variant else stem, variant


def _get_variant_preference(variant: str) -> tuple[int | str, ...]:
    echo = re.search(r"_(?:echo-|e)(\d+)", variant)
    return "UNIT1" in variant, "RMS" not in variant, int(echo[1]) if echo else 0, len(variant), variant


def _select_variants(
    sources: Sequence[ScanSource], skipped: list[Problem], *, incremental: bool
) -> list[ScanSource]:
    """Keep one echo or reconstruction of each acquisition, and one file of each stem."""
    acquisitions: dict[tuple[str, ...], dict[str, ScanSource]] = defaultdict(dict)
    duplicates = []
    for source in sources:
        acquisition, variant = _split_variant(source.names[-1])
        first = acquisitions[*source.names[:-1], acquisition].setdefault(variant, source)
        if first is source:
            continue
        if ".img" in source.path.name.lower() and ".hdr" in first.path.name.lower():
            skipped.append(Problem("image_data", str(source.path), f"It is read with {first.path.name}."))
        else:
            exclusion = Exclusion("same_name", f"Left out: {first.path.name} is used.")
            duplicates.append(replace(source, exclusion=exclusion))
    groups = list(acquisitions.values())
    selected = []
    variants = select_common_variants(groups, _get_variant_preference, incremental=incremental)
    for group, variant in zip(groups, variants, strict=True):
        source = group.pop(variant)
        if group:
            selection = (
                f"{source.path.name}: the cohort's echo or reconstruction among {len(group) + 1} files."
            )
            source = replace(source, selection=selection)
            message = f"It is another echo or reconstruction of {source.path.name}."
            skipped += (Problem("other_variant", str(other.path), message) for other in group.values())
        selected.append(source)
    return selected + duplicates


def _get_bids_session_directory(source: ScanSource) -> tuple[str, ...] | None:
    return source.names[:-2] if _BIDS_DATATYPE_DIRECTORY.search(source.relative_path) else None


def select_images(
    images: Sequence[ScanSource], json_paths: Collection[str], path_pattern: str | None, *, incremental: bool
) -> tuple[list[ScanSource], list[Problem]]:
    """Select the T1 scans.

    Args:
        images: The files with an image suffix.
        json_paths: The JSON files that exist, among which sidecars are looked up.
        path_pattern: The value of `--path-pattern`. If it matches a FreeSurfer volume by name, that one is used.
        incremental: Whether a scan's result must be independent of the other participants.

    Returns:
        The sources, with an `exclusion` for those that are left out, and the files that were skipped because
        they accompany a selected scan.
    """
    skipped: list[Problem] = []
    freesurfer_sources: list[ScanSource] = []
    if not (path_pattern and "mri/" in path_pattern):
        freesurfer_sources, images = _select_freesurfer_volumes(images, skipped, incremental=incremental)
    classified = [classify_image(source, json_paths, path_pattern) for source in images]
    bids_sessions = {
        _get_bids_session_directory(source)
        for source in classified
        if not source.exclusion and source.names[-1].endswith(("_T1w", "_UNIT1"))
    } - {None}
    usable, excluded = [], []
    for source in classified:
        is_bids_t1 = source.names[-1].endswith(("_T1w", "_UNIT1"))
        has_bids_t1 = (source.exclusion or not is_bids_t1) and _get_bids_session_directory(
            source
        ) in bids_sessions
        if has_bids_t1 and not source.exclusion:
            exclusion = Exclusion(
                "not_bids", "Its name does not end in _T1w, and its session has a file that does."
            )
            excluded.append(replace(source, exclusion=exclusion))
        elif not source.exclusion:
            usable.append(source)
        elif has_bids_t1 and source.exclusion.code == "not_t1":
            skipped.append(Problem("not_t1", str(source.path), source.exclusion.message))
        else:
            excluded.append(source)
    return freesurfer_sources + _select_variants(usable, skipped, incremental=incremental) + excluded, skipped
