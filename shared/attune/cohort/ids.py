"""Participant and session ids, which are compared as text, never as numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache

_SEPARATOR = re.compile(r"[\W_]")
_PADDED_LONG_NUMBER = re.compile(r"0+[1-9]\d{4,}")
_PLACEHOLDER_ID = re.compile(
    r"[\W_0]*|x{3,}|anon(?:ymous|ymi[sz]ed)?|de-?identified|removed|unknown|none|null|n/?a|(?:no|patient)?[ _]?id"
    r"|patient|subject",
    re.IGNORECASE,
)


def _strip_prefix(text: str) -> str:
    text = text.strip()
    return text[4:] if text[:4].lower() in ("sub-", "ses-") else text


def format_participant_id(text: str) -> str:
    return f"sub-{_strip_prefix(text)}"


def format_session_id(text: str) -> str:
    return f"ses-{_strip_prefix(text)}"


@lru_cache(maxsize=2**17)
def normalize_id(text: str) -> str:
    """Return the comparison key of an id: case folded, without a `sub-` or `ses-` prefix."""
    return _strip_prefix(text).casefold()


def to_bids_label(text: str) -> str:
    """Return the id's letters and digits, the only characters allowed in a BIDS label."""
    label = _strip_prefix(text)
    return label if label.isalnum() else "".join(filter(str.isalnum, label))


def is_placeholder_id(text: str) -> bool:
    """Return whether `text` is what an anonymizer writes instead of a DICOM PatientID."""
    return bool(_PLACEHOLDER_ID.fullmatch(text))


def _mask_digits(text: str) -> str:
    return re.sub(r"\d", "0", normalize_id(text))


class IdIndex:
    """Looks up a table's participant ids in file names, directory names and headers."""

    def __init__(self, ids: Iterable[str], aliases: Mapping[str, str] | None = None) -> None:
        """`aliases` maps other names of a participant, such as image ids, to its id."""
        self._by_normalized_id = {normalize_id(known_id): known_id for known_id in ids}
        self._by_bids_label = defaultdict(list)
        for normalized_id, known_id in self._by_normalized_id.items():
            self._by_bids_label[to_bids_label(normalized_id)].append(known_id)
        for alias, known_id in (aliases or {}).items():
            self._by_normalized_id.setdefault(normalize_id(alias), known_id)
        self._max_length = max(map(len, self._by_normalized_id), default=0)

    @cached_property
    def _formats(self) -> set[str]:
        return set(map(_mask_digits, self._by_normalized_id))

    def __bool__(self) -> bool:
        return bool(self._by_normalized_id)

    def find_exact(self, name: str) -> str | None:
        """Return the id that equals `name`, or the only id whose BIDS label does.

        Leading zeros are ignored only before a number that is too long to match by chance, as in 0051456.
        """
        key = normalize_id(name)
        if key not in self._by_normalized_id and _PADDED_LONG_NUMBER.fullmatch(key):
            key = key.lstrip("0")
        same_label = self._by_bids_label.get(key, [])
        return self._by_normalized_id.get(key) or (same_label[0] if len(same_label) == 1 else None)

    def find_prefix(self, name: str) -> tuple[str, int] | None:
        """Return the longest id that is a whole-word prefix of `name`, and the prefix's length.

        `1` matches `1_T1` but not `10_T1`.
        """
        ends = [separator.start() for separator in _SEPARATOR.finditer(name, 0, self._max_length + 1)]
        for end in (len(name), *reversed(ends)):
            if known_id := self._by_normalized_id.get(name[:end].casefold()):
                return known_id, end
        return None

    def has_format(self, name: str) -> bool:
        """Return whether `name` differs from some id only in the values of its digits."""
        return _mask_digits(name) in self._formats
