from typing import Literal

import pytest

from attune.errors import StorageError
from attune.schema.json_store import load_record, parse_record, save_record
from attune.schema.record import Record


class State(Record):
    version: Literal[3] = 3
    timeout_ms: int


MIGRATIONS = (
    lambda document: {"seconds": 60 * document["minutes"]},
    lambda document: {"timeout_ms": 1000 * document["seconds"]},
)


@pytest.mark.parametrize(
    "content",
    [
        '{"minutes": 2}',
        '{"version": 1, "minutes": 2}',
        '{"version": 2, "seconds": 120}',
        '{"version": 3, "timeout_ms": 120000}',
    ],
)
def test_parse_record_migrates_every_older_version(content):
    assert parse_record(State, content, "state", MIGRATIONS) == State(timeout_ms=120_000)


def test_parse_record_rejects_newer_version():
    with pytest.raises(StorageError, match=r"state has format version 4.*Upgrade Attune"):
        parse_record(State, '{"version": 4}', "state", MIGRATIONS)


@pytest.mark.parametrize("migrations", [(), MIGRATIONS])
@pytest.mark.parametrize("content", [b"", bytes(20), b"\xff", b"[]", b"{}", b'{"minutes": null}', b'{"minu'])
def test_parse_record_rejects_corrupt_content(content, migrations):
    with pytest.raises(StorageError, match="state is damaged"):
        parse_record(State, content, "state", migrations)


def test_save_record_writes_private_file_that_loads(tmp_path):
    save_record(State(timeout_ms=5), path := tmp_path / "state.json")
    assert load_record(State, path, MIGRATIONS) == State(timeout_ms=5)
    assert path.stat().st_mode & 0o777 == 0o600
