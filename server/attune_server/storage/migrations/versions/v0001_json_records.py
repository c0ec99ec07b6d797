"""The schema of release 0.1.0, with one JSON record per row. A database of that release already has it."""

from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    for table in (
        "sites (name TEXT PRIMARY KEY COLLATE NOCASE, node_key TEXT UNIQUE, record TEXT NOT NULL)",
        "rounds (id INTEGER PRIMARY KEY, record TEXT NOT NULL)",
        "parts (round INTEGER, site TEXT, open INTEGER, state TEXT, record TEXT NOT NULL)",
        "spent_keys (key TEXT PRIMARY KEY)",
    ):
        op.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    op.execute("PRAGMA user_version = 1")
