"""Recognize the MR contrast from whole words of a series description or a file name."""

import re
from dataclasses import dataclass
from functools import lru_cache


def _compile_terms(terms: str) -> re.Pattern[str]:
    """Match any of the whitespace-separated `terms`, unless it is part of a longer word or number."""
    return re.compile(rf"(?<![a-z])(?:{'|'.join(terms.split())})(?![a-z]|\d(?!d))")


_PREFIX = "(?:[23]d|[se]|ax|sag|cor|tra)?"
_T1 = _compile_terms(
    rf"{_PREFIX}t1(?:w|wi|weighted|[tf]fe|[tf]?se|ir|flair|mpr|mprage|f?spgr|sag|ax|cor|tra)? unit1 "
    rf"{_PREFIX}(?:me)?mp2?\W?rage {_PREFIX}(?:ir)?f?spgr mpr bravo tfe tfl mdeft"
)
_OTHER_CONTRAST = _compile_terms(
    rf"{_PREFIX}t2(?:w|wi|star|starw|[tf]se|ffe|flair|space|cube)? pdw pdt2 dark\W?fluid stir dwi dti\d* "
    r"diff diffusion adc bold epi (?:rs)?fmri func swi swan tof mra mrv angio p?c?asl perf perfusion "
    r"field\W?map fmap b[01]\W?map t1\W?(?:map|mapping|images|rho) inv\W?[12] mip subtraction "
    r"locali[sz]er scout survey calibration"
)
_FLAIR = _compile_terms(f"{_PREFIX}flair")
# In a file name, PD is also Parkinson's disease, so it counts only as the last word.
_PROTON_DENSITY = _compile_terms("pd")
_OTHER_MODALITY = _compile_terms("pet ct fdg")
_DERIVED_IMAGE = _compile_terms(
    r"(?:brain|head|deface|lesion)?masks? [adw]?segs? segmentations? probseg aparc wmparc labelmap pve"
)
_AGENT = "(?:contrast|con|gado?|gadolinium|gd|ce|km)"
_NO_CONTRAST = _compile_terms(
    rf"(?:pre|no|non|without|wo|w\Wo|ohne|sans)\W?{_AGENT} native? (?:un|non\W?)enhanced t1w?\W?pre"
)
_CONTRAST = re.compile(
    rf"(?<![a-z])(?:(?:post\W?)?(?!con\b){_AGENT}|post\W?con|t1w?\W?(?:post|c(?= *$))|t1w?(?:c|ce|gd|gad)|"
    r"enhanced|dotarem|gadovist|gadavist|magnevist|multihance|prohance|clariscan)(?![a-z]|\d\d)"
    r"|\+ ?c(?![a-z])|(?<![a-z])c ?\+|(?<![a-z])w/ ?c(?![a-z])"
)
_LONG_NUMBER = re.compile(r"\d{3,}")
_POST = _compile_terms("post")


@dataclass(frozen=True)
class NameTerms:
    """The terms of a name that identify its contrast. Each `str` field holds the matched term."""

    is_t1: bool
    other_contrast: str | None
    derived_image: str | None
    contrast_agent: str | None
    is_pre_contrast: bool


def _normalize(name: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|_", " ", name).casefold()


def _search(text: str, *patterns: re.Pattern[str]) -> str | None:
    return next((match[0] for pattern in patterns if (match := pattern.search(text))), None)


def _find_terms(text: str, other_contrast: str | None, contrast_agent: str | None) -> NameTerms:
    is_t1, is_pre_contrast = bool(_T1.search(text)), bool(_NO_CONTRAST.search(text))
    # "T1 FLAIR" is a T1-weighted sequence. "FLAIR in T1 space" is not.
    flair = (
        None
        if re.search(r"t1w?\W*(?:[23]d|ax|sag|cor|tra|tse|fse)?\W*flair", text)
        else _search(text, _FLAIR)
    )
    return NameTerms(
        is_t1,
        other_contrast or _search(text, _OTHER_CONTRAST) or flair,
        _search(text, _DERIVED_IMAGE),
        None if is_pre_contrast else contrast_agent or _search(text, _CONTRAST),
        is_pre_contrast,
    )


@lru_cache(maxsize=4096)
def parse_series_description(description: str) -> NameTerms:
    text = _normalize(description)
    return _find_terms(text, _search(text, _PROTON_DENSITY), _search(text, _POST))


def parse_file_name(name: str) -> NameTerms:
    """Parse a file's stem or a directory's name, which can also contain ids and study names."""
    # No term depends on the value of a long number, so names that differ only in their ids share a result.
    return _parse_masked_file_name(_LONG_NUMBER.sub("000", name))


@lru_cache(maxsize=4096)
def _parse_masked_file_name(name: str) -> NameTerms:
    text = _normalize(name)
    # The first word of ASL_001_T1 or GD-07 belongs to the id.
    if (first_word := re.match(r"[a-z]+\W\d+\b", text)) and (
        _T1.search(text) or _CONTRAST.fullmatch(text[:2])
    ):
        text = text if _T1.match(text) or _DERIVED_IMAGE.match(text) else text[first_word.end() :]
    other_contrast = None
    if not _T1.search(text):
        other_contrast = "pd" if re.search(r"\d\Wpd$", text) else _search(text, _OTHER_MODALITY)
    return _find_terms(text, other_contrast, None)
