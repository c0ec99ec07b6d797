import json
import re
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from filelock import FileLock

from attune.errors import ArgumentError, StateError, StorageError
from attune_server.context import CoordinatorContext
from attune_server.storage import orm
from attune_server.storage.database import SCHEMA_VERSION, Database
from attune_server.storage.entities import Round, Site, SiteJob
from attune_server.storage.repository import Repository

SITE = Site(
    name="North",
    enrollment_status="invited",
    token_digest="0",
    invite_expires=datetime(2030, 1, 1, 0, 0, 0, 1, timezone(timedelta(hours=9))),
)
# Syntax that SQLite 3.26 lacks, and the optional JSON functions.
UNSUPPORTED_SQL = re.compile(
    r"\bRETURNING\b|VACUUM\s+INTO|DROP\s+COLUMN|\bSTRICT\b|NULLS\s+(FIRST|LAST)|GENERATED\s+ALWAYS|\bjson_\w+\(|->"
    r"|\bIIF\(|(RIGHT|FULL)\s+(OUTER\s+)?JOIN|\bMATERIALIZED\b|DISTINCT\s+FROM|\bsqlite_schema\b|\bFILTER\s*\(",
    re.IGNORECASE,
)


@pytest.fixture
def repository(tmp_path):
    path = tmp_path / "a %20?#ü.db"
    path.touch()
    return Repository(Database(path))


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def dump_database(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump()), connection.execute("PRAGMA user_version").fetchone()


def test_migrations_produce_schema_of_orm(repository):
    with repository.database.connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, orm.Base.metadata) == []
        assert int(context.get_current_revision()) == SCHEMA_VERSION
        assert connection.exec_driver_sql("PRAGMA user_version").scalar() == SCHEMA_VERSION


def test_migration_keeps_every_version_1_value(version_1_directory):
    path = version_1_directory.database_file
    sites, rounds, jobs = (
        [json.loads(record) for (record,) in execute_sql(path, f"SELECT record FROM {table}")]
        for table in ("sites", "rounds", "parts")
    )
    keys = execute_sql(path, "SELECT key FROM spent_keys")
    repository = CoordinatorContext(version_1_directory).repository

    assert min(map(len, (sites, rounds, jobs, keys))) >= 3
    assert [round_.replace(task=None) for round_ in repository.list_rounds()] == [
        Round(**record) for record in rounds
    ]
    assert {round_.model_name for round_ in repository.list_rounds()} == {"ad-cn"}
    assert repository.find_job(1, "north").protection.kind == "unbounded"
    for record in jobs:
        migrated = repository.find_job(record["round"], record["site"])
        assert migrated.model_dump(include=set(record)) == SiteJob(**record).model_dump(include=set(record))
    for record in sites:
        site = repository.find_site(record["name"])
        renamed = {"standing": site.enrollment_status, "clock_skew": site.clock_skew_seconds}
        migrated = (
            site.model_dump(mode="json")
            | renamed
            | {"keys": site.public_keys and site.public_keys.model_dump()}
        )
        assert {key: migrated[key] for key in record} == record
        assert site.needs_upgrade == (record["standing"] == "enrolled")
    assert not any(repository.mark_key_used(key) for (key,) in keys)


def test_failed_migration_leaves_version_1_unchanged(version_1_directory):
    path = version_1_directory.database_file
    # The jobs are inserted last, after the old tables have been dropped.
    execute_sql(path, "UPDATE parts SET record = replace(record, '\"nonce\"', '\"other\"') WHERE round = 3")
    before = dump_database(path)
    with pytest.raises(StorageError, match="NOT NULL"):
        CoordinatorContext(version_1_directory)
    assert dump_database(path) == before


def test_concurrent_processes_migrate_once(version_1_directory):
    script = (
        "import sys, pathlib, alembic.command; from attune_server.storage.database import Database;"
        "print(flush=True); input();"
        "Database(pathlib.Path(sys.argv[1]), lambda: print('migrating'))"
    )
    command = [sys.executable, "-c", script, version_1_directory.database_file]
    processes = [subprocess.Popen(command, stdin=-1, stdout=-1, text=True) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sorted(outputs) == ["", "", "migrating\n"]
    assert len(CoordinatorContext(version_1_directory).repository.list_rounds()) == 3


def test_migration_is_refused_while_earlier_daemon_runs(version_1_directory):
    version_1_directory.run.mkdir(exist_ok=True)
    with (
        FileLock(version_1_directory.run / "daemon.lock"),
        pytest.raises(StateError, match="earlier release"),
    ):
        CoordinatorContext(version_1_directory)
    assert execute_sql(version_1_directory.database_file, "PRAGMA user_version") == [(1,)]


def test_open_rejects_newer_corrupt_or_missing_database(tmp_path):
    path = tmp_path / "attune.db"
    with pytest.raises(StorageError, match="unable to open"):
        Database(path)
    execute_sql(path, f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    with pytest.raises(StorageError, match="Upgrade Attune"):
        Database(path)
    path.write_bytes(b"x" * 4096)
    with pytest.raises(StorageError, match="not a database"):
        Database(path)


def test_emitted_sql_is_supported_by_sqlite_3_26(version_1_directory, tmp_path, monkeypatch):
    statements, connect = [], sqlite3.connect

    def connect_with_trace(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    # SQLAlchemy selects its syntax by this version.
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 26, 0))
    repository = CoordinatorContext(version_1_directory).repository
    job, round_ = repository.find_active_job("east"), repository.list_open_rounds()[0]
    for record in (SITE, job, job.replace(round=4), round_, round_.replace(id=4)):
        repository.save(record)
    assert repository.mark_key_used("new")
    assert repository.increment_sequence("east") == 1
    assert (repository.count_open_jobs(), repository.find_latest_job("east").round) == (3, 4)
    assert len(repository.list_jobs(repository.get_round().id)) == 1
    assert repository.find_site_by_node_key(repository.list_enrolled_sites()[0].node_key)
    repository.mark_restored()
    repository.database.check_integrity()
    repository.database.copy_to(tmp_path / "copy.db")

    assert {"CREATE", "DROP", "INSERT", "UPDATE", "SELECT"} <= {text.split()[0] for text in statements}
    assert [text for text in statements if UNSUPPORTED_SQL.search(text)] == []


def test_save_replaces_record_and_keeps_time_instant(repository):
    repository.save(SITE)
    repository.save(SITE.replace(software="2"))
    assert repository.list_sites() == [SITE.replace(software="2")] == [repository.find_site("NORTH")]


def test_failed_transaction_rolls_back_nested_writes(repository):
    def write_and_fail():
        with repository.transaction():
            repository.save(SITE)
            repository.mark_key_used("key")
            repository.get_round(1)

    with pytest.raises(ArgumentError):
        write_and_fail()
    assert (repository.list_sites(), repository.mark_key_used("key")) == ([], True)


def test_increment_sequence_is_atomic_across_threads(repository):
    repository.database.enable_wal()
    repository.save(SITE)
    with ThreadPoolExecutor(8) as executor:
        assert sorted(executor.map(repository.increment_sequence, ["North"] * 40)) == list(range(1, 41))


@pytest.mark.parametrize(
    ("file_system", "expected_mode"),
    [("xfs", "wal"), ("nfs4", "delete"), ("cifs", "delete"), ("lustre", "delete"), ("fuse.sshfs", "delete")],
)
def test_wal_is_used_only_on_local_file_system(version_1_directory, monkeypatch, file_system, expected_mode):
    path = version_1_directory.database_file
    mounts = {"/": "ext4", str(path.parent): file_system, str(path.parent)[:-1]: "ext4"}
    partitions = [SimpleNamespace(mountpoint=name, fstype=fstype) for name, fstype in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    assert execute_sql(path, "PRAGMA journal_mode") == [("wal",)]
    with closing(Database(path)) as database:
        assert execute_sql(path, "PRAGMA journal_mode") == [(expected_mode,)]
        database.enable_wal()
        assert len(Repository(database).list_rounds()) == 3
    assert execute_sql(path, "PRAGMA journal_mode") == [(expected_mode,)]
