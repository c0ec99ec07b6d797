"""Loading and saving of a daemon's `config.toml`. Environment variables override the file."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import AfterValidator, Field, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from attune.errors import ConfigError, format_error
from attune.federation.protocol.enrollment import split_address
from attune.schema.device import DeviceName
from attune.service.logging_setup import LogFormat
from attune.utils.atomic_io import write_atomically

MAX_CONFIG_BYTES = 2**20


def _validate_metrics_address(address: str) -> str:
    if address != "off":
        split_address(address)
    return address


MetricsAddress = Annotated[
    str,
    AfterValidator(_validate_metrics_address),
    Field(description="HOST:PORT for Prometheus to scrape, or `off`."),
]


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # repr() makes a pasted non-breaking space or typographic quote visible.
        match = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(match[1]) - 1] if match else text.rstrip().rpartition("\n")[2]
        raise ValueError(f"invalid TOML: {line[:100]!r}. {error}") from None


class DaemonConfig(BaseSettings):
    """The keys that the coordinator and a site have in common."""

    model_config = SettingsConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, env_ignore_empty=True)

    version: Literal[1] = 1
    log_format: LogFormat = Field(LogFormat.TEXT, description="The log format: `text` or `json`.")
    device: DeviceName = Field(
        "auto", description="Where to compute: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if one works."
    )

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], **sources: PydanticBaseSettingsSource
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return sources["env_settings"], sources["init_settings"]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the file at `path`, and apply the overrides from the environment.

        Raises:
            ConfigError: The file is not UTF-8 TOML, or has an unknown key or an invalid value.
            OSError: The file cannot be read.
        """
        cls._check_environment()
        try:
            if path.stat().st_size > MAX_CONFIG_BYTES:
                raise ValueError("it is larger than 1 MB")
            values = _parse_toml(path.read_text("utf-8-sig"))
            if unknown_keys := sorted(values.keys() - cls.model_fields.keys()):
                raise ValueError(
                    f"unknown key {unknown_keys[0]!r}. The keys are {', '.join(cls.model_fields)}"
                )
            return cls(**{key: cls._coerce_value(key, value, path.parent) for key, value in values.items()})
        except UnicodeDecodeError:
            raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}: {format_error(error)}.") from None

    @classmethod
    def _coerce_value(cls, key: str, value: Any, config_directory: Path) -> Any:
        """Resolve a relative path against `config_directory`."""
        if cls.model_fields[key].annotation not in (Path, Path | None) or not isinstance(value, str):
            return value
        # An empty path would resolve to the state directory. A backslash in "..." can yield a tab or newline.
        if not value.strip() or re.search(r"[\x00-\x1f]", value):
            raise ValueError(f"{key}: expected a non-empty path without control characters, got {value!r}")
        try:
            return config_directory / Path(value).expanduser()
        except RuntimeError:
            raise ValueError(f"{key}: the user named after ~ does not exist, got {value!r}") from None

    @field_validator("*", mode="before")
    @classmethod
    def _reject_ambiguous_integer(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read both `true` and `1.000` (one thousand in many locales) as 1."""
        is_integer_field = cls.model_fields[str(info.field_name)].annotation in (int, int | None)
        if is_integer_field and (
            isinstance(value, bool | float) or (isinstance(value, str) and "." in value)
        ):
            raise ValueError(f"expected a whole number without a decimal point, got {str(value).lower()}")
        return value

    @classmethod
    def _check_environment(cls) -> None:
        """Reject a misspelled override, which would otherwise leave a policy at its default.

        Other unknown variables are ignored, because Kubernetes and Attune itself use the same prefix.
        """
        prefix = cls.model_config.get("env_prefix", "")
        for variable in os.environ:
            key = variable.lower().removeprefix(prefix.lower())
            if key != variable.lower() and key not in cls.model_fields:
                for known_key in difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0.88):
                    raise ConfigError(
                        f"The environment variable {variable} matches no config key. "
                        f"Did you mean {prefix}{known_key.upper()}?"
                    )

    def save(self, path: Path) -> None:
        """Write every key with its description. Defaults are included, so the file shows all effective values."""
        lines = []
        for key, value in self.model_dump(mode="json").items():
            description = type(self).model_fields[key].description or "The version of this file's format."
            setting = f"# {key} =\n" if value is None else tomli_w.dumps({key: value})
            lines.append(f"# {description}\n{setting}")
        write_atomically(path, "\n".join(lines), private=True)
