"""The database tables. Each column has the name of a field in `entities`; nested records are JSON.

A change here requires a revision in `migrations/versions`.
"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import JSON, DateTime, Dialect, Index, String, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class UtcDateTime(TypeDecorator[datetime]):
    """SQLite stores no time zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class PathString(TypeDecorator[Path]):
    impl = String
    cache_ok = True

    def process_bind_param(self, value: Path | None, dialect: Dialect) -> str:
        return str(value)


JsonObject = dict[str, Any]
JsonArray = list[Any]


class Base(DeclarativeBase):
    type_annotation_map = {  # noqa: RUF012
        datetime: UtcDateTime,
        Path: PathString,
        JsonObject: JSON(none_as_null=True),
        JsonArray: JSON,
    }


class SiteRow(Base):
    __tablename__ = "sites"

    name: Mapped[str] = mapped_column(String(collation="NOCASE"), primary_key=True)
    enrollment_status: Mapped[str]
    token_digest: Mapped[str]
    invite_expires: Mapped[datetime]
    signing_key: Mapped[str | None]
    node_key: Mapped[str | None] = mapped_column(unique=True)
    last_seen: Mapped[datetime | None]
    software: Mapped[str | None]
    protocol_version: Mapped[int | None]
    clock_skew_seconds: Mapped[float]
    last_sequence: Mapped[int]
    latest_round: Mapped[int | None]
    report: Mapped[JsonObject | None]


class RoundRow(Base):
    __tablename__ = "rounds"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    base: Mapped[str]
    base_bytes: Mapped[int]
    encoder_bytes: Mapped[int]
    settings: Mapped[JsonObject]
    source: Mapped[Path]
    options: Mapped[JsonObject]
    started: Mapped[datetime]
    deadline: Mapped[datetime]
    software: Mapped[str]
    only: Mapped[JsonArray]
    source_scan_count: Mapped[int | None]
    name: Mapped[str | None]
    task: Mapped[JsonObject | None]
    package: Mapped[str | None]


class SiteJobRow(Base):
    __tablename__ = "site_jobs"
    __table_args__ = (Index("jobs_by_state", "state", "site"), Index("jobs_by_site", "site", "round"))

    round: Mapped[int] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    nonce: Mapped[str]
    state: Mapped[str]
    timeline: Mapped[JsonArray]
    percent: Mapped[int]
    attempt: Mapped[int]
    not_before: Mapped[datetime | None]
    code: Mapped[str | None]
    bytes_to_site: Mapped[int]
    bytes_from_site: Mapped[int]
    encoder: Mapped[str | None]
    head: Mapped[str | None]
    summary: Mapped[JsonObject | None]
    refit: Mapped[JsonObject | None]
    acceptance: Mapped[JsonObject | None]
    model: Mapped[str | None]
    software: Mapped[str | None]
    evaluation: Mapped[JsonObject | None]
    is_restored: Mapped[bool]
    protection: Mapped[JsonObject | None]
    privacy: Mapped[JsonObject | None]
    evaluation_request: Mapped[JsonObject | None]
    evaluation_code: Mapped[str | None]
    copies: Mapped[JsonArray]
    is_pruned: Mapped[bool]


class ErasureRow(Base):
    __tablename__ = "erasures"

    site: Mapped[str] = mapped_column(String(collation="NOCASE"), primary_key=True)
    time: Mapped[datetime] = mapped_column(primary_key=True)
    receipt: Mapped[JsonObject]
    audit_entry_numbers: Mapped[JsonArray]
    is_complete: Mapped[bool]


class UsedKeyRow(Base):
    """Every public key that a site has ever registered."""

    __tablename__ = "spent_keys"

    key: Mapped[str] = mapped_column(primary_key=True)
