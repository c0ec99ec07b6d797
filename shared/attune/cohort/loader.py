"""Load a cohort from a directory, a table or one scan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from attune.cohort.discovery import (
    describe_missing_file,
    get_image_stem,
    is_dicom,
    is_simulated,
    is_written_by_attune,
    list_files,
)
from attune.cohort.identity import IdentifiedScan, identify_scans
from attune.cohort.ids import IdIndex
from attune.cohort.image_selection import classify_image, parse_entities, select_images
from attune.cohort.matching import create_no_scan_problem, match_scans
from attune.cohort.options import DEFAULT_OPTIONS, DataOptions
from attune.cohort.participant_filter import apply_participant_filter
from attune.cohort.participants import Participants, read_participants
from attune.cohort.records import Cohort, Problem, Scan, format_problems
from attune.cohort.scanners import assign_scanners
from attune.cohort.series_selection import select_series
from attune.cohort.sources import Exclusion, ScanSource, create_exclusion_problem
from attune.cohort.table_selection import CohortTables, load_tables
from attune.cohort.tables.column_detection import is_age_column, is_sex_column
from attune.cohort.tables.file_reader import is_table
from attune.cohort.tables.header_detection import read_table
from attune.errors import DataError, DataUnavailableError


@dataclass
class _Inputs:
    sources: list[ScanSource] = field(default_factory=list)
    table_paths: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    skipped: list[Problem] = field(default_factory=list)
    json_names: dict[str, set[str]] = field(default_factory=dict)


def _search_directory(root: Path, options: DataOptions, *, incremental: bool) -> _Inputs:
    files = list_files(root)
    json_paths = {
        str(Path(directory, name)) for directory, names in files.json_names.items() for name in names
    }
    images, skipped_images = select_images(
        files.images, json_paths, options.path_pattern, incremental=incremental
    )
    studies, notices, skipped_series = select_series(
        files.dicom_files, root, options.series, incremental=incremental
    )
    # A label's value must not reach adaptation as an auxiliary target.
    if is_age_column(options.label_column or ""):
        studies = [replace(study, age=None) for study in studies]
    if is_sex_column(options.label_column or ""):
        studies = [replace(study, sex=None) for study in studies]
    sources = sorted(images, key=lambda source: source.relative_path.split("/")) + studies + files.unreadable
    skipped = files.skipped + skipped_images + skipped_series
    return _Inputs(sources, files.tables, files.problems + notices, skipped, files.json_names)


def _find_inputs(data: Path, options: DataOptions, *, incremental: bool) -> _Inputs:
    if data.is_dir():
        return _search_directory(data, options, incremental=incremental)
    if not data.exists():
        raise DataUnavailableError(f"{data}: {describe_missing_file(data).message}")
    if is_table(data):
        return _Inputs()
    if data.is_file() and is_dicom(data):
        raise DataError(f"{data} is one DICOM file. Give the directory that holds the whole series.")
    if (stem := get_image_stem(data.name)) is None:
        raise DataError(
            f"{data} is neither a scan (.nii, .nii.gz, .hdr, .mgz) nor a table (.tsv, .csv, .xlsx)."
        )
    sidecar_paths = {str(data.with_name(f"{stem}.json"))}
    source = classify_image(ScanSource(data, data.name, (stem,)), sidecar_paths, options.path_pattern)
    # The user names this file as a T1, which quality control verifies. It cannot detect a contrast agent.
    is_post_contrast = source.exclusion and source.exclusion.code == "post_contrast"
    return _Inputs([source if is_post_contrast else replace(source, exclusion=None)])


def _read_listed_directory(row: Scan, directory: Path, options: DataOptions, inputs: _Inputs) -> list[Scan]:
    listed = _search_directory(directory, options.replace(path_pattern=None), incremental=False)
    inputs.problems += listed.problems if listed.sources else [*listed.problems, create_no_scan_problem(row)]
    inputs.skipped += listed.skipped
    identified = identify_scans(listed.sources, directory, IdIndex([]))
    visits = {(scan.session_id, scan.dates) for scan in identified if not scan.source.exclusion}
    message = f"{directory} holds several visits, but has one row. Give each visit's path its own row."
    scans = []
    for source in listed.sources:
        if exclusion := source.exclusion or (Exclusion("conflict", message) if len(visits) > 1 else None):
            scan = source.create_scan(Scan(row.participant_id, row.session_id))
            inputs.problems.append(create_exclusion_problem(scan, exclusion))
        else:
            scans.append(source.create_scan(row))
    return scans


def _collect_listed_scans(table: Participants, options: DataOptions, inputs: _Inputs) -> list[Scan]:
    """Return the scans of a table with a path column. A path is a file, or a directory with one visit."""
    scans: list[Scan] = []
    for row in table.rows:
        if row.path is None:
            inputs.problems.append(create_no_scan_problem(row))
        elif not row.path.exists():
            scan = Scan(row.participant_id, row.session_id, row.path)
            inputs.problems.append(create_exclusion_problem(scan, describe_missing_file(row.path)))
        elif row.path.is_dir():
            scans += _read_listed_directory(row, row.path, options, inputs)
        else:
            scans.append(replace(row, entities=parse_entities(get_image_stem(row.path.name) or "")))
    return scans


def _join_by_path(
    identified: Sequence[IdentifiedScan],
    table: Participants,
    options: DataOptions,
    inputs: _Inputs,
    *,
    incremental: bool,
) -> list[Scan]:
    """Return the scans that `table` lists. Other scans are left out, unless they are arrivals."""
    scans = _collect_listed_scans(table, options, inputs)
    listed_scans = [*scans, *(problem.scan for problem in inputs.problems if problem.scan)]
    listed_paths = {
        path.resolve()
        for scan in listed_scans
        if identified
        for path in scan.dicom_files or [scan.path]
        if path
    }
    for scan in identified:
        if scan.source.path.resolve() in listed_paths:
            continue
        if incremental and not scan.exclusion:
            scans.append(replace(scan.create_scan(), id_source="unmatched"))
        else:
            exclusion = scan.exclusion or Exclusion("no_row", "The table does not list it.")
            inputs.problems.append(create_exclusion_problem(scan.create_scan(), exclusion))
    return scans


def _load_tables(
    data: Path, root: Path, inputs: _Inputs, options: DataOptions, *, labels: bool, incremental: bool
) -> CohortTables:
    if data != root and is_table(data):
        table = read_table(data, id_column=options.id_column, sheet=options.sheet)
        participants = read_participants(table, options, labels=labels)
        return CohortTables(participants, problems=participants.problems)
    try:
        return load_tables(root, inputs.table_paths, inputs.sources, options, labels=labels)
    except (DataError, OSError) as error:
        if not incremental:
            raise
        return CohortTables(problems=[Problem("not_a_table", str(root), f"No table is used: {error}")])


def load_cohort(
    data: Path,
    options: DataOptions = DEFAULT_OPTIONS,
    *,
    labels: bool = True,
    allow_empty: bool = False,
    incremental: bool = False,
) -> Cohort:
    """Find the scans in `data`, and join them with their table. No voxel is read.

    Args:
        data: A directory, a table or one scan.
        options: Overrides of the automatic detection.
        labels: Whether to read the diagnosis.
        allow_empty: Whether to return a cohort that has no usable scan.
        incremental: Set this for a directory in which scans keep arriving. A scan's ids then depend only on
            its own path, its header and the table, and a faulty table is a problem instead of an error.
            It implies `allow_empty`.

    Returns:
        The cohort. Each file that could hold a scan is in its `scans`, `problems` or `skipped`. If `data` is
        a table without a path column, its rows are returned as scans without a path.

    Raises:
        DataUnavailableError: `data` or `options.table` is missing or unreadable.
        DataError: The table is malformed or ambiguous, or no scan is usable.
    """
    inputs = _find_inputs(data, options, incremental=incremental)
    root = data if data.is_dir() else data.parent
    tables = _load_tables(data, root, inputs, options, labels=labels, incremental=incremental)
    table = tables.participants
    index = table.index if table else IdIndex([])
    identified = identify_scans(inputs.sources, root, index, options.path_pattern, incremental=incremental)
    if table and any(row.path and (not inputs.sources or row.path.exists()) for row in table.rows):
        scans = _join_by_path(identified, table, options, inputs, incremental=incremental)
    elif table and table.path == data:
        scans = table.rows
    else:
        inputs.problems[:0] = (
            create_exclusion_problem(s.create_scan(), s.exclusion) for s in identified if s.exclusion
        )
        usable = [scan for scan in identified if not scan.exclusion]
        scans, match_problems = match_scans(usable, tables, options, incremental=incremental)
        tables.problems += match_problems
    scans = assign_scanners(scans, tables.roles.get("scanner"), inputs.json_names, incremental=incremental)
    problems = inputs.problems + tables.problems
    if not (scans or allow_empty or incremental):
        expected_item = "usable row" if is_table(data) else "usable T1 scan"
        raise DataError(f"{data} has no {expected_item}.{format_problems(problems)}")
    directories = [root, *data.absolute().parents[2:4]] if get_image_stem(data.name) else [root]
    preprocessed = options.preprocessed or any(map(is_written_by_attune, directories))
    cohort = Cohort(
        tuple(scans),
        tuple(problems),
        preprocessed,
        table.path if table else None,
        tables.roles,
        tuple(inputs.skipped),
        simulated=any(map(is_simulated, directories)),
    )
    return apply_participant_filter(cohort)


def load_scans(data: Path, options: DataOptions, *, labels: bool = True) -> Cohort:
    """Call `load_cohort`, and raise `DataError` if `data` is a table that refers to no scan."""
    cohort = load_cohort(data, options, labels=labels)
    if any(scan.path for scan in cohort.scans):
        return cohort
    raise DataError(f"{data} has no path column. Pass the directory of scans, with --table {data}.")
