"""The name of an MR device, equal for its DICOM headers and for the sidecars that dcm2niix makes from them."""

import re
from functools import lru_cache

# dcm2niix's spelling of each vendor, by the start of the DICOM value, which varies with the software version.
_VENDORS = {
    "Siemens": "siemens",
    "Philips": "philips",
    "GE": r"ge(ms)?\b|general electric",
    "Canon": "canon|toshiba",
    "UIH": "uih|united imaging",
    "Hitachi": "hitachi|fujifilm",
    "Bruker": "bruker",
    "Hyperfine": "hyperfine",
}
_PLACEHOLDER = re.compile(
    r"[\W_0]*|x+|n/?a|none|null|unknown|removed|redacted|dummy|(anon|de-?id).*", re.IGNORECASE
)
_GAUSS_PER_TESLA = 10_000
_MAX_TESLA = 100


def _clean_value(value: str) -> str:
    """Return `value` without underscores, which old versions of dcm2niix write for spaces."""
    text = " ".join(value.replace("_", " ").split())
    return "" if _PLACEHOLDER.fullmatch(text) else text


def _format_field_strength(value: str) -> str:
    if not (match := re.match(r"\d{1,6}(\.\d+)?", value)) or not (strength := float(match[0])):
        return ""
    tesla = strength / _GAUSS_PER_TESLA if strength > _MAX_TESLA else strength
    # A nominal 3 T magnet is also recorded as 2.89.
    return f"{round(2 * tesla) / 2 if tesla >= 1 else round(tesla, 2):g}T"


@lru_cache(maxsize=1024)
def format_device_name(
    manufacturer: str, model: str, serial_number: str, station_name: str, field_strength: str
) -> str | None:
    """Return a name such as `Siemens Prisma 66012`, or None if the values do not describe a device.

    The last word is the serial number, else the station name, else the field strength. The software version is
    not part of the name, nor is `MAGNETOM`, which Siemens' XA software adds to the model.
    """
    manufacturer = _clean_value(manufacturer)
    vendors = (name for name, prefix in _VENDORS.items() if re.match(prefix, manufacturer, re.IGNORECASE))
    parts = [
        next(vendors, manufacturer),
        re.sub(r"(?i)^magnetom ", "", _clean_value(model)),
        _clean_value(serial_number) or _clean_value(station_name),
    ]
    if not any(parts):
        return None
    return " ".join(filter(None, [*parts[:2], parts[2] or _format_field_strength(field_strength)]))
