import grp
import os

import pytest

from attune.errors import ConfigError
from attune.utils.atomic_io import create_directory_atomically, write_atomically
from attune.utils.csv_writer import write_csv
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file


@pytest.fixture(params=[0o000, 0o022, 0o077], ids=oct)
def umask(request):
    original = os.umask(request.param)
    yield
    os.umask(original)


@pytest.fixture
def group():
    """A group that this user may assign, other than the primary one if there is any."""
    candidates = [entry for entry in grp.getgrall() if os.geteuid() == 0 or entry.gr_gid in os.getgroups()]
    return max(
        candidates or [grp.getgrgid(os.getegid())],
        key=lambda entry: (entry.gr_gid != os.getegid(), -entry.gr_gid),
    )


def write_outputs(root):
    write_csv(root / "new" / "nested" / "predictions.csv", ["id"], [["sub-01"]])
    with create_directory_atomically(root / "other" / "why") as directory:
        (directory / "sub-01").mkdir()
        (directory / "sub-01" / "map.nii.gz").write_bytes(b"voxels")


def get_modes(root):
    return {(path.is_dir(), path.stat().st_mode & 0o777) for path in root.rglob("*")}


@pytest.mark.usefixtures("umask")
def test_outputs_are_owner_only_under_any_umask(tmp_path):
    tmp_path.chmod(0o755)
    write_outputs(tmp_path)
    assert get_modes(tmp_path) == {(True, 0o700), (False, 0o600)}
    assert tmp_path.stat().st_mode & 0o777 == 0o755


@pytest.mark.usefixtures("umask")
@pytest.mark.parametrize("attribute", ["gr_name", "gr_gid"])
def test_output_group_gets_read_access(tmp_path, monkeypatch, group, attribute):
    monkeypatch.setenv("ATTUNE_OUTPUT_GROUP", str(getattr(group, attribute)))
    write_outputs(tmp_path)
    assert get_modes(tmp_path) == {(True, 0o750), (False, 0o640)}
    assert {path.stat().st_gid for path in tmp_path.rglob("*")} == {group.gr_gid}


def test_private_files_ignore_output_group(tmp_path, monkeypatch, group):
    monkeypatch.setenv("ATTUNE_OUTPUT_GROUP", group.gr_name)
    write_atomically(tmp_path / "home" / "keys.json", "{}", private=True)
    with create_directory_atomically(tmp_path / "restored", private=True) as directory:
        (directory / "keys.json").touch()
    assert get_modes(tmp_path) == {(True, 0o700), (False, 0o600)}


def test_unknown_output_group_is_rejected_before_computation(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTUNE_OUTPUT_GROUP", "no-such-group")
    with pytest.raises(ConfigError, match=r"ATTUNE_OUTPUT_GROUP.*'no-such-group'"):
        check_output_file(tmp_path / "model.attune", FileKind.MODEL)


def test_output_directory_does_not_change_mode_of_link_target(tmp_path):
    scan = tmp_path / "scan.nii"
    scan.touch()
    scan.chmod(0o644)
    with create_directory_atomically(tmp_path / "output") as directory:
        (directory / "link.nii").symlink_to(scan)
    assert scan.stat().st_mode & 0o777 == 0o644
