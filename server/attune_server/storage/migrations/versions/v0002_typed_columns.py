"""Replace the JSON records by columns. The JSON is parsed in Python, because SQLite's JSON1 is optional."""

import json
from datetime import UTC, datetime
from typing import Any

from alembic import op
from sqlalchemy import JSON, Column, DateTime, Double, Integer, String, Table

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    sites, rounds, jobs = map(_read_records, ("sites", "rounds", "parts"))
    keys = [{"key": row.key} for row in op.get_bind().exec_driver_sql("SELECT key FROM spent_keys")]
    for name in ("sites", "rounds", "parts", "spent_keys"):
        op.drop_table(name)
    _insert_rows(_create_sites_table(), list(map(_convert_site, sites)))
    _insert_rows(_create_rounds_table(), rounds)
    _insert_rows(_create_jobs_table(), jobs)
    _insert_rows(op.create_table("spent_keys", Column("key", String, primary_key=True)), keys)
    op.create_index("jobs_by_state", "site_jobs", ["state", "site"])
    op.create_index("jobs_by_site", "site_jobs", ["site", "round"])
    op.execute("PRAGMA user_version = 2")


def _read_records(table: str) -> list[dict[str, Any]]:
    return [json.loads(row.record) for row in op.get_bind().exec_driver_sql(f"SELECT record FROM {table}")]


def _convert_site(record: dict[str, Any]) -> dict[str, Any]:
    keys = record["keys"] or {}
    return record | {
        "enrollment_status": record["standing"],
        "signing_key": keys.get("signing"),
        "node_key": keys.get("node"),
        "protocol_version": 1 if keys else None,
        "clock_skew_seconds": record["clock_skew"],
        "last_sequence": 0,
    }


def _insert_rows(table: Table, records: list[dict[str, Any]]) -> None:
    for record in records:
        row = {column.name: record.get(column.name) for column in table.columns}
        for column in table.columns:
            if isinstance(column.type, DateTime) and (timestamp := row[column.name]):
                row[column.name] = datetime.fromisoformat(timestamp).astimezone(UTC)
        op.get_bind().execute(table.insert(), row)


def _create_sites_table() -> Table:
    return op.create_table(
        "sites",
        Column("name", String(collation="NOCASE"), primary_key=True),
        Column("enrollment_status", String, nullable=False),
        Column("token_digest", String, nullable=False),
        Column("invite_expires", DateTime, nullable=False),
        Column("signing_key", String),
        Column("node_key", String, unique=True),
        Column("last_seen", DateTime),
        Column("software", String),
        Column("protocol_version", Integer),
        Column("clock_skew_seconds", Double, nullable=False),
        Column("last_sequence", Integer, nullable=False),
    )


def _create_rounds_table() -> Table:
    return op.create_table(
        "rounds",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("base", String, nullable=False),
        Column("base_bytes", Integer, nullable=False),
        Column("encoder_bytes", Integer, nullable=False),
        Column("settings", JSON, nullable=False),
        Column("source", String, nullable=False),
        Column("options", JSON, nullable=False),
        Column("started", DateTime, nullable=False),
        Column("deadline", DateTime, nullable=False),
        Column("software", String, nullable=False),
        Column("only", JSON, nullable=False),
    )


def _create_jobs_table() -> Table:
    optional_json = JSON(none_as_null=True)
    return op.create_table(
        "site_jobs",
        Column("round", Integer, primary_key=True),
        Column("site", String, primary_key=True),
        Column("nonce", String, nullable=False),
        Column("state", String, nullable=False),
        Column("timeline", JSON, nullable=False),
        Column("percent", Integer, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("not_before", DateTime),
        Column("code", String),
        Column("bytes_to_site", Integer, nullable=False),
        Column("bytes_from_site", Integer, nullable=False),
        Column("encoder", String),
        Column("summary", optional_json),
        Column("refit", optional_json),
        Column("acceptance", optional_json),
        Column("model", String),
        Column("software", String),
        Column("evaluation", optional_json),
    )
