"""The SQLite database: connections, transactions, migration and copies. It requires SQLite 3.26 or later."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from pydantic_core import to_json
from sqlalchemy import URL, Connection, create_engine
from sqlalchemy.exc import DBAPIError

from attune.errors import StorageError

# The number of the latest revision in `migrations/versions`.
SCHEMA_VERSION = 4
_BUSY_TIMEOUT_SECONDS = 30
# Write-ahead logging relies on shared memory, which is not coherent on a network file system.
_LOCAL_FILE_SYSTEMS = {
    "apfs",
    "bcachefs",
    "btrfs",
    "ext2",
    "ext3",
    "ext4",
    "f2fs",
    "overlay",
    "tmpfs",
    "xfs",
    "zfs",
}


def is_on_local_file_system(path: Path) -> bool:
    """Return False for a network file system, and for one of an unknown type."""
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of two mounts on the same directory, the later one is in effect.
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype in _LOCAL_FILE_SYSTEMS


class DatabaseError(StorageError, OSError):
    """SQLite failed. It is also an `OSError`, so that a full disk or a lock timeout is retried as I/O errors are."""


class Database:
    """Opens an existing file, and migrates it to `SCHEMA_VERSION`. Safe across threads and processes.

    Args:
        path: The database. An empty file becomes a new database.
        check_migration_allowed: Called before an existing schema is changed. It raises to prevent that.

    Raises:
        StorageError: The file is corrupt, or a newer release wrote it.
    """

    def __init__(self, path: Path, check_migration_allowed: Callable[[], None] = lambda: None) -> None:
        self._path = path
        self._local = threading.local()
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)),
            creator=self._connect_driver,
            max_overflow=-1,
            json_serializer=lambda value: to_json(value).decode(),
        )
        if self._read_schema_version() < SCHEMA_VERSION:
            self._migrate(check_migration_allowed)
        if not is_on_local_file_system(path):
            # This fails while another process has the file open in WAL mode. The next open tries again.
            with suppress(DatabaseError):
                self._run_pragma("journal_mode = DELETE")

    def _connect_driver(self) -> sqlite3.Connection:
        # With `isolation_level=None`, only `transaction` begins a transaction, and it covers DDL too.
        connection = sqlite3.connect(
            f"{self._path.absolute().as_uri()}?mode=rw",
            _BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        connection.execute("PRAGMA synchronous = FULL")
        return connection

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Yield the connection of this thread's transaction, or else one in autocommit mode."""
        if connection := getattr(self._local, "connection", None):
            yield connection
            return
        try:
            with self.engine.begin() as connection:
                yield connection
        except (DBAPIError, sqlite3.Error) as error:
            cause = getattr(error, "orig", error)  # SQLAlchemy's own message includes the row's values.
            raise DatabaseError(f"{self._path}: {cause}") from cause

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Run the block atomically, excluding other writers. A nested transaction joins the outer one."""
        outer_connection = getattr(self._local, "connection", None)
        with self.connect() as connection:
            if outer_connection is None:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            self._local.connection = connection
            try:
                yield connection
            finally:
                self._local.connection = outer_connection

    def _run_pragma(self, pragma: str) -> str:
        with self.connect() as connection:
            return str(connection.exec_driver_sql(f"PRAGMA {pragma}").scalar())

    def _read_schema_version(self) -> int:
        version = int(self._run_pragma("user_version"))
        if version > SCHEMA_VERSION:
            raise StorageError(
                f"{self._path} has schema version {version}, but this release reads up to {SCHEMA_VERSION}. "
                "Upgrade Attune."
            )
        return version

    def _migrate(self, check_migration_allowed: Callable[[], None]) -> None:
        from alembic import command
        from alembic.config import Config

        with self.transaction() as connection:
            # Another process may have migrated while this one waited for the write lock.
            if self._read_schema_version() < SCHEMA_VERSION:
                check_migration_allowed()
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", "attune_server.storage:migrations")
                command.upgrade(config, "head")

    def enable_wal(self) -> None:
        """On a local file system, switch to write-ahead logging, with which a reader never waits for a writer."""
        if is_on_local_file_system(self._path):
            self._run_pragma("journal_mode = WAL")

    def check_integrity(self) -> None:
        if (result := self._run_pragma("integrity_check(1)")) != "ok":
            raise StorageError(
                f"The database is corrupt ({' '.join(result.split())}). Restore an earlier backup."
            )

    def purge_deleted_rows(self) -> None:
        """Remove the bytes of deleted and replaced rows from the file's free space and the write-ahead log."""
        with self.connect() as connection:
            connection.exec_driver_sql("VACUUM")
        if self._run_pragma("wal_checkpoint(TRUNCATE)") != "0":
            raise DatabaseError(f"{self._path}: another connection keeps the write-ahead log in use")

    def copy_to(self, path: Path) -> None:
        """Write a consistent copy as one file, even while other connections write."""
        with self.connect() as connection, closing(sqlite3.connect(path)) as copy:
            source = connection.connection.driver_connection
            assert source
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
