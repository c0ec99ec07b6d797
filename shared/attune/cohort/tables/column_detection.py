"""Detect the role of each column (id, session, path, age, sex, label, scanner) from its name."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache

from attune.errors import DataError


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID_NAME = re.compile(r"(participant|subject|subj|sub|patient|case)(id|code|number|no)?|(mr|pt|r|e|study)?id")
_SESSION_NAME = re.compile(r"(session|ses|visit|timepoint)(id|code|number|no|label)?|viscode|wave")
_PATH_NAME = re.compile(r"(t1w?|scan|image|nifti|mri)?(path|file|filename|filepath)")
_IMAGE_ID_NAME = re.compile(r"(image|mri?|scan|series)(data)?u?id")
_DATE_NAME = re.compile(r"(scan|acq|acquisition|study|mri?|exam|image|visit|session)?date|dateof(scan|mri)")
_BASELINE_WORDS = _make_word_set("bl sc baseline screening")
_OTHER_AGE_WORDS = _make_word_set(
    "group grp category onset diagnosis dx death gestational mother father maternal paternal brain "
    "predicted gap first"
)
_DIAGNOSIS_WORDS = _make_word_set("diagnosis diagnoses diagnose diagnostic diag dx label class group disease")
_NOT_DIAGNOSIS_WORDS = _make_word_set(
    "age date year years duration ethnic race blood site scanner session visit sex gender education"
)
# These columns are not label candidates, but can reveal a diagnosis and so are hidden from adaptation.
_CLINICAL_NAME = re.compile(
    r"diagnos|dx|disease|disorder|dementia|patholog|^icd|^cdr|(status|condition|outcome)$"
)


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


@lru_cache(maxsize=4096)
def _join_words(name: str) -> str:
    return "".join(split_words(re.sub(r"[(\[].*", "", name)))


def is_age_column(name: str) -> bool:
    has_age_word = "age" in split_words(name) or re.fullmatch(
        r"(pt|scan)?age(atscan|years|yrs)?", _join_words(name)
    )
    return bool(has_age_word) and _OTHER_AGE_WORDS.isdisjoint(split_words(name))


def is_sex_column(name: str) -> bool:
    return bool({"sex", "gender"} & set(split_words(name))) or _join_words(name) in (
        "mf",
        "fm",
        "ptgender",
        "ptsex",
    )


def _is_label_column(name: str) -> bool:
    return not _DIAGNOSIS_WORDS.isdisjoint(split_words(name)) and _NOT_DIAGNOSIS_WORDS.isdisjoint(
        split_words(name)
    )


def is_baseline_column(name: str) -> bool:
    """Return whether the column describes the first visit only, as `age_bl` does."""
    return not _BASELINE_WORDS.isdisjoint(split_words(name))


def find_image_id_column(header: Sequence[str]) -> str:
    """Return the column that identifies one scan, such as `Image Data ID`, or "" if there is none."""
    return next((name for name in header if _IMAGE_ID_NAME.fullmatch(_join_words(name))), "")


def find_date_column(header: Sequence[str]) -> str:
    """Return the column with the date of the scan or its visit, or "" if there is none."""
    return next((name for name in header if _DATE_NAME.fullmatch(_join_words(name))), "")


def looks_like_diagnosis(name: str) -> bool:
    return _is_label_column(name) or bool(_CLINICAL_NAME.search(_join_words(name)))


_ROLE_PREDICATES: dict[str, Callable[[str], object]] = {
    "label": _is_label_column,
    "id": lambda name: _ID_NAME.fullmatch(_join_words(name)),
    "session": lambda name: _SESSION_NAME.fullmatch(_join_words(name)),
    "path": lambda name: _PATH_NAME.fullmatch(_join_words(name)),
    "age": is_age_column,
    "sex": is_sex_column,
    "scanner": lambda name: split_words(name) == ["scanner"],
}


def _has_same_words(name: str, expected_name: str) -> bool:
    return split_words(name) == split_words(expected_name)


def has_column(header: Sequence[str], expected_name: str) -> bool:
    return any(_has_same_words(name, expected_name) for name in header)


def find_candidate_columns(role: str, header: Sequence[str]) -> list[str]:
    candidates = [name for name in header if _ROLE_PREDICATES[role](name)]
    standard_names = [
        name for name in candidates if _join_words(name) == {"id": "participantid"}.get(role, f"{role}id")
    ]
    if role in ("id", "session") and standard_names:
        return standard_names
    if role == "id" and len(candidates) > 1:  # Beside another id, `MR ID` identifies the scan.
        return [name for name in candidates if not _IMAGE_ID_NAME.fullmatch(_join_words(name))] or candidates
    if role == "id" and not candidates:  # Accept a study-specific name in the first column, such as IXI_ID.
        first = next(filter(None, header), "")
        return (
            [first]
            if split_words(first)[-1:] == ["id"]
            and not any(matches(first) for matches in _ROLE_PREDICATES.values())
            else []
        )
    return candidates


def score_header(row: Sequence[str], id_column: str | None) -> int:
    """Return the number of roles that the cells of `row` name, or 0 if they name neither an id nor a path."""
    roles = {role for role in _ROLE_PREDICATES if find_candidate_columns(role, row)}
    if id_column and has_column(row, id_column):
        roles.add("id")
    return len(roles - {"label", "scanner"}) if roles & {"id", "path"} else 0


def detect_column_roles(
    header: Sequence[str],
    named_columns: Mapping[str, str | None],
    *,
    labels: bool,
    ignored_roles: Collection[str] = (),
) -> dict[str, str]:
    """Map each role to its column.

    Args:
        header: The column names.
        named_columns: Column names by role, from options or a sidecar. They override detection.
        labels: Whether the result includes the `label` role.
        ignored_roles: Roles that are not looked for.

    Returns:
        The column name of each role that the header fills.

    Raises:
        DataError: A named column does not exist, or several columns match one role.
    """
    roles: dict[str, str] = {}
    for role in _ROLE_PREDICATES:
        if role in ignored_roles:
            continue
        expected_name = named_columns.get(role)
        if expected_name:
            candidates = [name for name in header if name == expected_name] or [
                n for n in header if _has_same_words(n, expected_name)
            ]
        else:
            candidates = [name for name in find_candidate_columns(role, header) if name not in roles.values()]
        if role == "label" and not labels:
            # Reserve an explicitly named label column, so that it fills no other role.
            roles |= {role: candidates[0]} if expected_name and candidates else {}
        elif expected_name and not candidates:
            raise DataError(
                f"there is no column '{expected_name}'. Its columns are: {', '.join(header[:40])}."
            )
        elif len(candidates) > 1:
            fix = f"Choose one with --{role}-column" if len(set(candidates)) > 1 else "Rename all but one"
            fix = "Rename all but one" if role == "path" else fix
            raise DataError(f"several columns could be the {role}: {', '.join(candidates)}. {fix}.")
        elif candidates and candidates[0] != roles.get("label"):
            roles[role] = candidates[0]
    if not labels:
        roles.pop("label", None)
    return roles
