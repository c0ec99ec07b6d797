"""Permissions of the files and directories that Attune writes. They do not depend on the umask."""

import grp
import os
from contextlib import suppress
from pathlib import Path

from attune.errors import ConfigError

OUTPUT_GROUP_VARIABLE = "ATTUNE_OUTPUT_GROUP"


def get_output_group_id() -> int | None:
    """Return the id of the group that may read outputs, or None if only the owner may.

    Raises:
        ConfigError: `ATTUNE_OUTPUT_GROUP` names no group, or one that this process is not in.
    """
    group = os.environ.get(OUTPUT_GROUP_VARIABLE, "").strip()
    if not group:
        return None
    try:
        group_id = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(
            f"{OUTPUT_GROUP_VARIABLE} must be the name or id of a group, got {group!r}. `id` lists your groups."
        ) from None
    if os.geteuid() != 0 and group_id not in (os.getegid(), *os.getgroups()):
        raise ConfigError(
            f"{OUTPUT_GROUP_VARIABLE} must be a group that this user belongs to, got {group!r}. "
            "`id` lists your groups."
        )
    return group_id


def set_permissions(path: Path, *, private: bool = False) -> None:
    """Set mode 0600 (0700 for a directory), or 0640 (0750) and the group if `ATTUNE_OUTPUT_GROUP` is set.

    Args:
        path: A file or directory that this process created.
        private: Ignore `ATTUNE_OUTPUT_GROUP`, as for keys and daemon state.
    """
    group_id = None if private else get_output_group_id()
    mode = 0o700 if path.is_dir() else 0o600
    if group_id is not None:
        os.chown(path, -1, group_id)
        mode |= 0o050 if path.is_dir() else 0o040
    # FAT and some SMB mounts take their modes from mount options and reject chmod with EPERM.
    with suppress(PermissionError):
        path.chmod(mode)


def set_permissions_recursively(directory: Path, *, private: bool = False) -> None:
    """Apply `set_permissions` to `directory` and its contents, except symbolic links."""
    for path in (directory, *directory.rglob("*")):
        if not path.is_symlink():
            set_permissions(path, private=private)


def create_directory(directory: Path, *, private: bool = False) -> None:
    """Create `directory` and its missing parents with `set_permissions`. Existing ones keep their modes."""
    if directory.is_dir():
        return
    create_directory(directory.absolute().parent, private=private)
    directory.mkdir(mode=0o700, exist_ok=True)
    set_permissions(directory, private=private)
