"""Checksums of stored model files, and protection of existing files from `--out`."""

from zipfile import ZipFile

import pytest

from attune.errors import ArgumentError, StorageError
from attune_server.backup import create_backup, restore_backup
from attune_server.rounds.html_report import write_report
from attune_server.rounds.model_catalog import export_model
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage.entities import State
from attune_server.storage.model_files import CorruptFileError
from tests.server.corruption import zero_second_half

# The files of north's latest model in `version_1_directory`.
FILE_PATTERNS = ["models/*.attune", "rounds/2/north/encoder.safetensors", "rounds/2/north/head.safetensors"]


@pytest.mark.parametrize("pattern", FILE_PATTERNS)
def test_export_and_backup_reject_corrupt_file(context, tmp_path, pattern):
    (path,) = context.directory.root.glob(pattern)
    zero_second_half(path)
    with pytest.raises(CorruptFileError, match=f"{path.name} is corrupt"):
        export_model(context, "north", tmp_path / "output")
    with pytest.raises(CorruptFileError, match=f"{path.name} is corrupt"):
        create_backup(context, tmp_path / "output")
    assert not (tmp_path / "output").exists()
    path.unlink()
    create_backup(context, tmp_path / "output")
    assert ZipFile(tmp_path / "output").namelist()[0] == "attune.db"


@pytest.mark.parametrize("pattern", [*FILE_PATTERNS, "attune.db"])
def test_restore_rejects_corrupt_member_with_valid_crc(context, tmp_path, pattern):
    create_backup(context, tmp_path / "intact.zip")
    with ZipFile(tmp_path / "intact.zip") as intact, ZipFile(tmp_path / "corrupt.zip", "w") as corrupt:
        intact.extractall(tmp_path / "members")
        (path,) = (tmp_path / "members").glob(pattern)
        zero_second_half(path)
        for name in intact.namelist():
            corrupt.write(tmp_path / "members" / name, name)
    with pytest.raises(StorageError, match=r"corrupt|malformed"):
        restore_backup(tmp_path / "corrupt.zip", CoordinatorDirectory(tmp_path / "new"))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("pattern", ["models/*.attune", "rounds/1/north/encoder.safetensors"])
def test_refit_rejects_corrupt_file(federation, pattern):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.REFITTING)
    zero_second_half(*federation.context.directory.root.glob(pattern))
    federation.run_refit()
    assert (federation.get_job(site).state, federation.get_job(site).code) == ("failed", "corrupt_file")


def test_export_and_report_replace_only_their_own_kind_of_output(context, tmp_path):
    table, backup, model, page = (tmp_path / name for name in ("table.csv", "backup.zip", "model", "page"))
    table.write_text("participant_id,diagnosis\n1,AD\n")
    create_backup(context, backup)
    for _ in range(2):
        export_model(context, context.repository.get_round().base, model)
        write_report(context, 1, page)
    directory = context.directory
    protected = [table, backup, directory.database_file, directory.keys_file]
    protected += [path for pattern in FILE_PATTERNS for path in directory.root.glob(pattern)]
    contents = [path.read_bytes() for path in (*protected, model, page)]
    for path in (*protected, page):
        with pytest.raises(ArgumentError, match="output path"):
            export_model(context, "north", path)
    for path in (*protected, model):
        with pytest.raises(ArgumentError, match="output path"):
            write_report(context, 1, path)
    assert [path.read_bytes() for path in (*protected, model, page)] == contents
