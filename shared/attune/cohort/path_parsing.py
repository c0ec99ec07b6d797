"""Split one file or directory name into possible participant ids, visits and dates.

A name is a sequence of tokens. A *separator* token (a date, a BIDS entity, a visit, a sequence name) is never
part of an id. A *generic* token (`scans`, `site2`, `AD`) can start an id, but ends one that already has a
number. All other words are *content*. Each run of tokens between separators is an id candidate.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from attune.cohort.dates import DATE_EXPRESSION, MONTH_NAME_EXPRESSION, parse_dates


class IdRank(IntEnum):
    """How strongly its spelling suggests that a text is a participant id."""

    TRAILING = 0  # A number after another candidate: the 5 in 007_T1_5.
    GENERIC = 1  # scan_2, site3, v1
    NAME = 2  # Smith, 12
    NUMBERED = 3  # Hospital3, UM_1
    CODE = 4  # P001, 0051456
    LABELED = 5  # patient_7
    EXPLICIT = 6  # sub-01, 002_S_0295


def _join(terms: str) -> str:
    return "|".join(terms.split())


_GAP = "[-_ ]?"
_SEQUENCE_WORDS = _join(
    r"(?:[23]d|[se])?t[12](?:w|wi|c|ce|gd|star)?(?:[23]d)? (?:[23]d|t1w?)?(?:me)?mp2?-?rage (?:ir)?f?spgr mpr "
    r"bravo tfe tfl flair dwi dti bold unit1 [23]d sag sagittal axial coronal transversal weighted "
    r"\d(?:[.p]\d+)?mm mask seg"
)
_GENERIC_WORDS = _join(
    r"anat anatomical anatomy struct structural s?mri? brains? heads? scans? images? imgs? im vol volumes? "
    r"nifti nii dicoms? dcm data datasets? raw rawdata bids orig original files? resources exports? exported "
    r"in inbox incoming out output input uploads? downloads? new old final copy converted processed preprocessed "
    r"preproc defaced stripped aligned mni iso norm repeat run echo series se st pa acq batch site center centre "
    r"scanner study studies exam project proj cohort group train training test testing val validation "
    r"subjects patients participants cases freesurfer adni oasis abide"
)
_GROUP_WORDS = _join(r"ad cn mci hc nc controls? healthy ixi aibl ppmi ax cor tra nd \d(?:\.\d)?t \d+ch")
# Spellings of a date or a time that can also be ids: 12-03-26, 2027-01, 2027-W02, Jan2027, HHMM after a date.
_POSSIBLE_DATES = _join(
    r"[0-3]\d[-.][0-3]\d[-.]\d\d (?:19|20)\d\d(?:-(?:0[1-9]|1[0-2])$|-?(?:W\d\d|Q[1-4])) "
    rf"{MONTH_NAME_EXPRESSION}[-_]?(?:19|20)\d\d (?:(?<=\d{{8}}[-_])|(?<=-\d\d-\d\d[-_]))[0-2]\d[0-5]\d$"
)
_TOKEN_EXPRESSIONS = {
    "subject": r"(?-i:sub)-(?:\d{3}_S_\d+|[^\W_\d]+_\d[^_]*|[^_]+(?:_\d{2,5}(?![^_]))?)",
    "known_id": r"\d{3}_S_\d{4,5}|OAS\d_\d{4}|OAS\d{5}",
    "session": r"(?-i:sess?)-[^_]+",
    "entity": r"(?-i:acq|run|rec|ce|echo|part|inv|desc|space|res|task|dir|flip|mt)-[^_]+"
    # A DICOM UID, and a file name that dcm2nii generates.
    r"|\d+(?:\.\d+){4,}|c?o?\d{8}_\d{6}[^\W_]*s\d{3}a\d+",
    "date": rf"(?:{DATE_EXPRESSION})(?:T?\d{{4,9}}|[-_ T]\d\d[-_:.]\d\d[-_:.]\d\d(?:\.\d+)?|_[0-2]\d[0-5]\d[0-5]\d$)?",
    "visit": rf"(?:visit|session|sess?|timepoint|tp|wave|month|year|week|follow{_GAP}up){_GAP}\d{{1,4}}[a-z]?"
    rf"|baseline|screening|follow{_GAP}up|retest",
    "sequence": _SEQUENCE_WORDS,
    "short_visit": r"v\d\d?|m\d{2,3}|d\d{4}|mr\d|fu\d?|y\d|bl|sc|pre|post|(?-i:(?<=_)E\d{5})"
    r"|\d\d?(?:m|mo|months?|y|yr|years?|w|wk|weeks?)",
    "generic": rf"(?:{_GENERIC_WORDS})(?:{_GAP}\d+|{_GAP}[a-z])?|{_GROUP_WORDS}|(?-i:I\d{{4,}}|p[2-4]|e\d)"
    rf"|{_POSSIBLE_DATES}",
    "content": r"[^\W_]+",
}
_TOKEN = re.compile(
    "|".join(rf"(?P<{kind}>{expression})(?![^\W_])" for kind, expression in _TOKEN_EXPRESSIONS.items()),
    re.IGNORECASE,
)
# The file names of the LONI archive (ADNI, AIBL, PPMI): PROJECT_ID_MR_DESCRIPTION_..._IMAGEID.
_LONI_NAME = re.compile(r"[A-Z]{3,}\d?_(?!S_)(\d{3}_S_\d+|[^_]+)_MR_.*_I\d+")
_PLAIN_BIDS_NAME = re.compile(r"sub-([a-zA-Z0-9]+)(?:_T1w)?")
_SUBJECT_SUFFIX = re.compile(rf"(?<=.)[-. ](?:{_SEQUENCE_WORDS}|ses-.*)$", re.IGNORECASE)
_LABELED_ID = re.compile(r"(?<![a-z])(?:subject|subj|sub|participant|patient|pat|pt)[-_ ]?\d", re.IGNORECASE)
_CODE_WORD = re.compile(r"[^\W\d_]{1,4}\d+[^\W_]*|\d+[^\W\d_]\d*|.*\d{3}.*")
_DIGIT = re.compile(r"\d")


class IdCandidate(NamedTuple):
    text: str
    rank: IdRank
    # Offsets in the name: of `text`, and of its first number, at which a table's id can also start.
    start: int
    number_start: int


class ParsedName(NamedTuple):
    candidates: tuple[IdCandidate, ...]
    # The values of `ses-` entities.
    sessions: tuple[str, ...]
    # Words that usually name a visit, such as `visit2` or `m12`, each with its offset.
    visits: tuple[tuple[str, int], ...]
    dates: frozenset[date]


def _rank_run(text: str, content_words: Sequence[str], *, follows_sequence: bool) -> IdRank:
    if _LABELED_ID.search(text):
        return IdRank.LABELED
    if not content_words:
        return IdRank.GENERIC
    # The rest of a protocol name, such as `ns` or `s5`, can look like an id.
    if follows_sequence and not re.match(r"[^\W_]*\d{3}|[A-Z]{1,4}[-_]?\d\d", text):
        return IdRank.GENERIC
    if re.fullmatch(r"\d\d?|(?:19|20)\d\d", text) or not _DIGIT.search(text):
        return IdRank.NAME
    # A series number, as in T1_301, or a date as YYMMDD.
    if (follows_sequence and text.isdigit()) or re.fullmatch(r"[0-3]\d(?:0[1-9]|1[0-2])[0-3]\d", text):
        return IdRank.NUMBERED
    return IdRank.CODE if any(map(_CODE_WORD.fullmatch, content_words)) else IdRank.NUMBERED


def _create_candidates(run: Sequence[re.Match[str]], *, follows_sequence: bool) -> Iterator[IdCandidate]:
    start = run[0].start()
    text = run[0].string[start : run[-1].end()]
    content = [token for token in run if token.lastgroup == "content"]
    if not content and not _DIGIT.search(text):
        return
    numbers = [token for token in content if _DIGIT.search(token[0])]
    final_number = re.search(r"(?<=[^\W\d_][-_ ])\d+$", text)
    number_start = numbers[0].start() if numbers else start + (final_number.start() if final_number else 0)
    rank = _rank_run(text, [token[0] for token in content], follows_sequence=follows_sequence)
    yield IdCandidate(text, rank, start, number_start)
    if numbers and numbers[0][0].isdigit():  # In 3_12, either number can be the id.
        for token in numbers[1:]:
            yield IdCandidate(token[0], IdRank.TRAILING, token.start(), token.start())


def _create_explicit_candidate(token: re.Match[str]) -> IdCandidate:
    prefix_length = len("sub-") if token.lastgroup == "subject" else 0
    text = token[0][prefix_length:]
    text = text if text.isalnum() else _SUBJECT_SUFFIX.sub("", text)
    start = token.start() + prefix_length
    return IdCandidate(text, IdRank.EXPLICIT, start, start)


def _demote_trailing_numbers(candidates: Sequence[IdCandidate]) -> Iterator[IdCandidate]:
    max_rank = None
    for candidate in candidates:
        is_trailing = max_rank is not None and max_rank >= candidate.rank and candidate.text.isdigit()
        yield candidate._replace(rank=IdRank.TRAILING) if is_trailing else candidate
        if _DIGIT.search(candidate.text):
            max_rank = max(max_rank or IdRank.TRAILING, candidate.rank)


@lru_cache(maxsize=2**16)
def parse_name(name: str) -> ParsedName:
    """Parse a directory's name or a file's stem. The result depends on nothing but `name`."""
    if match := _PLAIN_BIDS_NAME.fullmatch(name) or _LONI_NAME.fullmatch(name):
        # The date in a LONI name is that of processing, not of the visit.
        return ParsedName(
            (IdCandidate(match[1], IdRank.EXPLICIT, match.start(1), match.start(1)),), (), (), frozenset()
        )
    candidates: list[IdCandidate] = []
    sessions, visits = [], []
    dates: frozenset[date] = frozenset()
    run: list[re.Match[str]] = []
    has_number = follows_sequence = False
    for token in _TOKEN.finditer(name):
        kind = token.lastgroup
        is_run_token = kind in ("content", "generic", "short_visit")
        if run and (not is_run_token or (has_number and kind != "content")):
            candidates += _create_candidates(run, follows_sequence=follows_sequence)
            run, has_number = [], False
        if is_run_token:
            run.append(token)
            has_number = has_number or (kind == "content" and bool(_DIGIT.search(token[0])))
        if kind in ("subject", "known_id"):
            candidates.append(_create_explicit_candidate(token))
        elif kind == "session":
            sessions.append(token[0].partition("-")[2])
        elif kind in ("visit", "short_visit"):
            visits.append((token[0], token.start()))
        elif kind == "date":
            dates = dates or parse_dates(token[0])
        follows_sequence = follows_sequence or kind == "sequence"
    if run:
        candidates += _create_candidates(run, follows_sequence=follows_sequence)
    return ParsedName(tuple(_demote_trailing_numbers(candidates)), tuple(sessions), tuple(visits), dates)
