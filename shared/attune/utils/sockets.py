"""Addresses of Unix domain sockets and loopback ports."""

import os
import socket
from functools import cache
from pathlib import Path

# `sun_path` holds 104 to 108 bytes, depending on the operating system.
_MAX_SOCKET_PATH_BYTES = 100


@cache
def _get_descriptor_path(directory: Path, inode: int) -> str:
    """Return a short path to `directory` through a descriptor that stays open until the process exits."""
    return f"/proc/self/fd/{os.open(directory, os.O_RDONLY)}"


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def get_socket_address(path: Path) -> str:
    """Return an address for the socket at `path` that fits in `sun_path`. It is valid in this process only."""
    path = path.absolute()
    if len(bytes(path)) <= _MAX_SOCKET_PATH_BYTES:
        return str(path)
    # The inode is part of the cache key, so that a restored directory gets a new descriptor.
    return f"{_get_descriptor_path(path.parent, path.parent.stat().st_ino)}/{path.name}"
