"""Identification of the control (healthy) class among a model's classes."""

import re
from collections.abc import Sequence

from attune.errors import ArgumentError
from attune.schema.names import normalize_name

# Case-folded, without spaces or punctuation.
_CONTROL_NAME = re.compile(
    r"cn|nc|nl|cu|nci|hcs?|hv|td|tdc|con|ctl|ctr|ctrl|cntrl|neurotypical|typicallydeveloping|unaffected"
    r"|(healthy|normal|elderly)?controls?|healthy(volunteers?|adults?|subjects?)?"
    r"|(cognitively)?(normal|unimpaired|healthy)|normalcognition|non?(demented|dementia)"
    r"|0+|no|false|negative"
)


def _compact_name(name: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(name))


def detect_control_class(classes: Sequence[str]) -> str | None:
    """Return the class with a conventional control name, or None unless exactly one class has one."""
    names = {name: _compact_name(name) for name in classes}
    matches = [name for name, compact in names.items() if _CONTROL_NAME.fullmatch(compact)]
    if not matches:
        # A negated class, as in "Non-smoker", or "C" unless the classes are enumerated as A, B, C.
        fallbacks = {prefix + compact for compact in names.values() for prefix in ("no", "non", "not")}
        fallbacks |= set() if {"a", "b"} & set(names.values()) else {"c"}
        matches = [name for name, compact in names.items() if compact in fallbacks]
    return matches[0] if len(matches) == 1 else None


def resolve_control_class(classes: Sequence[str], name: str | None) -> str | None:
    """Return the class that `name` selects, ignoring case, or `detect_control_class` if `name` is None.

    Raises:
        ArgumentError: `name` is not one of `classes`.
    """
    if name is None:
        return detect_control_class(classes)
    for candidate in classes:
        if normalize_name(candidate) == normalize_name(name):
            return candidate
    raise ArgumentError(f"--control-class must be one of {', '.join(classes)}, got {name!r}.")
