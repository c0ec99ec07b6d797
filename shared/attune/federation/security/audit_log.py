"""An append-only log in JSON Lines format. Each line is signed and contains the hash of the previous line.

A hash chain does not reveal truncation, so a second file, the head, holds a copy of the latest line.
A redacted line is signed again and contains the hash of the original, so that no other line changes.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from filelock import FileLock
from pydantic import AwareDatetime, Field, ValidationError
from pydantic_core import to_jsonable_python

from attune.errors import StorageError
from attune.federation.security.keys import derive_public_key, sign_bytes, verify_signature
from attune.schema.record import Record
from attune.utils.atomic_io import write_atomically
from attune.utils.clock import get_utc_now
from attune.utils.hashing import compute_sha256
from attune.utils.staging import remove_stale_staging

# A line is an entry's JSON with a signature over exactly those bytes appended as the last field.
_SIGNATURE_SEPARATOR = b',"signature":"'
# Twice the size limit of a message, which is the largest thing that an entry contains.
_MAX_TAIL_BYTES = 2**21


class AuditEntry(Record):
    version: Literal[1] = 1
    number: int
    time: AwareDatetime
    event: str
    details: dict[str, Any]
    previous: str
    # The hash of the original line, if `details` was replaced.
    redacted: str | None = Field(None, exclude_if=lambda value: value is None)


class AuditLog:
    """The audit log in a state directory. Several threads and processes may append to it.

    Args:
        directory: The directory of `audit.jsonl` and `audit.head`.
        private_key: The Ed25519 key that signs the entries, in hexadecimal.
    """

    def __init__(self, directory: Path, private_key: str) -> None:
        self.path = directory / "audit.jsonl"
        self._head_path = directory / "audit.head"
        self._lock_path = directory / "audit.lock"
        self._private_key = private_key
        self._public_key = derive_public_key(private_key)

    def initialize(self) -> None:
        """Start a new log."""
        write_atomically(self._head_path, self._build_line(0, "begun", {}, previous=""), private=True)
        write_atomically(self.path, self._head_path.read_bytes(), private=True)

    def append(self, event: str, **details: object) -> None:
        """Record an event durably, before it takes effect. Raises OSError if that cannot be done."""
        with FileLock(self._lock_path, mode=0o600), open(self.path, "a+b", opener=_open_private) as log:
            head, last = self._read_head(), _read_last_complete_line(log)
            # Chain to the head, or to "lost" if there is none, so that a truncation stays detectable.
            latest = max(head, last, key=self._get_entry_number)
            previous = _get_chain_hash(latest, self._parse_line(latest)) if self._parse_line(head) else "lost"
            line = self._build_line(self._get_entry_number(latest) + 1, event, details, previous)
            log.write(line)
            log.flush()
            os.fsync(log.fileno())
            write_atomically(self._head_path, line, private=True)

    def read_entries(self) -> Iterator[AuditEntry]:
        """Yield each entry after verifying it. Raises `StorageError` at the first modification."""
        head = self._read_head()
        head_hash, previous, reached_head = _get_chain_hash(head, self._parse_line(head)), "", False
        with self.path.open("rb") as log:
            for number, line in enumerate(log):
                if not line.endswith(b"\n"):
                    break  # A partial write, from a crash or a full disk. Its event never took effect.
                entry = self._parse_line(line)
                if entry is None:
                    raise StorageError(
                        f"{self.path}, line {number + 1} was changed: its signature is invalid."
                    )
                if (entry.number, entry.previous) != (number, previous):
                    raise StorageError(f"{self.path}, line {number + 1}: entries were removed or moved.")
                previous = _get_chain_hash(line, entry)
                reached_head = reached_head or previous == head_hash
                yield entry
        if not reached_head:
            raise StorageError(f"{self.path} does not reach {self._head_path.name}: its end was removed.")

    def find_entries(self, event: str) -> list[AuditEntry]:
        """Return the entries of `event` that have a valid signature, without verifying the chain."""
        marker = f'"event":"{event}"'.encode()
        try:
            with self.path.open("rb") as log:
                entries = [self._parse_line(line) for line in log if marker in line]
        except FileNotFoundError:
            return []
        return [entry for entry in entries if entry and entry.event == event]

    def redact(self, redact_details: Callable[[AuditEntry], dict[str, Any] | None]) -> int:
        """Replace the details of entries, so that a log that verified before still does.

        It is idempotent: after a crash, call it again. A line with an invalid signature is kept.

        Args:
            redact_details: Returns an entry's new details, or None to keep it.

        Returns:
            The number of entries that changed.
        """

        def redact_line(line: bytes) -> bytes:
            entry = self._parse_line(line)
            if entry is None or (details := to_jsonable_python(redact_details(entry))) in (
                None,
                entry.details,
            ):
                return line
            return self._sign_entry(entry.replace(details=details, redacted=_get_chain_hash(line, entry)))

        with FileLock(self._lock_path, mode=0o600):
            with self.path.open("rb") as log:
                lines = [line for line in log if line.endswith(b"\n")]
            new_lines = list(map(redact_line, lines))
            write_atomically(self.path, b"".join(new_lines), private=True)
            if head := self._read_head():
                write_atomically(self._head_path, redact_line(head), private=True)
            remove_stale_staging(self.path.parent)
        return sum(old != new for old, new in zip(lines, new_lines, strict=True))

    def verify(self) -> int:
        """Return the number of entries. Raises `StorageError` if the log was modified."""
        return sum(1 for _ in self.read_entries())

    def copy_to(self, directory: Path) -> None:
        with FileLock(self._lock_path, mode=0o600):
            for file in (self.path, self._head_path):
                shutil.copy(file, directory)

    def _read_head(self) -> bytes:
        return self._head_path.read_bytes() if self._head_path.exists() else b""

    def _build_line(self, number: int, event: str, details: dict[str, object], previous: str) -> bytes:
        json_details = to_jsonable_python(details)
        entry = AuditEntry(
            number=number, time=get_utc_now(), event=event, details=json_details, previous=previous
        )
        return self._sign_entry(entry)

    def _sign_entry(self, entry: AuditEntry) -> bytes:
        body = entry.model_dump_json().encode()
        return body[:-1] + _SIGNATURE_SEPARATOR + sign_bytes(self._private_key, body).hex().encode() + b'"}\n'

    def _parse_line(self, line: bytes) -> AuditEntry | None:
        start, _, end = line.rpartition(_SIGNATURE_SEPARATOR)
        with suppress(ValueError, ValidationError):
            signature = bytes.fromhex(end.removesuffix(b'"}\n').decode())
            if verify_signature(self._public_key, signature, start + b"}"):
                return AuditEntry.model_validate_json(start + b"}")
        return None

    def _get_entry_number(self, line: bytes) -> int:
        return entry.number if (entry := self._parse_line(line)) else -1


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _get_chain_hash(line: bytes, entry: AuditEntry | None) -> str:
    return entry.redacted if entry and entry.redacted else compute_sha256(line)


def _read_last_complete_line(log: BinaryIO) -> bytes:
    """Truncate a partially written last line, and return the last complete line."""
    start = log.seek(max(0, log.seek(0, os.SEEK_END) - _MAX_TAIL_BYTES))
    complete, newline, partial = log.read().rpartition(b"\n")
    if partial:
        log.truncate(start + len(complete) + len(newline))
    return complete.rpartition(b"\n")[2] + newline
