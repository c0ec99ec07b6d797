"""Convert one DICOM series to NIfTI with dcm2niix."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from attune.imaging.errors import ScanRejectedError

_TIMEOUT_SECONDS = 600
_OUTPUT_STEM = "scan"
# dcm2niix's suffixes for overlays, phase and complex components, and its resampled copies of a stack.
_AUXILIARY_SUFFIX = re.compile(r"_(ROI\d+|ph|phMag|real|imaginary|Eq_\d+|Tilt_\d+)(?![A-Za-z0-9])")
_ECHO_SUFFIX = re.compile(r"_e(\d+)")
_DIAGNOSTIC_LINE = re.compile(r"error|unable|unsupported|not supported|no valid", re.IGNORECASE)
_MAX_DIAGNOSTIC_LENGTH = 300


def _select_volume(paths: Sequence[Path]) -> Path:
    """Return the volume of the first echo, which has the least T2* weighting."""
    echoes = {path: int(match[1]) if (match := _ECHO_SUFFIX.search(path.stem)) else 0 for path in paths}
    first_echo = [path for path in paths if echoes[path] == min(echoes.values())]
    if len(first_echo) > 1:
        raise ScanRejectedError("not_3d", f"Expected one volume in the DICOM series, got {len(first_echo)}.")
    return first_echo[0]


def _extract_diagnostics(log: str, files: Sequence[Path], link_directory: Path) -> str:
    """Return dcm2niix's distinct error lines (or its last line), with each link replaced by its target's name."""
    link_pattern = re.escape(str(link_directory)) + r"/(\d+)\.dcm"
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    messages: dict[str, str] = {}
    for line in list(filter(_DIAGNOSTIC_LINE.search, lines)) or lines[-1:]:
        message = re.sub(link_pattern, lambda match: files[int(match[1])].name, line)
        messages.setdefault(re.sub(link_pattern, "", line), message)
    return "; ".join(messages.values())[:_MAX_DIAGNOSTIC_LENGTH]


def convert_series(files: Sequence[Path], directory: Path) -> Path:
    """Convert `files` into the empty `directory`, and return the path of the magnitude volume.

    Raises:
        ScanRejectedError: Conversion fails, slices are missing, or the files hold several volumes.
    """
    import dcm2niix

    link_directory = directory / "series"
    link_directory.mkdir()
    for index, file in enumerate(files):
        (link_directory / f"{index}.dcm").symlink_to(file.absolute())
    options = ["-g", "i", "-b", "n", "-z", "n", "-f", _OUTPUT_STEM, "-o", str(directory), str(link_directory)]
    process = subprocess.run(
        [dcm2niix.bin, *options], capture_output=True, timeout=_TIMEOUT_SECONDS, check=False
    )
    log = (process.stdout + process.stderr).decode(errors="replace")
    if "Interslice distance varies" in log or "Missing images" in log:
        raise ScanRejectedError("unreadable", "Slices are missing from the DICOM series. Export it again.")
    if "Unable to determine spatial orientation" in log:
        message = "The series has no orientation, so left and right are unknown."
        raise ScanRejectedError("no_orientation", message)
    paths = sorted(directory.glob("*.nii"))
    if process.returncode or not paths:
        diagnostics = _extract_diagnostics(log, files, link_directory)
        message = f"dcm2niix could not convert the series (exit code {process.returncode}): {diagnostics}"
        raise ScanRejectedError("unreadable", message)
    if not (magnitude_paths := [path for path in paths if not _AUXILIARY_SUFFIX.search(path.stem)]):
        raise ScanRejectedError("not_t1", "The DICOM series has no magnitude image.")
    return _select_volume(magnitude_paths)
