"""The version of the wire protocol, and detection of a peer that uses another."""

import re
from collections.abc import Mapping

from attune.errors import AttuneError

PROTOCOL_VERSION = 2
# Sent in every gateway request and response.
PROTOCOL_VERSION_HEADER = "attune-protocol-version"


class ProtocolVersionError(AttuneError):
    """The peer uses another protocol version. This never fails a job: the job waits for the upgrade.

    Attributes:
        peer_version: The peer's protocol version.
    """

    code = "protocol_version"

    def __init__(self, peer_version: int) -> None:
        super().__init__(peer_version)
        self.peer_version = peer_version

    def __str__(self) -> str:
        return self.format_message("the peer", "this installation")

    def format_message(self, peer: str, local: str) -> str:
        """Return the message with the given names of both sides, such as "the site" and "the coordinator"."""
        outdated = peer if self.peer_version < PROTOCOL_VERSION else local
        return (
            f"{peer[:1].upper()}{peer[1:]} uses protocol version {self.peer_version}, but {local} uses version "
            f"{PROTOCOL_VERSION}. Upgrade Attune at {outdated}. "
            "The site stays enrolled, and its job waits."
        )


def check_protocol_version(peer_version: int) -> None:
    """Raise `ProtocolVersionError` unless `peer_version` is `PROTOCOL_VERSION`."""
    if peer_version != PROTOCOL_VERSION:
        raise ProtocolVersionError(peer_version)


def make_version_headers() -> dict[str, str]:
    return {PROTOCOL_VERSION_HEADER: str(PROTOCOL_VERSION)}


def read_header_version(headers: Mapping[str, str]) -> int:
    """Return the protocol version in HTTP headers, or 1 if it is absent or invalid: 0.1.0 sends none.

    The header is not signed, so use it only to choose an error message or a status.
    """
    value = headers.get(PROTOCOL_VERSION_HEADER, "")
    return int(value) if re.fullmatch(r"[1-9][0-9]{0,5}", value) else 1
