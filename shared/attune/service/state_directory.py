"""The directory with a daemon's keys and state. This module has no slow imports, as `--help` loads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from attune.errors import StateError
from attune.utils.permissions import create_directory

if TYPE_CHECKING:
    from attune.federation.security.audit_log import AuditLog
    from attune.federation.security.keys import PrivateKeys
    from attune.service.control_rpc import ControlClient


@dataclass(frozen=True)
class StateDirectory:
    """The paths under `--home` that the coordinator and a site have in common."""

    root: Path

    start_command: ClassVar[str]
    setup_command: ClassVar[str]

    @classmethod
    def at(cls, directory: Path) -> Self:
        return cls(directory.expanduser().absolute())

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Return an initialized state directory, or raise `StateError`."""
        home = cls.at(directory)
        if not home.is_set_up():
            raise StateError(f"{home.root} is not set up. Run `{cls.setup_command}`, or give another --home.")
        return home

    def is_set_up(self) -> bool:
        """Return whether the file that initialization writes last exists."""
        raise NotImplementedError

    def create(self) -> None:
        create_directory(self.root, private=True)
        self.root.chmod(0o700)

    @property
    def config_file(self) -> Path:
        return self.root / "config.toml"

    @property
    def keys_file(self) -> Path:
        return self.root / "keys.json"

    @property
    def run(self) -> Path:
        """The directory for sockets and locks. It needs no backup."""
        return self.root / "run"

    def load_keys(self) -> "PrivateKeys":
        from attune.federation.security.keys import PrivateKeys

        return PrivateKeys.load(self.keys_file)

    def open_audit_log(self) -> "AuditLog":
        from attune.federation.security.audit_log import AuditLog

        return AuditLog(self.root, self.load_keys().audit)

    def get_control_client(self) -> "ControlClient":
        from attune.service.control_rpc import ControlClient

        return ControlClient(self.root, self.start_command)
