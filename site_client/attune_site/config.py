"""A site's settings: its data, its connection to the coordinator, and its policy."""

from pathlib import Path

from pydantic import Field, field_validator
from pydantic_settings import SettingsConfigDict

from attune.cohort.options import DataOptions
from attune.errors import ConfigError
from attune.federation.protocol.messages import Fraction
from attune.schema.record import Record
from attune.service.config import DaemonConfig, MetricsAddress
from attune_site.pacs_settings import PacsSettings
from attune_site.policy import Policy
from attune_site.state_directory import SiteDirectory


class _LocalSettings(Record):
    data: Path = Field(description="This site's scans and table. Read at the start of each job.")
    evaluation_data: Path | None = Field(
        None, description="Labeled scans for the coordinator's evaluation requests. Default: `data`."
    )
    retention_days: int = Field(
        90,
        ge=1,
        le=36500,
        description="Remove cached scans, unused models and failed jobs' files after this.",
    )
    prevalence: tuple[Fraction, Fraction] | None = Field(
        None, description="Lowest and highest plausible fraction of patients, such as [0.1, 0.3]. Never sent."
    )
    proxy: str | None = Field(
        None,
        pattern=r"^https?://\S+$",
        repr=False,
        description="URL of an HTTPS proxy. Default: $HTTPS_PROXY.",
    )
    proxy_authority: Path | None = Field(None, description="Root certificate of a proxy that inspects TLS.")
    metrics: MetricsAddress = "127.0.0.1:9471"

    @field_validator("prevalence")
    @classmethod
    def _check_prevalence_order(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds and bounds[0] > bounds[1]:
            raise ValueError(f"must be [low, high] with low <= high, got {list(bounds)}")
        return bounds


# pydantic lists the last base's fields first, and the file is written in that order.
class SiteConfig(DaemonConfig, PacsSettings, DataOptions, Policy, _LocalSettings):
    model_config = SettingsConfigDict(env_prefix="ATTUNE_SITE_")

    @property
    def data_options(self) -> DataOptions:
        return DataOptions(**self.model_dump(include=set(DataOptions.model_fields)))


def load_site_config(home: SiteDirectory) -> SiteConfig:
    """Read `config.toml`. It is read for each decision, so an edit needs no restart.

    Raises:
        ConfigError: The file is missing, unreadable or invalid.
    """
    try:
        return SiteConfig.load(home.config_file)
    except OSError as error:
        raise ConfigError(f"Cannot read {home.config_file}: {error.strerror}.") from None
