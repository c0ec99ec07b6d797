"""The coordinator's settings."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator
from pydantic_settings import SettingsConfigDict

from attune.federation.protocol.enrollment import Address, split_address
from attune.service.config import DaemonConfig, MetricsAddress


class CoordinatorConfig(DaemonConfig):
    model_config = SettingsConfigDict(env_prefix="ATTUNE_")

    address: Address = Field(
        description="HOST:PORT that sites connect to. Invites and the certificate contain it."
    )
    listen: Address | None = Field(
        None,
        description="HOST:PORT to listen on. Default: the port of `address`, on loopback if `address` is.",
    )
    certificate: Path | None = Field(None, description="Your institution's certificate and chain, as PEM.")
    private_key: Path | None = Field(None, description="That certificate's key, as PEM with no passphrase.")
    authority: Path | None = Field(None, description="The root certificate of that chain, as PEM.")
    retention_days: int = Field(
        365,
        ge=0,
        le=36_500,
        description="Remove model files and cached scans that are unused and older than this. 0 keeps all.",
    )
    metrics: MetricsAddress = "127.0.0.1:9470"

    @model_validator(mode="after")
    def _check_certificate_files(self) -> Self:
        if len({self.certificate is None, self.private_key is None, self.authority is None}) > 1:
            raise ValueError("certificate, private_key and authority must be set together")
        return self

    @property
    def host(self) -> str:
        return split_address(self.address)[0]

    @property
    def listen_address(self) -> tuple[str, int]:
        """(host, port), where an empty host means all interfaces."""
        host, port = split_address(self.listen or self.address)
        if self.listen or host == "::1" or host.startswith("127."):
            return host, port
        return "127.0.0.1" if host == "localhost" else "", port
