"""Comparison of class, level and column names."""


def normalize_name(text: str) -> str:
    """Return `text` case-folded, with each run of whitespace collapsed to one space."""
    return " ".join(text.split()).casefold()
