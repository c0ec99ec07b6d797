"""Upgrades of the JSON document in a bundle's header. They run in memory; the stored bytes do not change."""

from typing import Any

from attune.schema.json_store import Migration


def _wrap_manifest(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stores the manifest alone. Version 2 stores it with a checksum."""
    return {"checksum": None, "manifest": document}


# `MIGRATIONS[i]` converts format version `i + 1` to `i + 2`.
MIGRATIONS: tuple[Migration, ...] = (_wrap_manifest,)
