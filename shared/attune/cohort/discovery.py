"""List the files in a directory tree by kind, so that each one is accounted for."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from attune.cohort.dicom import PREFIX_BYTES, has_dicom_prefix
from attune.cohort.records import Problem
from attune.cohort.sources import Exclusion, ScanSource
from attune.cohort.tables.file_reader import is_table, read_text
from attune.errors import DataError, DataUnavailableError
from attune.utils.output_detection import OUTPUT_MARKER_NAME, is_attune_output


def _compile_suffixes(suffixes: str) -> re.Pattern[str]:
    return re.compile(rf"(.+?)\.(?:{'|'.join(suffixes.split())})", re.IGNORECASE | re.DOTALL)


_IMAGE_NAME = _compile_suffixes(r"(?:nii|hdr|img)(?:\.gz)? mgz mgh")
_DICOM_NAME = _compile_suffixes("dcm dicom ima")
_OTHER_IMAGE_NAME = _compile_suffixes(
    r"(?:nrrd|nhdr|mha|mhd|mnc|mif|mih|par|rec|head|brik|vmr|v16|vtk|npy|npz|h5|hdf5|raw)(?:\.gz)?"
)
_ARCHIVE_NAME = _compile_suffixes(r"(?:(?:tar|nii|dcm)\.)?(?:zip|gz|bz2|xz|zst) tar tgz tbz2? txz 7z rar iso")
_PICTURE_NAME = _compile_suffixes("png jpe?g jp2 tiff? bmp gif")
_PARTIAL_NAME = _compile_suffixes("part partial filepart crdownload tmp")
_DOCUMENT_NAME = _compile_suffixes(
    r"json md rst html? css js svg pdf docx? pptx? xml ya?ml toml ini cfg log py ipynb sh bat exe dll jar "
    r"bvals? bvecs? attune (?:tsv|csv|json)\.gz"
)
_SYSTEM_FILE_NAMES = ("dicomdir", "thumbs.db")
# The files that `explain` and `priors` wrote before output directories had a marker.
_OUTPUT_MAP_NAME = re.compile(r"(?:.*_)?space-(?:MNI|native)_label-.+_(?:shap|attention|prior)\.nii\.gz")
_DERIVED_DIRECTORIES = ("derivatives", "sourcedata")
_BIDS_AUXILIARY_DIRECTORIES = ("code", "stimuli", "phenotype")
# An unrecognized binary file of at least this size, or this many pictures in a directory, could be a scan.
_MIN_SCAN_BYTES = 32 * 2**10
_MIN_PICTURE_COUNT = 12

# The entry of `GeneratedBy` in the description of a simulated BIDS dataset.
SIMULATOR_GENERATOR = {"Name": "Attune", "Description": "attune simulate"}

_CONVERSION_ADVICE = "Convert it to NIfTI, or export it as DICOM."
_ARCHIVE = Exclusion("archive", "Archives are not read. Extract it into this directory.")


@dataclass
class FileInventory:
    """The files below a directory."""

    # Files with a supported image suffix.
    images: list[ScanSource] = field(default_factory=list)
    dicom_files: list[Path] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    # The names of the JSON files in each directory that was listed.
    json_names: dict[str, set[str]] = field(default_factory=dict)
    # Files that could hold a scan but cannot be read. Each has an `exclusion`.
    unreadable: list[ScanSource] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    skipped: list[Problem] = field(default_factory=list)


def get_image_stem(name: str) -> str | None:
    """Return the file name without its image suffix, or None if it has no such suffix."""
    match = _IMAGE_NAME.fullmatch(name)
    return match[1] if match else None


def _read_attune_generators(directory: Path) -> list[object]:
    try:
        generators = json.loads(read_text(directory / "dataset_description.json"))["GeneratedBy"]
        return [generator for generator in generators if generator["Name"] == "Attune"]
    except (OSError, ValueError, LookupError, TypeError, DataError):
        return []


def is_written_by_attune(directory: Path) -> bool:
    """Return whether `directory` is a BIDS dataset that `preprocess`, `harmonize` or `simulate` wrote."""
    return bool(_read_attune_generators(directory))


def is_simulated(directory: Path) -> bool:
    """Return whether `directory` is a BIDS dataset that `simulate` wrote, or a derivative of one."""
    return SIMULATOR_GENERATOR in _read_attune_generators(directory)


def describe_missing_file(path: Path) -> Exclusion:
    if path.is_symlink():
        return Exclusion("missing", "The link points to no file. With DataLad, run `datalad get`.")
    return Exclusion("missing", "There is no such file.")


def _is_output_directory(directory: Path, file_names: set[str]) -> bool:
    return (
        OUTPUT_MARKER_NAME in file_names
        or ("dataset_description.json" in file_names and is_written_by_attune(directory))
        or ({"index.html", "predictions.csv"} <= file_names and is_attune_output(directory / "index.html"))
    )


class _TreeWalker:
    def __init__(self) -> None:
        self.inventory = FileInventory()
        self._visited: dict[tuple[int, int], Path] = {}

    def walk(self, directory: Path, parents: tuple[str, ...]) -> None:
        """Add the files below `directory` in sorted order. `parents` is its path relative to the root."""
        try:
            status = directory.stat()
            with os.scandir(directory) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError as error:
            if not parents:
                raise DataUnavailableError(f"{directory} cannot be read: {error.strerror}.") from error
            self._exclude(
                directory, parents[:-1], directory.name, Exclusion("unreadable", f"{error.strerror}.")
            )
            return
        names = {entry.name for entry in entries}
        if (
            first_path := self._visited.setdefault((status.st_dev, status.st_ino), directory)
        ) is not directory:
            self._skip("link", directory, f"It is the same directory as {first_path}.")
            return
        if parents and _is_output_directory(directory, names):
            self._skip("attune_output", directory, "Attune wrote it. To read it, give it as DATA.")
            return
        # os.path.isdir returns False for a link that cannot be followed, where DirEntry.is_dir can raise.
        subdirectories = [
            entry.name
            for entry in entries
            if (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())  # noqa: PTH112
        ]
        file_names = names.difference(subdirectories)
        self.inventory.json_names[str(directory)] = {name for name in file_names if name.endswith(".json")}
        if file_names:
            self._add_files(directory, parents, [entry for entry in entries if entry.name in file_names])
        is_bids_root = "dataset_description.json" in names or any(
            n.startswith("sub-") for n in subdirectories
        )
        for name in subdirectories:
            if name.startswith(".") or name in ("__MACOSX", "lost+found"):
                self._skip("hidden", directory / name, "Hidden and system directories are not read.")
            elif is_bids_root and name in _DERIVED_DIRECTORIES + _BIDS_AUXILIARY_DIRECTORIES:
                self._skip("not_raw", directory / name, "It is not part of the raw BIDS dataset.")
            elif name in _DERIVED_DIRECTORIES:
                message = "A directory of this name is not read. To read it, give it as DATA."
                self.inventory.problems.append(Problem("not_raw", str(directory / name), message))
            else:
                self.walk(directory / name, (*parents, name))

    def _add_files(self, directory: Path, parents: tuple[str, ...], entries: list[os.DirEntry[str]]) -> None:
        pictures = []
        for entry in entries:
            name = entry.name
            if name.startswith((".", "~$")):
                if get_image_stem(name) and not name.startswith("._"):
                    self._skip("hidden", directory / name, "Hidden files are not read.")
            elif _PICTURE_NAME.fullmatch(name):
                pictures.append(directory / name)
            elif not (_DOCUMENT_NAME.fullmatch(name) or name.casefold() in _SYSTEM_FILE_NAMES):
                try:
                    self._add_file(directory / name, parents, is_regular=entry.is_file())
                except OSError as error:
                    exclusion = Exclusion("unreadable", f"{error.strerror}.")
                    self._exclude(directory / name, parents, get_image_stem(name) or name, exclusion)
        if len(pictures) >= _MIN_PICTURE_COUNT:
            message = (
                f"Its directory holds {len(pictures)} pictures, which are not read. {_CONVERSION_ADVICE}"
            )
            self._exclude(pictures[0], parents, "", Exclusion("unsupported_format", message))
        for path in pictures[len(pictures) >= _MIN_PICTURE_COUNT :]:
            self._skip("picture", path, "Pictures are not read.")

    def _add_file(self, path: Path, parents: tuple[str, ...], *, is_regular: bool) -> None:
        name = path.name
        stem = get_image_stem(name)
        if not is_regular:
            if stem or (path.is_symlink() and not is_table(path)):
                self._exclude(path, parents, stem or name.partition(".")[0], describe_missing_file(path))
            elif path.is_symlink():
                code, message = describe_missing_file(path)
                self.inventory.problems.append(Problem(code, str(path), message))
        elif _DICOM_NAME.fullmatch(name) or (name.lower().endswith(".img") and is_dicom(path)):
            self.inventory.dicom_files.append(path)
        elif _OUTPUT_MAP_NAME.fullmatch(name) or ((not stem and is_table(path)) and is_attune_output(path)):
            self._skip("attune_output", path, "Attune wrote it.")
        elif stem:
            self.inventory.images.append(ScanSource(path, "/".join((*parents, name)), (*parents, stem)))
        elif is_table(path):
            self.inventory.tables.append(path)
        elif _PARTIAL_NAME.fullmatch(name):
            self.inventory.problems.append(Problem("incomplete", str(path), "It is an unfinished copy."))
        elif match := _OTHER_IMAGE_NAME.fullmatch(name):
            exclusion = Exclusion(
                "unsupported_format", f"This image format is not read. {_CONVERSION_ADVICE}"
            )
            self._exclude(path, parents, match[1], exclusion)
        elif match := _ARCHIVE_NAME.fullmatch(name):
            self._exclude(path, parents, match[1], _ARCHIVE)
        else:
            self._add_by_content(path, parents)

    def _add_by_content(self, path: Path, parents: tuple[str, ...]) -> None:
        prefix = _read_prefix(path)
        stem = path.name.partition(".")[0]
        if has_dicom_prefix(prefix):
            self.inventory.dicom_files.append(path)
        elif prefix.startswith((b"PK\x03\x04", b"\x1f\x8b")) and not is_attune_output(path):
            self._exclude(path, parents, stem, _ARCHIVE)
        elif b"\0" in prefix and path.stat().st_size >= _MIN_SCAN_BYTES and not is_attune_output(path):
            message = (
                f"Its format is unknown. If it is NIfTI, restore its suffix. Otherwise: {_CONVERSION_ADVICE}"
            )
            self._exclude(path, parents, stem, Exclusion("unsupported_format", message))
        else:
            self._skip("not_an_image", path, "It is neither a scan nor a table.")

    def _exclude(self, path: Path, parents: tuple[str, ...], stem: str, exclusion: Exclusion) -> None:
        source = ScanSource(path, "/".join((*parents, path.name)), (*parents, stem), exclusion)
        self.inventory.unreadable.append(source)

    def _skip(self, code: str, path: Path, message: str) -> None:
        self.inventory.skipped.append(Problem(code, str(path), message))


def _read_prefix(path: Path) -> bytes:
    with path.open("rb", buffering=0) as stream:
        return stream.read(PREFIX_BYTES)


def is_dicom(path: Path) -> bool:
    return has_dicom_prefix(_read_prefix(path))


def list_files(root: Path) -> FileInventory:
    """Classify each file below `root`. Symlinks are followed, and each directory is visited once.

    Raises:
        DataUnavailableError: `root` cannot be listed.
    """
    walker = _TreeWalker()
    walker.walk(root, ())
    return walker.inventory
