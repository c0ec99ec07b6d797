"""A coordinator's identity and persistent state, and the initialization of a new coordinator."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from attune.errors import StateError
from attune.federation.security.keys import PrivateKeys, derive_public_key
from attune_server.certificates import load_or_renew_credentials, read_credentials
from attune_server.config import CoordinatorConfig
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage.database import Database
from attune_server.storage.repository import Repository


class CoordinatorContext:
    """Opens a state directory, and migrates its database if necessary.

    Attributes:
        federation_id: The public key of `signing_key`.
    """

    def __init__(self, directory: CoordinatorDirectory) -> None:
        self.directory = directory
        self.signing_key = directory.load_keys().signing
        self.federation_id = derive_public_key(self.signing_key)
        self.repository = Repository(Database(directory.database_file, self._check_daemon_stopped))
        self.audit_log = directory.open_audit_log()
        self._files_lock = FileLock(directory.root / "files.lock", mode=0o600)

    def load_config(self) -> CoordinatorConfig:
        return CoordinatorConfig.load(self.directory.config_file)

    @contextmanager
    def lock_stored_files(self) -> Iterator[None]:
        """Exclude other backups, exports, erasures and retention runs. Acquire it before any transaction."""
        with self._files_lock:
            yield

    def _check_daemon_stopped(self) -> None:
        """A daemon migrates before it locks, so one that holds the lock now is of an earlier release."""
        lock_file = self.directory.run / "daemon.lock"
        try:
            if lock_file.exists():
                with FileLock(lock_file, timeout=0, mode=0o600):
                    pass
        except Timeout:
            raise StateError(
                f"A daemon of an earlier release is running in {self.directory.root}. Stop it, so that its "
                "database can be migrated."
            ) from None


def initialize_coordinator(directory: CoordinatorDirectory, config: CoordinatorConfig) -> CoordinatorContext:
    """Create the keys, audit log, certificate, database and config file. A failure removes them again.

    Raises:
        StateError: `directory` already contains keys.
        ConfigError: Sites would reject the certificate in `config`.
    """
    if directory.keys_file.exists():
        raise StateError(
            f"{directory.root} already contains keys. To change a setting, edit {directory.config_file}."
        )
    if config.certificate:
        read_credentials(directory, config)
    directory.create()
    existing_paths = set(directory.root.iterdir())
    try:
        PrivateKeys().save(directory.keys_file)
        directory.open_audit_log().initialize()
        load_or_renew_credentials(directory, config)
        directory.database_file.touch(0o600, exist_ok=False)
        context = CoordinatorContext(directory)
        context.repository.database.enable_wal()
        config.save(directory.config_file)
    except BaseException:
        for path in set(directory.root.iterdir()) - existing_paths:
            if path.is_file():
                path.unlink()
        raise
    return context
