"""Versioned loading and atomic saving of records as JSON."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from attune.errors import StorageError, format_error
from attune.schema.record import Record
from attune.utils.atomic_io import write_atomically

RecordT = TypeVar("RecordT", bound=Record)
# Converts a JSON document of one format version to the next version.
Migration = Callable[[dict[str, Any]], dict[str, Any]]


def parse_record(
    record_type: type[RecordT], content: bytes | str, name: str, migrations: Sequence[Migration] = ()
) -> RecordT:
    """Parse a JSON document, and upgrade it to the current format version.

    Args:
        record_type: The record class of the current version.
        content: The JSON text. A document without a `version` key has version 1.
        name: What error messages call the document.
        migrations: `migrations[i]` converts version `i + 1` to `i + 2`. This function updates `version`.

    Raises:
        StorageError: The document is corrupt, or its version is not supported.
    """
    try:
        return record_type.model_validate_json(_migrate_json(content, migrations) if migrations else content)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        problems = error.errors() if isinstance(error, ValidationError) else []
        if versions := [problem["input"] for problem in problems if problem["loc"] == ("version",)]:
            raise StorageError(
                f"{name} has format version {versions[0]!r:.20}, which is not supported. Upgrade Attune."
            ) from None
        raise StorageError(
            f"{name} is damaged or was written by a newer Attune ({format_error(error)}). "
            "Upgrade Attune, or restore the file from a backup."
        ) from None


def _migrate_json(content: bytes | str, migrations: Sequence[Migration]) -> str:
    document = json.loads(content)
    for version, migration in enumerate(migrations, 1):
        if document.get("version", 1) == version:
            document = migration(document) | {"version": version + 1}
    return json.dumps(document)


def load_record(record_type: type[RecordT], path: Path, migrations: Sequence[Migration] = ()) -> RecordT:
    """Read the file at `path` with `parse_record`."""
    return parse_record(record_type, path.read_bytes(), str(path), migrations)


def save_record(record: Record, path: Path) -> None:
    """Write `record` atomically to a file that only its owner can read."""
    write_atomically(path, record.model_dump_json(indent=2) + "\n", private=True)
