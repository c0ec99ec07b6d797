"""Select one T1-weighted series from each DICOM study."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from attune.cohort.demographics import compute_patient_age, get_patient_sex
from attune.cohort.records import Problem
from attune.cohort.series import Series, group_studies
from attune.cohort.sources import Exclusion, ScanSource, select_common_variants
from attune.cohort.tables.column_detection import split_words
from attune.utils.text import format_count

# Words that scanners add to a description for another reconstruction or echo of the same acquisition.
_RECONSTRUCTION_WORD = re.compile(
    r"(?<![a-z0-9])(nd|norm|orig|original|pu|pure|scic|rms|den|uni|images|(?:un)?filtered|dis[23]d|e(?:cho)?.?\d)"
    r"(?![a-z0-9])"
)
# In order of preference: combined echoes, denoised MP2RAGE, intensity-normalized, distortion-corrected.
_PREFERRED_TERMS = ("rms", "MEAN", "den", "NORM", "DIS3D", "DIS2D")
_POSITIONS = {"first": min, "last": max}


def _get_reconstruction(series: Series) -> frozenset[str]:
    words = _RECONSTRUCTION_WORD.findall(series.header.description.casefold())
    return series.header.image_type.union(word for word in words if not word.startswith("e"))


def _get_reconstruction_preference(terms: frozenset[str]) -> tuple[int | str, ...]:
    return *(term not in terms for term in _PREFERRED_TERMS), len(terms), *sorted(terms)


def _get_acquisition_name(series: Series) -> tuple[str, ...]:
    return tuple(split_words(_RECONSTRUCTION_WORD.sub("", series.header.description.casefold())))


def _get_rank(series: Series) -> tuple[bool, ...]:
    return not series.defect, bool(series.t1_evidence), series.is_3d, series.is_original


def _split_option(series_option: str | None) -> list[str]:
    """Return the choices in `--series`. The whole value comes first, because a description can have commas."""
    text = (series_option or "").casefold()
    return list(
        dict.fromkeys(filter(None, map(str.strip, [text, *text.split(",")] if "," in text else [text])))
    )


def _match_choices(study: Sequence[Series], choices: Sequence[str]) -> list[Series]:
    for choice in choices:
        matches = [s for s in study if choice in (s.header.series_number, s.header.description.casefold())]
        if not matches and not choice.isdigit():
            matches = [series for series in study if choice in series.header.description.casefold()]
        if matches:
            return matches
    return []


def _find_best_series(study: Sequence[Series], choices: Sequence[str]) -> list[Series]:
    """Return the series of the highest rank. A choice overrides a defect, but not a contrast agent."""
    if choices:
        # Some scanners record the agent in every series of a study.
        usable = [
            s for s in study if s.volume.slice_count and (s.terms.is_pre_contrast or not s.contrast_evidence)
        ]
        eligible = _match_choices(usable, choices)
    else:
        volumes = [series for series in study if not series.defect]
        has_t1 = any(series.t1_evidence for series in volumes)
        eligible = [s for s in volumes if not s.contrast_evidence and (s.t1_evidence or not has_t1)]
    best_rank = max(map(_get_rank, eligible), default=None)
    return [series for series in eligible if _get_rank(series) == best_rank]


def _narrow_to_reconstruction(tied: Sequence[Series], reconstruction: frozenset[str]) -> list[Series]:
    """Keep one reconstruction and the first echo of each acquisition."""
    series_by_name = defaultdict(list)
    for series in tied:
        series_by_name[_get_acquisition_name(series)].append(series)
    remaining = []
    for variants in series_by_name.values():
        variants = [
            series for series in variants if _get_reconstruction(series) == reconstruction
        ] or variants
        first_echo_time = min(series.header.echo_time for series in variants)
        remaining += [series for series in variants if series.header.echo_time == first_echo_time]
    return remaining


def _describe_selection(series: Series, study: Sequence[Series], tied_count: int, *, by_option: bool) -> str:
    reasons = ["chosen by --series" if by_option else series.t1_evidence or "the only volume that can be T1"]
    alternatives = [other for other in study if other is not series and not other.defect]
    if any(other.contrast_evidence for other in alternatives):
        reasons.append("no contrast agent")
    if series.is_3d and not all(other.is_3d for other in alternatives):
        reasons.append("3D before 2D")
    if series.is_original and not all(other.is_original for other in alternatives):
        reasons.append("original before derived")
    if tied_count > 1 and not by_option:
        reasons.append(f"the cohort's reconstruction and the first echo among {tied_count} series")
    if (file_count := len(series.volume.files)) < len(series.files):
        reasons.append(f"its first echo's magnitude volume has {format_count(file_count, 'file')}")
    return f"Series {series}: {', '.join(reasons)}."


def _describe_failure(
    study: Sequence[Series], tied: Sequence[Series], series_option: str | None
) -> Exclusion:
    if tied:
        return Exclusion(
            "several_series",
            f"Several series could be the T1: {', '.join(map(str, tied))}. Choose one with --series NUMBER, "
            "--series NAME, --series first or --series last.",
        )
    listing = ", ".join(
        f"{series}: {series.defect or series.contrast_evidence or 'usable'}" for series in study
    )
    volumes = [series for series in study if not series.defect and series.t1_evidence]
    if volumes and all(series.contrast_evidence for series in volumes):
        return Exclusion(
            "post_contrast", f"Every T1 series is post-contrast: {listing}. Export a pre-contrast T1."
        )
    cause = (
        f"No usable series matches --series {series_option}" if series_option else "No series could be the T1"
    )
    return Exclusion("not_t1", f"{cause}: {listing}. Choose one with --series NUMBER or --series NAME.")


def _create_source(series: Series, files: Sequence[Path], root: Path) -> ScanSource:
    header, relative_path = series.header, files[0].relative_to(root)
    names = relative_path.parts[:-1]
    # A directory that is named after the series, such as `5` or `5_T1_MPRAGE`, contains no id.
    series_words = {header.series_number, *split_words(header.description)}
    if len(names) > 1 and series_words.issuperset(word.lstrip("0") for word in split_words(names[-1])):
        names = names[:-1]
    return ScanSource(
        files[0],
        relative_path.as_posix(),
        names,
        dicom_files=tuple(files),
        patient_id=header.patient_id,
        study_date=header.study_date,
        patient_sex=header.patient_sex,
        patient_birth_date=header.patient_birth_date,
        age=compute_patient_age(header),
        sex=get_patient_sex(header),
        scanner=header.device_name,
    )


def _report_unreadable_files(
    errors: Mapping[Path, str], studies: Sequence[Sequence[Series]], root: Path
) -> tuple[list[ScanSource], list[Problem]]:
    """Return a notice for each file beside a readable study, and one excluded source for each other directory."""
    study_directories = {path.parent for study in studies for series in study for path in series.files}
    notices, paths_by_directory = [], defaultdict(list)
    for path, error in errors.items():
        if path.parent in study_directories:
            notices.append(Problem("unreadable", str(path), f"The DICOM header is unreadable: {error}."))
        else:
            paths_by_directory[path.parent].append(path)
    sources = []
    for paths in paths_by_directory.values():
        relative_path = paths[0].relative_to(root)
        files = format_count(len(paths), "file")
        message = f"The DICOM header is unreadable in {files}. {paths[0].name}: {errors[paths[0]]}."
        names, exclusion = relative_path.parts[:-1], Exclusion("unreadable", message)
        sources.append(
            ScanSource(paths[0], relative_path.as_posix(), names, exclusion, dicom_files=tuple(paths))
        )
    return sources, notices


def select_series(
    files: Sequence[Path], root: Path, series_option: str | None, *, incremental: bool
) -> tuple[list[ScanSource], list[Problem], list[Problem]]:
    """Select the T1 series of each study.

    Args:
        files: DICOM files below `root`, in any order.
        root: The directory that was searched.
        series_option: The value of `--series`.
        incremental: Whether a study's result must be independent of the other studies.

    Returns:
        One source for each study, with an `exclusion` if no series was selected; notices of unreadable files;
        and the series that were skipped because another one was selected.
    """
    studies, errors = group_studies(files, root)
    sources, notices = _report_unreadable_files(errors, studies, root) if errors else ([], [])
    skipped = []
    choices = _split_option(series_option)
    select_position = next((_POSITIONS[choice] for choice in choices if choice in _POSITIONS), None)
    choices = [choice for choice in choices if choice not in _POSITIONS]
    best_by_study = [_find_best_series(study, choices) for study in studies]
    reconstructions = select_common_variants(
        [list(map(_get_reconstruction, best)) or [frozenset[str]()] for best in best_by_study],
        _get_reconstruction_preference,
        incremental=incremental,
    )
    for study, best, reconstruction in zip(studies, best_by_study, reconstructions, strict=True):
        tied = _narrow_to_reconstruction(best, reconstruction)
        by_option = bool(choices)
        if select_position and len(tied) > 1:
            tied, by_option = (
                [select_position(tied, key=lambda series: int(series.header.series_number))],
                True,
            )
        if len(tied) != 1:
            source = _create_source(study[0], [path for series in study for path in series.files], root)
            sources.append(replace(source, exclusion=_describe_failure(study, tied, series_option)))
            continue
        selected = tied[0]
        source = _create_source(selected, list(selected.volume.files.values()), root)
        selection = _describe_selection(selected, study, len(best), by_option=by_option)
        sources.append(replace(source, selection=selection))
        for series in study:
            reason = (
                series.defect or series.contrast_evidence or f"series {selected.header.series_number} is used"
            )
            reason = "these files are not part of its volume" if series is selected else reason
            unused_files = set(series.files).difference(source.dicom_files)
            for directory in sorted({path.parent for path in unused_files}):
                skipped.append(Problem("other_series", str(directory), f"Series {series}: {reason}."))
    return sources, notices, skipped
