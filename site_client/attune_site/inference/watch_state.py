"""The persistent record of which files `watch` has reported, and the exactly-once publication of its CSVs."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import AwareDatetime

from attune.schema.json_store import load_record, save_record
from attune.schema.record import Record
from attune.utils.clock import get_utc_now
from attune.utils.hashing import compute_sha256

STATE_FILE_NAME = ".handled.json"
_UNPUBLISHED_SUFFIX = ".unpublished"
# A file that has been absent this long is forgotten, which bounds the size of the state.
_RETENTION = timedelta(days=30)


class FileStatus(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def from_path(cls, path: Path) -> Self | None:
        """Return the status of `path`, that of the link if it is dangling, or None if it is inaccessible."""
        for read_status in (path.stat, path.lstat):
            try:
                status = read_status()
            except OSError:
                continue
            return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        return None


class ReportedFile(Record):
    status: FileStatus
    # None if the file could not be read or converted. A new modification time then requests another attempt.
    sha256: str | None
    # The participant's `Tombstones.hash_id`.
    pseudonym: str
    missing_since: AwareDatetime | None = None


class WatchState(Record):
    """The content of `.handled.json`."""

    version: Literal[2] = 2
    # The `compute_file_stamp` of each scan that version 0.1.0 handled.
    stamps: frozenset[str] = frozenset()
    # By a hash of the path relative to the input directory.
    files: dict[str, ReportedFile] = {}  # noqa: RUF012
    # The name of the latest CSV whose rows `files` includes.
    last_output: str | None = None


def compute_file_sha256(path: Path) -> str | None:
    """Return None if `path` cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


class WatchStateStore:
    """Tracks files by relative path and content, so `chmod`, `touch` and a remount create no new arrival."""

    def __init__(self, input_directory: Path, output_directory: Path) -> None:
        self._input_directory, self._output_directory = input_directory, output_directory
        self._path = output_directory / STATE_FILE_NAME
        self.reload()

    def reload(self) -> None:
        """Discard unsaved changes. Publish a CSV that was recorded before a crash, and delete any other."""
        migrations = [lambda document: document]  # version 2 only adds keys
        self._saved = load_record(WatchState, self._path, migrations) if self._path.exists() else WatchState()
        self._files, self._stamps = dict(self._saved.files), set(self._saved.stamps)
        for path in self._output_directory.glob(f".*{_UNPUBLISHED_SUFFIX}"):
            name = path.name[1:].removesuffix(_UNPUBLISHED_SUFFIX)
            if name == self._saved.last_output:
                path.replace(path.with_name(name))
            else:
                path.unlink()

    def _get_key(self, path: Path) -> str:
        return compute_sha256(os.fsencode(os.path.relpath(path, self._input_directory)))[:32]

    def is_reported(self, path: Path, status: FileStatus) -> bool:
        """Return whether a row already covers the present content of `path`."""
        key = self._get_key(path)
        if (record := self._files.get(key)) is None or record.status.size != status.size:
            return False
        # A file that was removed and then written again is a new arrival, whatever its content.
        if record.status.mtime_ns != status.mtime_ns and (record.missing_since or record.sha256 is None):
            return False
        if record.status != status and record.sha256:
            if (sha256 := compute_file_sha256(path)) is None:
                return True  # compared again at the next poll
            if sha256 != record.sha256:
                return False
        if record.status != status or record.missing_since:
            self._files[key] = record.replace(status=status, missing_since=None)
        return True

    def remove_legacy_stamp(self, stamp: str | None) -> bool:
        """Return whether version 0.1.0 handled the scan. If so, the caller must `mark_reported` its files."""
        is_handled = stamp in self._stamps
        self._stamps.discard(stamp or "")
        return is_handled

    def mark_reported(
        self, files: Mapping[Path, FileStatus], checksums: Mapping[Path, str | None], pseudonym: str
    ) -> None:
        for path, status in files.items():
            self._files[self._get_key(path)] = ReportedFile(
                status=status, sha256=checksums.get(path), pseudonym=pseudonym
            )

    def remove_participant(self, pseudonym: str) -> None:
        self._files = {key: record for key, record in self._files.items() if record.pseudonym != pseudonym}

    def mark_others_missing(self, present_paths: Iterable[Path]) -> None:
        now = get_utc_now()
        for key in self._files.keys() - set(map(self._get_key, present_paths)):
            record = self._files[key]
            if record.missing_since is None:
                self._files[key] = record.replace(missing_since=now)
            elif record.missing_since < now - _RETENTION:
                del self._files[key]

    def save(self, output_name: str | None = None) -> None:
        last_output = output_name or self._saved.last_output
        state = WatchState(stamps=frozenset(self._stamps), files=self._files, last_output=last_output)
        if state != self._saved:
            save_record(state, self._path)
            self._saved = state

    def publish_output(self, name: str, write_output: Callable[[Path], None]) -> Path:
        """Write a CSV under a hidden name, save the state, then rename the CSV.

        Saving the state is the commit point: `reload` completes the steps after it, and undoes those before.
        """
        unpublished_path = self._output_directory / f".{name}{_UNPUBLISHED_SUFFIX}"
        write_output(unpublished_path)
        self.save(name)
        return unpublished_path.replace(self._output_directory / name)
