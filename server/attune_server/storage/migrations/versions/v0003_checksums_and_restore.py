"""Add the head's checksum, the size of the source cohort, and the fields that track a restore."""

import hashlib
from pathlib import Path

from alembic import op
from sqlalchemy import Boolean, Column, Integer, String, text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("sites", Column("latest_round", Integer, server_default="0"))
    op.add_column("rounds", Column("source_scan_count", Integer))
    op.add_column("site_jobs", Column("head", String))
    op.add_column("site_jobs", Column("is_restored", Boolean, nullable=False, server_default="0"))
    # Earlier revisions have no checksum of a head, so each file is taken as it is now.
    connection = op.get_bind()
    rounds_directory = Path(str(connection.engine.url.database)).parent / "rounds"
    for round_id, site in connection.execute(
        text("SELECT round, site FROM site_jobs WHERE refit NOT NULL")
    ).all():
        if (path := rounds_directory / str(round_id) / site / "head.safetensors").exists():
            connection.execute(
                text("UPDATE site_jobs SET head = :head WHERE round = :round AND site = :site"),
                {"head": hashlib.sha256(path.read_bytes()).hexdigest(), "round": round_id, "site": site},
            )
    op.execute("PRAGMA user_version = 3")
