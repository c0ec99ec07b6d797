"""Invites, and the messages with which a site enrolls and rotates its keys."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, AwareDatetime, Field

from attune.errors import ArgumentError, format_error
from attune.federation.protocol.envelope import Message
from attune.federation.security.keys import Hex32, PublicKeys
from attune.schema.record import Record

HELLO_PATH = "/v1/attune/hello"
JOIN_PATH = "/v1/attune/join"
ROTATE_PATH = "/v1/attune/rotate"
MAX_INVITE_BYTES = 2**20

SITE_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"
SiteName = Annotated[str, Field(pattern=SITE_NAME_PATTERN)]
SoftwareVersion = Annotated[str, Field(pattern=r"^[0-9A-Za-z.+!-]{1,40}$")]


def get_software_version() -> str:
    return version("attune-mri")


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of HOST:PORT or [IPV6]:PORT. Raises `ValueError` for anything else."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]{1,253})):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f"expected HOST:PORT, such as attune.example.org:8443, got {address!r}")
    return match[1] or match[2], int(match[3])


def _validate_address(address: str) -> str:
    split_address(address)
    return address


Address = Annotated[str, AfterValidator(_validate_address)]


class Membership(Record):
    """A site's identity in a federation, and its trust anchors."""

    version: Literal[1] = 1
    site: SiteName
    address: Address
    # The coordinator's public signing key, which identifies the federation.
    federation: Hex32
    # The PEM certificates of the gateway's CA.
    authority: str


class Invite(Membership):
    """A membership with the single-use token that enrolls the site."""

    token: Hex32 = Field(repr=False)
    expires: AwareDatetime

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise ArgumentError(f"No invite at {path}. The coordinator creates one with `attune site add`.")
        try:
            if path.stat().st_size > MAX_INVITE_BYTES:
                raise ValueError("it is larger than 1 MB")
            return cls.model_validate_json(path.read_text("utf-8-sig"))
        except ValueError as error:
            raise ArgumentError(
                f"{path} is not an invite, or was modified ({format_error(error)}). Request the file again."
            ) from None


class HelloResponse(Message):
    """The coordinator's signed response to a nonce."""

    MESSAGE_TYPE = "Hello"

    nonce: Hex32
    time: AwareDatetime
    software: SoftwareVersion
    authority: str


class KeyRegistrationRequest(Message):
    """A site's new public keys, signed by the new signing key."""

    MESSAGE_TYPE = "Application"

    federation: Hex32
    site: SiteName
    keys: PublicKeys
    # For enrollment, the invite's token. For key rotation, the old key's signature over the new keys.
    proof: str = Field(pattern=r"^[0-9a-f]{64,128}$", repr=False)


def build_key_rotation_payload(federation: str, site: str, keys: PublicKeys) -> bytes:
    """Return the bytes that a site's old signing key signs to authorize `keys`."""
    return f"attune/1/succession/{federation}/{site}/{keys.signing}/{keys.node}".encode()
