"""Decide which part of a path is the participant id, from its spelling, the table and the other paths."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from attune.cohort.ids import IdIndex, format_participant_id, normalize_id
from attune.cohort.path_parsing import IdCandidate, IdRank, parse_name

# An id that cannot occur in a path by chance, and so is recognized at the start of any word.
_DISTINCTIVE_ID = re.compile(r".*(?:\d{5}|[^\W\d_][\W_]?\d\d)", re.DOTALL)
_WORD_START = re.compile(r"(?<![^\W_])[^\W_]")

# The index of a path component, and the index of a candidate within it.
Position = tuple[int, int]


class PathId(NamedTuple):
    """A part of a path that could be the participant id."""

    text: str
    rank: IdRank
    position: Position
    # The offset of `text` in its path component.
    start: int
    # The table's id that `text` matches.
    row_id: str | None = None

    @property
    def participant_id(self) -> str:
        return self.row_id or format_participant_id(self.text)

    @property
    def key(self) -> str:
        return normalize_id(self.row_id or self.text)


def _is_whole_id(candidate: IdCandidate, text: str, start: int) -> bool:
    """Return whether `text`, a table's id at offset `start`, can stand for the whole candidate."""
    reaches_end = start + len(text) >= candidate.start + len(candidate.text)
    if candidate.rank == IdRank.EXPLICIT:  # OAS1_0001_MR1 extends an id, but sub-1-2 is not participant 1.
        return reaches_end
    # The 12 in 12-03-26_1 is part of a date.
    return not text.isdigit() or (
        start == candidate.number_start and (reaches_end or candidate.rank > IdRank.GENERIC)
    )


def _find_in_name(name: str, depth: int, index: IdIndex) -> Iterator[PathId]:
    matched_end = 0
    candidates = parse_name(name).candidates
    for ordinal, candidate in enumerate(candidates):
        if candidate.start < matched_end:
            continue
        path_id = PathId(candidate.text, candidate.rank, (depth, ordinal), candidate.start)
        for start in dict.fromkeys((candidate.start, candidate.number_start)) if index else ():
            match = index.find_prefix(name[start:])
            if match and _is_whole_id(candidate, name[start : start + match[1]], start):
                matched_end = start + match[1]
                text = name[start:matched_end]
                rank = candidate.rank
                if rank < IdRank.CODE and re.fullmatch(r"[A-Z]+\d+", text) and not parse_name(text).visits:
                    rank = IdRank.CODE
                path_id = PathId(text, rank, path_id.position, start, match[0])
                break
        else:
            if row_id := index.find_exact(candidate.text):
                path_id, matched_end = path_id._replace(row_id=row_id), candidate.start + len(candidate.text)
        yield path_id
    if matched_end or not index or any(candidate.rank == IdRank.EXPLICIT for candidate in candidates):
        return
    for word in _WORD_START.finditer(name):
        if match := index.find_prefix(name[word.start() :]):
            text = name[word.start() : word.start() + match[1]]
            is_distinctive = _DISTINCTIVE_ID.match(text)
            if is_distinctive or (not word.start() and not candidates and not text.isdigit()):
                rank = IdRank.CODE if is_distinctive else IdRank.GENERIC
                yield PathId(text, rank, (depth, len(candidates)), word.start(), match[0])
                return


def find_path_ids(names: Sequence[str], index: IdIndex) -> list[PathId]:
    """Return the id candidates in the path components `names`, outermost first."""
    return [path_id for depth, name in enumerate(names) for path_id in _find_in_name(name, depth, index)]


@dataclass(frozen=True)
class _PairCounts:
    """Statistics of two positions over the paths that have a candidate at both."""

    outer: int
    inner: int
    pairs: int
    equal_pairs: int
    matched_outer: int
    matched_inner: int

    @property
    def is_nested(self) -> bool:
        """Whether each inner value occurs with only one outer value."""
        return self.pairs == self.inner


def _is_unmatched_alternative(other: PathId, match: PathId, index: IdIndex) -> bool:
    """Return whether `other` can be a participant without a row, and `match` a number that has one by chance."""
    if other.row_id or other.rank <= IdRank.GENERIC:
        return False
    if match.rank >= IdRank.CODE:
        return other.rank >= match.rank and index.has_format(other.text)
    return other.rank >= IdRank.CODE or other.text.isdigit() or index.has_format(other.text)


def _find_candidates(path_ids: Sequence[PathId], index: IdIndex) -> list[PathId]:
    """Return the candidates among which spelling and the table cannot decide, one for each distinct id."""
    matched = [path_id for path_id in path_ids if path_id.row_id]
    strong_matches = [path_id for path_id in matched if path_id.rank >= IdRank.CODE]
    if explicit := [path_id for path_id in path_ids if path_id.rank == IdRank.EXPLICIT]:
        candidates = explicit + [path_id for path_id in strong_matches if not path_id.text.isdigit()]
    elif matched:
        candidates = strong_matches or [p for p in matched if p.rank != IdRank.GENERIC] or matched
        best = max(candidates, key=lambda path_id: path_id.rank)
        candidates += [other for other in path_ids if _is_unmatched_alternative(other, best, index)]
    else:
        keys = [path_id.key for path_id in path_ids]
        ranks = [p.rank + (0.5 if keys.count(p.key) > 1 else 0) for p in path_ids]
        candidates = [path_id for path_id, rank in zip(path_ids, ranks, strict=True) if rank == max(ranks)]
        # P001/P001_rescan2 repeats the id, but UM1/UM1_007 can be a site and an id.
        first_key = candidates[0].key
        suffix = re.compile(rf"{re.escape(first_key)}[\W_](?!.*\d\d).*")
        candidates = [path_id for path_id in candidates if not suffix.fullmatch(path_id.key)]
    distinct = {path_id.key: path_id for path_id in reversed(candidates)}
    return sorted(distinct.values(), key=lambda path_id: path_id.position)


class CohortLayout:
    """Resolves the candidates of one path against those of all paths of the same depth."""

    def __init__(
        self, paths: Sequence[tuple[int, Sequence[PathId]]], index: IdIndex, *, incremental: bool
    ) -> None:
        """Index the layout.

        Args:
            paths: The depth and the candidates of each usable scan's path.
            index: The table's ids.
            incremental: Whether other paths may only make an id ambiguous, and never decide it.
        """
        self._index, self._incremental = index, incremental
        self._paths_by_depth = defaultdict(list)
        for depth, path_ids in paths:
            self._paths_by_depth[depth].append(path_ids)
        self._count_pairs = cache(self._compute_pair_counts)

    def resolve(self, depth: int, path_ids: Sequence[PathId]) -> list[PathId]:
        """Return the id of a path that has candidates, or several ids if the readings cannot be told apart."""
        if len(path_ids) == 1 or len({path_id.key for path_id in path_ids}) == 1:
            return [max(path_ids, key=lambda path_id: path_id.rank)]
        candidates = _find_candidates(path_ids, self._index)
        if len(candidates) == 1:
            (winner,) = candidates
            return [winner, *(other for other in path_ids if self._is_ambiguous(depth, winner, other))]
        if self._incremental or is_conflict(candidates):
            return candidates
        winners = [
            path_id
            for path_id in candidates
            if all(
                self._compare(depth, path_id, other) is path_id
                for other in candidates
                if other is not path_id
            )
        ]
        return winners or candidates

    def _compute_pair_counts(self, depth: int, outer: Position, inner: Position) -> _PairCounts:
        pairs = set()
        for path_ids in self._paths_by_depth[depth]:
            by_position = {path_id.position: path_id for path_id in path_ids}
            if outer in by_position and inner in by_position:
                pairs.add(tuple((p.key, bool(p.row_id)) for p in (by_position[outer], by_position[inner])))
        outer_values, inner_values = ({pair[side] for pair in pairs} for side in (0, 1))
        return _PairCounts(
            outer=len(outer_values),
            inner=len(inner_values),
            pairs=len(pairs),
            equal_pairs=sum(pair[0] == pair[1] for pair in pairs),
            matched_outer=sum(is_matched for _, is_matched in outer_values),
            matched_inner=sum(is_matched for _, is_matched in inner_values),
        )

    def _compare(self, depth: int, first: PathId, second: PathId) -> PathId | None:
        """Return the candidate whose position holds the ids throughout the cohort, if the layout shows it."""
        outer, inner = sorted((first, second), key=lambda path_id: path_id.position)
        counts = self._count_pairs(depth, outer.position, inner.position)
        if counts.pairs < 2 or (2 * counts.equal_pairs >= counts.pairs and counts.inner > 1):
            return None  # In the second case both positions hold the id, and this file is misplaced.
        if not counts.is_nested and counts.outer > counts.inner:
            return outer  # The inner values repeat across participants, as visits and series numbers do.
        if counts.outer == 1:
            return inner
        is_outer_matched = counts.matched_outer == counts.outer and outer.rank > IdRank.GENERIC
        if is_outer_matched and 2 * counts.matched_inner <= counts.inner:
            return outer
        if counts.matched_inner and not counts.matched_outer and counts.inner >= 2 * counts.outer:
            return inner
        return None

    def _is_ambiguous(self, depth: int, winner: PathId, other: PathId) -> bool:
        """Return whether `winner` could be a site or a protocol that several participants share."""
        if winner.row_id or winner.rank > IdRank.CODE or other.key == winner.key or not other.rank:
            return False
        if other.position < winner.position:
            counts = self._count_pairs(depth, other.position, winner.position)
            return other.rank > IdRank.GENERIC and counts.inner == 1 and counts.outer > 1
        if (winner.rank == IdRank.CODE and other.rank < IdRank.NUMBERED) or parse_name(other.text).visits:
            return False
        counts = self._count_pairs(depth, winner.position, other.position)
        return counts.is_nested and counts.inner > counts.outer


def is_conflict(path_ids: Sequence[PathId]) -> bool:
    """Return whether several of `path_ids` are certainly participant ids."""
    certain_ids = [
        path_id
        for path_id in path_ids
        if path_id.rank == IdRank.EXPLICIT
        or (path_id.row_id and path_id.rank >= IdRank.CODE and not path_id.text.isdigit())
    ]
    return len(certain_ids) > 1
