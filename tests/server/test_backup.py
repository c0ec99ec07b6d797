from zipfile import ZipFile

import pytest

from attune.errors import ArgumentError, StorageError
from attune_server.backup import restore_backup
from attune_server.rounds import model_catalog
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage.entities import State

pytestmark = pytest.mark.usefixtures("accept_all_models")


@pytest.fixture
def site(federation):
    """A site whose job is at `delivering`."""
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.DELIVERING)
    return site


def test_open_round_resumes_after_restore(federation, site):
    backup_file = federation.back_up()
    federation.restore(backup_file)
    paths = [backup_file, *federation.context.directory.root.rglob("*")]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []
    federation.run_job(site)
    assert model_catalog.get_model(federation.context, "north").kind == "delivered"
    assert federation.context.audit_log.verify()


def test_backup_and_restore_overwrite_nothing(federation):
    backup_file = federation.back_up()
    with pytest.raises(ArgumentError, match="already exists"):
        federation.back_up()
    with pytest.raises(ArgumentError, match="not an empty directory"):
        restore_backup(backup_file, federation.context.directory)


def test_restore_of_damaged_archive_leaves_nothing(federation, site, tmp_path):
    content, damaged_file = federation.back_up().read_bytes(), tmp_path / "damaged.zip"
    with ZipFile(damaged_file, "w") as other_archive:
        other_archive.writestr("notes.txt", "")
    middle = len(content) // 2
    bit_flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    for damaged_content in (b"notes", damaged_file.read_bytes(), content[:middle], bit_flipped):
        damaged_file.write_bytes(damaged_content)
        with pytest.raises(StorageError, match="not a complete backup"):
            restore_backup(damaged_file, CoordinatorDirectory(tmp_path / "new"))
        assert not (tmp_path / "new").exists()
