"""The config keys of the PACS connection. This module has no slow imports."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from attune.federation.protocol.enrollment import Address, split_address
from attune.schema.record import Record


@dataclass(frozen=True)
class Peer:
    """A DICOM application entity (AE). A caller's `host` can be a network, and its `port` is unused."""

    ae_title: str
    host: str
    port: int = 0


def _validate_ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title) or title != title.strip():
        raise ValueError(f"expected an AE title of 1 to 16 ASCII characters, got {title!r}")
    return title


def _parse_archive(text: str) -> Peer:
    title, separator, address = text.rpartition("@")
    if not separator:
        raise ValueError(f"expected AE_TITLE@HOST:PORT, such as ARCHIVE@pacs.example.org:104, got {text!r}")
    return Peer(_validate_ae_title(title), *split_address(address))


def _parse_caller(text: str) -> Peer:
    title, separator, host = text.rpartition("@")
    try:
        if not (separator and re.fullmatch(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*", host)):
            ipaddress.ip_network(host if separator else "", strict=False)
    except ValueError:
        raise ValueError(
            f"expected AE_TITLE@HOST or AE_TITLE@NETWORK, such as MR1@10.2.0.0/24, got {text!r}"
        ) from None
    return Peer(_validate_ae_title(title), host)


_ArchiveText = Annotated[str, AfterValidator(lambda text: _parse_archive(text) and text)]
_CallerText = Annotated[str, AfterValidator(lambda text: _parse_caller(text) and text)]


class PacsSettings(Record):
    pacs: _ArchiveText | None = Field(
        None, description="The PACS, as AE_TITLE@HOST:PORT. If unset, this site opens no DICOM port."
    )
    pacs_listen: Address = Field(
        "127.0.0.1:11112", description="HOST:PORT that receives DICOM. 0.0.0.0 is every IPv4 interface."
    )
    pacs_ae_title: Annotated[str, AfterValidator(_validate_ae_title)] = Field(
        "ATTUNE", description="This site's AE title."
    )
    pacs_callers: tuple[_CallerText, ...] = Field(
        (), description="Who may send besides the PACS, each as AE_TITLE@HOST or AE_TITLE@NETWORK."
    )
    pacs_certificate: Path | None = Field(
        None, description="This site's PEM certificate. If set, DICOM uses mutual TLS in both directions."
    )
    pacs_key: Path | None = Field(None, description="The unencrypted PEM key of pacs_certificate.")
    pacs_authority: Path | None = Field(
        None, description="PEM certificates that verify the PACS and the other callers."
    )
    pacs_quiet_seconds: float = Field(
        10, ge=0.1, le=3600, description="A study is complete when no instance has arrived for this long."
    )
    pacs_retention_days: float = Field(
        7, ge=1, le=3650, description="Received images are deleted this long after a study's last instance."
    )
    pacs_max_instance_bytes: int = Field(10**9, ge=1, description="A larger DICOM instance is refused.")
    pacs_max_associations: int = Field(
        8, ge=1, le=64, description="Simultaneous incoming DICOM associations."
    )
    pacs_min_free_bytes: int = Field(
        2 * 10**9, ge=0, description="DICOM instances are refused while less disk space is free."
    )

    @model_validator(mode="after")
    def _check_tls_files(self) -> Self:
        keys = ("pacs_certificate", "pacs_key", "pacs_authority")
        if 0 < len(missing_keys := [key for key in keys if getattr(self, key) is None]) < len(keys):
            raise ValueError(f"TLS needs {', '.join(keys)}, but {missing_keys[0]} is not set")
        return self

    def get_archive(self) -> Peer:
        """Return the PACS. `pacs` must be set."""
        return _parse_archive(self.pacs or "")

    def list_callers(self) -> list[Peer]:
        return [self.get_archive(), *map(_parse_caller, self.pacs_callers)]
