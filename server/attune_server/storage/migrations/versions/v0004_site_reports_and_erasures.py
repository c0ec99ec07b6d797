"""Add model names, privacy records, site reports, evaluation requests, retention and erasures."""

import json
from pathlib import Path

from alembic import op
from safetensors import SafetensorError, safe_open
from sqlalchemy import JSON, Boolean, Column, DateTime, String, text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("sites", Column("report", JSON))
    op.add_column("rounds", Column("name", String))
    op.add_column("rounds", Column("task", JSON))
    op.add_column("rounds", Column("package", String))
    for name in ("protection", "privacy", "evaluation_request"):
        op.add_column("site_jobs", Column(name, JSON))
    op.add_column("site_jobs", Column("evaluation_code", String))
    op.add_column("site_jobs", Column("copies", JSON, nullable=False, server_default="[]"))
    op.add_column("site_jobs", Column("is_pruned", Boolean, nullable=False, server_default="0"))
    op.create_table(
        "erasures",
        Column("site", String(collation="NOCASE"), primary_key=True),
        Column("time", DateTime, primary_key=True),
        Column("receipt", JSON, nullable=False),
        Column("audit_entry_numbers", JSON, nullable=False),
        Column("is_complete", Boolean, nullable=False),
    )
    # No update of an earlier release has a privacy bound.
    op.execute("""UPDATE site_jobs SET protection = '{"kind": "unbounded"}' WHERE encoder NOT NULL""")
    connection = op.get_bind()
    models_directory = Path(str(connection.engine.url.database)).parent / "models"
    for (base,) in connection.execute(text("SELECT DISTINCT base FROM rounds")).all():
        connection.execute(
            text("UPDATE rounds SET task = :task WHERE base = :base"),
            {"task": _read_task(models_directory / f"{base}.attune"), "base": base},
        )
    op.execute("PRAGMA user_version = 4")


def _read_task(model_file: Path) -> str | None:
    """Return the task as JSON, or None if the file is missing or corrupt."""
    try:
        with safe_open(model_file, "numpy") as file:
            header = json.loads(file.metadata()["attune"])
        manifest = header.get("manifest", header)
        return json.dumps({"classes": manifest["classes"], "label_column": manifest.get("label_column")})
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None
