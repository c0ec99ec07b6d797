"""DICOM attributes as text."""

from pydicom import Dataset
from pydicom.multival import MultiValue


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the value as it was written, or "" if it is absent. pydicom splits a value at each backslash."""
    value = dataset.get(keyword) or ""
    return "\\".join(map(str, value if isinstance(value, MultiValue) else [value])).strip()
