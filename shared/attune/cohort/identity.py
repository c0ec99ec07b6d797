"""Determine the participant and the visit of each scan."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from attune.cohort import ids
from attune.cohort.dates import parse_dates
from attune.cohort.layout import CohortLayout, PathId, find_path_ids, is_conflict
from attune.cohort.path_parsing import IdRank, parse_name
from attune.cohort.path_pattern import compile_path_pattern
from attune.cohort.records import IdSource, Scan
from attune.cohort.sources import Exclusion, ScanSource

# Replaces the participant id in `IdentifiedScan.visit_text`.
ID_MARKER = "\0"
_MAX_ANCESTOR_COUNT = 4
_T1_SUFFIX = re.compile(r"[\W_](t1w?|mprage)$", re.IGNORECASE)
_REPEAT_SUFFIX = re.compile(r"(.*\d)[-_ ]([^\W_])")


@dataclass(frozen=True)
class IdentifiedScan:
    source: ScanSource
    participant_id: str
    id_source: IdSource
    exclusion: Exclusion | None = None
    session_id: str | None = None
    # Whether a `ses-` entity or `--path-pattern` gives the session.
    is_session_declared: bool = False
    # The readings of the visit's date.
    dates: frozenset[date] = frozenset()
    # The path in lower case, with `ID_MARKER` instead of the participant id.
    visit_text: str = ""

    def create_scan(self) -> Scan:
        """Return the scan without any value from a table."""
        return self.source.create_scan(Scan(self.participant_id, self.session_id, id_source=self.id_source))


def _describe_ambiguity(path_ids: Sequence[PathId]) -> Exclusion:
    if is_conflict(path_ids):
        participant_ids = " and ".join(path_id.participant_id for path_id in path_ids)
        return Exclusion(
            "conflict", f"Its path names {participant_ids}, so it is left out. Rename or move it."
        )
    return Exclusion(
        "ambiguous_id",
        f"Its id could be {' or '.join(repr(path_id.text) for path_id in path_ids)}, so it is left out. "
        "Give the id's position with --path-pattern, such as '{id}/*' or '*/{id}_T1'.",
    )


def _identify_by_pattern(source: ScanSource, path_pattern: str, index: ids.IdIndex) -> IdentifiedScan | None:
    match = compile_path_pattern(path_pattern).fullmatch(source.relative_path)
    if not match:
        return None
    # The user has stated that this text is the id, so IXI{id}-* can match the number that a spreadsheet holds.
    row_id = index.find_exact(match["id"]) or index.find_exact(re.sub(r"^0+(?=\d+$)", "", match["id"]))
    session = match.groupdict().get("session")
    scan = IdentifiedScan(source, row_id or ids.format_participant_id(match["id"]), "declared")
    scan = _add_visit(scan, [p for p in find_path_ids(source.names, ids.IdIndex([match["id"]])) if p.row_id])
    if not session:
        return scan
    session_id, dates = ids.format_session_id(session), parse_dates(session) or scan.dates
    return replace(scan, session_id=session_id, is_session_declared=True, dates=dates, exclusion=None)


def _identify_by_header(
    source: ScanSource, path_ids: Sequence[PathId], resolved: Sequence[PathId], index: ids.IdIndex
) -> IdentifiedScan | None:
    """Use the DICOM PatientID, unless it is a placeholder or only the directory matches a row."""
    if not source.patient_id:
        return None
    row_id = index.find_exact(source.patient_id)
    if not row_id and ids.is_placeholder_id(source.patient_id):
        return None
    participant_id = row_id or ids.format_participant_id(source.patient_id)
    scan = IdentifiedScan(source, participant_id, "declared")
    key = ids.normalize_id(participant_id)
    if any(path_id.key == key for path_id in path_ids) or not any(path_id.row_id for path_id in resolved):
        return scan
    if not (row_id or index.has_format(source.patient_id)):
        return None
    other_ids = [
        path_id.participant_id for path_id in resolved if path_id.row_id and path_id.rank >= IdRank.CODE
    ]
    message = f"Its PatientID names {participant_id} and its directory {' and '.join(other_ids)}, so it is left out."
    return replace(scan, exclusion=Exclusion("conflict", message)) if other_ids else scan


def _find_ancestor_id(root: Path, index: ids.IdIndex, *, is_only_scan: bool) -> PathId | None:
    """Return the id in the nearest directory at or above `root` that has one, as for `P001/anat/T1.nii`."""
    for name in reversed(root.absolute().parts[-_MAX_ANCESTOR_COUNT:]):
        if path_ids := [p for p in find_path_ids([name], index) if p.rank > IdRank.GENERIC]:
            best = max(path_ids, key=lambda path_id: (bool(path_id.row_id), path_id.rank))
            min_rank = IdRank.CODE if is_only_scan else IdRank.LABELED
            return best if best.row_id or best.rank >= min_rank else None
    return None


def _identify_by_path(source: ScanSource, resolved: Sequence[PathId]) -> IdentifiedScan:
    if not resolved:  # The whole path is the id, so that different scans never share one.
        name = _T1_SUFFIX.sub("", "_".join(filter(None, source.names))) or source.path.absolute().parent.name
        return IdentifiedScan(source, ids.format_participant_id(name), "inferred")
    best = resolved[0]
    if len(resolved) > 1:
        participant_id = ids.format_participant_id("_".join(path_id.text for path_id in resolved))
        return IdentifiedScan(source, participant_id, "inferred", _describe_ambiguity(resolved))
    id_source: IdSource = "declared" if best.row_id or best.rank == IdRank.EXPLICIT else "inferred"
    return IdentifiedScan(source, best.participant_id, id_source)


def _add_visit(scan: IdentifiedScan, id_occurrences: Sequence[PathId]) -> IdentifiedScan:
    names = list(scan.source.names)
    parsed_names = list(map(parse_name, names))
    id_spans = {p.position[0]: range(p.start, p.start + len(p.text)) for p in id_occurrences}
    for depth, span in id_spans.items():
        names[depth] = names[depth][: span.start] + ID_MARKER + names[depth][span.stop :]
    sessions = [session for parsed in parsed_names for session in parsed.sessions]
    visits = [
        re.sub(r"(?i)^ses(?:sion|s)?[-_ ]?", "", visit)
        for depth, parsed in enumerate(parsed_names)
        for visit, start in parsed.visits
        if start not in id_spans.get(depth, ())
    ]
    session = next(iter(sessions or visits), None)
    exclusion = scan.exclusion
    if len(set(map(str.casefold, sessions))) > 1:
        listing = " and ".join(map(ids.format_session_id, dict.fromkeys(sessions)))
        exclusion = exclusion or Exclusion("conflict", f"Its path names {listing}, so it is left out.")
    dates = parse_dates(scan.source.study_date) or parse_dates(session or "")
    return IdentifiedScan(
        scan.source,
        scan.participant_id,
        scan.id_source,
        exclusion=exclusion,
        session_id=session and ids.format_session_id(session),
        is_session_declared=bool(sessions),
        dates=dates or next((parsed.dates for parsed in reversed(parsed_names) if parsed.dates), frozenset()),
        visit_text=_T1_SUFFIX.sub("", "/".join(names)).casefold(),
    )


def _split_repeat_suffixes(scans: list[IdentifiedScan]) -> list[IdentifiedScan]:
    """Read `P01_a`, `P01_b`, `P02_a`, ... as visits, if there are more participants than suffixes."""
    matches = {
        row: match
        for row, scan in enumerate(scans)
        if scan.id_source == "inferred"
        and not (scan.session_id or scan.exclusion or scan.source.exclusion)
        and (match := _REPEAT_SUFFIX.fullmatch(scan.participant_id))
    }
    pairs = {match.groups() for match in matches.values()}
    if len(pairs) > len({head for head, _ in pairs}) > len({suffix for _, suffix in pairs}):
        for row, match in matches.items():
            scans[row] = replace(
                scans[row], participant_id=match[1], session_id=ids.format_session_id(match[2])
            )
    return scans


def _reconcile_participant(scans: Sequence[IdentifiedScan], *, incremental: bool) -> list[IdentifiedScan]:
    """Give one participant's scans the same spelling of the id, and a session for each date."""
    if len(scans) == 1 and not incremental:
        return list(scans)
    headers = [scan.source for scan in scans if scan.source.dicom_files]
    is_shared_id = any(
        len(values - {"", "O"}) > 1
        for values in ({s.patient_sex for s in headers}, {s.patient_birth_date for s in headers})
    )
    has_several_dates = len({scan.dates for scan in scans}) > 1
    reconciled = []
    for scan in scans:
        if not incremental and scan.participant_id != scans[0].participant_id:
            scan = replace(scan, participant_id=scans[0].participant_id)
        if scan.dates and not scan.session_id and (has_several_dates or incremental):
            scan = replace(scan, session_id=f"ses-{min(scan.dates):%Y%m%d}")
        if is_shared_id and scan.source.dicom_files and not scan.exclusion:
            message = (
                f"The studies of {scan.participant_id} differ in sex or birth date, so it is left out. "
                "If directories name the participants, set --path-pattern, such as '{id}/*'."
            )
            scan = replace(scan, exclusion=Exclusion("conflict", message))
        reconciled.append(scan)
    return reconciled


def _normalize_unicode(source: ScanSource) -> ScanSource:
    """Compose accents as table cells are, because macOS stores file names decomposed."""
    if source.relative_path.isascii():
        return source
    relative_path, *names = (unicodedata.normalize("NFKC", t) for t in (source.relative_path, *source.names))
    return replace(source, relative_path=relative_path, names=tuple(names))


def identify_scans(
    sources: Sequence[ScanSource],
    root: Path,
    index: ids.IdIndex,
    path_pattern: str | None = None,
    *,
    incremental: bool = False,
) -> list[IdentifiedScan]:
    """Determine each source's participant and visit.

    Args:
        sources: The whole cohort. Excluded sources get ids too, but do not affect those of the others.
        root: The directory that the sources' names are relative to.
        index: The table's ids. It is empty if there is no table.
        path_pattern: The value of `--path-pattern`, which overrides all inference.
        incremental: Whether a scan's ids must be independent of the other scans.

    Returns:
        One result for each source, in order. It has an `exclusion` if the scan must be left out.
    """
    sources = list(map(_normalize_unicode, sources))
    candidates = [find_path_ids(source.names, index) for source in sources]
    usable_paths = [(len(s.names), c) for s, c in zip(sources, candidates, strict=True) if not s.exclusion]
    layout = CohortLayout(usable_paths, index, incremental=incremental)
    ancestor_id = None if incremental else _find_ancestor_id(root, index, is_only_scan=len(usable_paths) == 1)
    scans = []
    for source, path_ids in zip(sources, candidates, strict=True):
        scan = _identify_by_pattern(source, path_pattern, index) if path_pattern else None
        if not scan:
            resolved = layout.resolve(len(source.names), path_ids) if path_ids else []
            # A series number or `scan_1` is a worse id than the name of the participant's directory.
            is_weak = ancestor_id and all(p.rank <= IdRank.GENERIC and not p.row_id for p in resolved)
            if ancestor_id and is_weak and (not resolved or ancestor_id.rank >= IdRank.CODE):
                resolved = [ancestor_id]
            scan = _identify_by_header(source, path_ids, resolved, index) or _identify_by_path(
                source, resolved
            )
            key = ids.normalize_id(scan.participant_id)
            scan = _add_visit(scan, [path_id for path_id in path_ids if path_id.key == key])
            if path_pattern:
                message = f"Its path does not match --path-pattern '{path_pattern}', so it is left out."
                scan = replace(scan, exclusion=Exclusion("pattern_mismatch", message))
        scans.append(replace(scan, exclusion=source.exclusion) if source.exclusion else scan)
    if not incremental:
        scans = _split_repeat_suffixes(scans)
    rows_by_participant = defaultdict(list)
    for row, scan in enumerate(scans):
        rows_by_participant[ids.normalize_id(scan.participant_id), bool(scan.exclusion)].append(row)
    for rows in rows_by_participant.values():
        reconciled = _reconcile_participant([scans[row] for row in rows], incremental=incremental)
        for row, scan in zip(rows, reconciled, strict=True):
            scans[row] = scan
    return scans
