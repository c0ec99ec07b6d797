"""The record of erased participants, which keeps their scans from being read again.

A tombstone is a keyed hash of a participant id. The audit log has only their number, which reveals a lost file.
"""

import fcntl
import hmac
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from attune.cohort.ids import normalize_id
from attune.cohort.participant_filter import exclude_participants
from attune.errors import ArgumentError, StorageError
from attune.schema.json_store import load_record, save_record
from attune.schema.record import Record
from attune_site.state_directory import SiteDirectory

TOMBSTONE_EVENT = "tombstones changed"


class TombstoneState(Record):
    """The content of `tombstones.json`."""

    version: Literal[1] = 1
    # Increases with each erasure, also a repeated one, so that `watch` reloads its state.
    revision: int = 0
    hashes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Tombstones:
    """The tombstones at one time. It contains no signing key, so it may be passed to the worker."""

    state: TombstoneState
    key: str = field(repr=False)

    def hash_id(self, participant_id: str) -> str:
        """Return the participant's pseudonym, which is the same for each spelling of the id."""
        content = normalize_id(participant_id).encode(errors="backslashreplace")
        return hmac.new(bytes.fromhex(self.key), content, "sha256").hexdigest()[:32]

    def contains(self, participant_id: str) -> bool:
        return bool(self.state.hashes) and self.hash_id(participant_id) in self.state.hashes


def _read_tombstones(home: SiteDirectory) -> tuple[Tombstones, int]:
    """Return the stored tombstones, which are none if the file is damaged, and their number in the audit log."""
    entries, state = home.open_audit_log().find_entries(TOMBSTONE_EVENT), TombstoneState()
    with suppress(FileNotFoundError, StorageError):
        state = load_record(TombstoneState, home.tombstones_file)
    key = home.load_keys().derive_secret("tombstones")
    return Tombstones(state, key), entries[-1].details["count"] if entries else 0


def load_tombstones(home: SiteDirectory) -> Tombstones:
    """Raise `StorageError` if some were lost."""
    tombstones, expected_count = _read_tombstones(home)
    if (count := len(tombstones.state.hashes)) < expected_count:
        raise StorageError(
            f"{home.tombstones_file} has {count} of {expected_count} erased participants, so no scan is read. "
            "Restore the file, or run `attune-site erase` again for each of them."
        )
    return tombstones


def add_tombstone(home: SiteDirectory, participant_id: str) -> Tombstones:
    """Return the new tombstones. The caller holds `lock_scan_data` exclusively."""
    tombstones, expected_count = _read_tombstones(home)
    hashes = tombstones.state.hashes | {tombstones.hash_id(participant_id)}
    state = TombstoneState(revision=tombstones.state.revision + 1, hashes=hashes)
    save_record(state, home.tombstones_file)
    home.open_audit_log().append(TOMBSTONE_EVENT, added=True, count=max(len(hashes), expected_count))
    return Tombstones(state, tombstones.key)


def remove_tombstone(home: SiteDirectory, participant_id: str) -> None:
    """Let a participant's scans be read again. Raises `ArgumentError` if the participant has no tombstone."""
    with lock_scan_data(home, exclusive=True):
        tombstones = load_tombstones(home)
        if not tombstones.contains(participant_id):
            raise ArgumentError(f"{participant_id!r} was not erased at this site.")
        hashes = tombstones.state.hashes - {tombstones.hash_id(participant_id)}
        home.open_audit_log().append(TOMBSTONE_EVENT, added=False, count=len(hashes))
        save_record(
            TombstoneState(revision=tombstones.state.revision + 1, hashes=hashes), home.tombstones_file
        )


@contextmanager
def lock_scan_data(home: SiteDirectory, *, exclusive: bool, blocking: bool = True) -> Iterator[None]:
    """Lock the data derived from scans: shared to read or add to it, and exclusive to remove some.

    Raises:
        BlockingIOError: `blocking` is false, and the lock is held.
    """
    descriptor = os.open(home.root / "scans.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(
            descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if blocking else fcntl.LOCK_NB)
        )
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may still have the descriptor
    finally:
        os.close(descriptor)


@contextmanager
def guard_scan_access(home: SiteDirectory) -> Iterator[Tombstones]:
    """Delay any erasure until the context exits, and exclude erased participants from loaded cohorts."""
    with lock_scan_data(home, exclusive=False):
        tombstones = load_tombstones(home)
        with exclude_participants(tombstones.contains):
            yield tombstones
