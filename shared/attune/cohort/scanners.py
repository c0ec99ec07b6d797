"""Name the scanner of each scan, from the table, the DICOM header or the JSON sidecar."""

import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from pathlib import Path

from attune.cohort.device_names import format_device_name
from attune.cohort.discovery import get_image_stem
from attune.cohort.records import Scan

MAX_SCANNER_NAME_LENGTH = 100
# The key of the scanner's name in the sidecars that `preprocess` writes.
_NAME_KEY = "AttuneScanner"
_DEVICE_KEYS = (
    "Manufacturer",
    "ManufacturersModelName",
    "DeviceSerialNumber",
    "StationName",
    "MagneticFieldStrength",
)
# Each subset of a file name's entities is a possible sidecar name.
_MAX_INHERITING_ENTITIES = 8
_BIDS_DIRECTORIES = re.compile(r"(?:^|/)(sub-[^/]+(?:/ses-[^/]+)?(?:/anat)?)$")


@lru_cache(maxsize=1024)
def normalize_scanner_name(name: str) -> str:
    """Return a key that ignores case, spaces and punctuation: `Prisma_fit` and `PRISMA FIT` share one."""
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", name).strip().casefold())
    words = re.findall(r"\d+(?:[\W_]+\d+)*|[^\W\d_]+|\+", text)
    return "".join(re.sub(r"[\W_]+", ".", word) if word[0].isdigit() else word for word in words) or text


class _SidecarReader:
    def __init__(self, json_names: Mapping[str, Collection[str]]) -> None:
        self._json_names = dict(json_names)
        self._inherited_values: dict[str, dict[str, object]] = {}

    def _list_json_names(self, directory: str) -> Collection[str]:
        if directory not in self._json_names:
            self._json_names[directory] = {path.name for path in Path(directory).glob("*.json")}
        return self._json_names[directory]

    def _find_inherited_paths(self, directory: str, stem: str) -> Iterator[str]:
        """Yield the sidecars that apply by the BIDS inheritance principle, the least specific first."""
        *entities, suffix = stem.split("_")
        if not stem.startswith("sub-") or len(entities) > _MAX_INHERITING_ENTITIES:
            return
        directories = [directory]
        if match := _BIDS_DIRECTORIES.search(directory):
            for _ in match[1].split("/"):
                directories.append(os.path.dirname(directories[-1]) or ".")  # noqa: PTH120
        for parent in reversed(directories):
            if names := self._list_json_names(parent):
                for count in range(len(entities) + (parent != directory)):
                    for subset in combinations(entities, count):
                        if (name := "_".join([*subset, f"{suffix}.json"])) in names:
                            yield f"{parent}/{name}"

    def read_scanner(self, image: Path) -> str | None:
        directory, name = os.path.split(image)  # pathlib would double the time of this function
        directory, stem = directory or ".", get_image_stem(name) or name
        values: dict[str, object] = {}
        for path in self._find_inherited_paths(directory, stem):
            if path not in self._inherited_values:
                self._inherited_values[path] = _read_device_values(path)
            values |= self._inherited_values[path]
        if f"{stem}.json" in self._list_json_names(directory):
            values |= _read_device_values(f"{directory}/{stem}.json")
        if _NAME_KEY in values:
            return str(values[_NAME_KEY])
        return format_device_name(*(str(values.get(key, "")) for key in _DEVICE_KEYS)) if values else None


def _read_device_values(path: str) -> dict[str, object]:
    try:
        sidecar = json.loads(Path(path).read_bytes())
        return {key: sidecar[key] for key in (_NAME_KEY, *_DEVICE_KEYS) if sidecar.get(key)}
    except (OSError, ValueError, AttributeError):  # A sidecar is optional, so a broken one is ignored.
        return {}


def _unify_spellings(names: Sequence[str | None]) -> list[str | None]:
    """Replace each name with the most frequent spelling of its key."""
    cleaned = {name: " ".join(name.split())[:MAX_SCANNER_NAME_LENGTH] for name in set(names) if name}
    counts = Counter(cleaned[name] for name in names if name)
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings.setdefault(normalize_scanner_name(name), name)
    return [spellings[normalize_scanner_name(cleaned[name])] or None if name else None for name in names]


def assign_scanners(
    scans: Sequence[Scan], column: str | None, json_names: Mapping[str, Collection[str]], *, incremental: bool
) -> list[Scan]:
    """Return `scans` with their final `scanner`, in one spelling for each device.

    Args:
        scans: The scans. For a DICOM series, `scanner` is the device that its header names.
        column: The table's scanner column, which takes precedence.
        json_names: The names of the JSON files in each directory that has already been listed.
        incremental: Whether a scan's scanner must be independent of the other scans. Otherwise a scan with an
            empty cell gets the name that the table gives to all other scans of its device.
    """
    names = _unify_spellings([scan.columns.get(column.lower()) if column else None for scan in scans])
    if not all(names):
        reader = _SidecarReader(json_names)
        devices = [
            scan.scanner if scan.dicom_files or not scan.path else reader.read_scanner(scan.path)
            for scan in scans
        ]
        names_by_device = defaultdict(set)
        for name, device in zip(names, devices, strict=True):
            if name and device and not incremental:
                names_by_device[device].add(name)
        aliases = {device: found.pop() for device, found in names_by_device.items() if len(found) == 1}
        names = _unify_spellings(
            [name or aliases.get(device or "", device) for name, device in zip(names, devices, strict=True)]
        )
    return [
        scan if scan.scanner == name else replace(scan, scanner=name)
        for scan, name in zip(scans, names, strict=True)
    ]
