"""Alembic revisions of the database. Each sets `PRAGMA user_version` to its number."""
