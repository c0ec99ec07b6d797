"""Erasure of a participant, and retention limits."""

import os
import shutil

import pandas as pd
import pytest

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune.errors import ArgumentError, DataError
from attune.federation.protocol.error_codes import ErrorCode
from attune.imaging.dataset.builder import open_cohort
from attune.service.control_rpc import serve_control
from attune.training.runtime import create_runtime
from attune.utils.hashing import compute_sha256
from attune_server.storage.entities import State
from attune_site.config import load_site_config
from attune_site.erasure.output_erasure import OutputEraser
from attune_site.erasure.participant import erase_participant
from attune_site.erasure.retention import apply_retention
from attune_site.inference.directory_watcher import DirectoryWatcher, prepare_output_directory
from attune_site.model_registry import ModelRegistry
from attune_site.privacy.tombstones import guard_scan_access, load_tombstones, lock_scan_data
from tests.support.in_process_site import deliver_model, run_site_command
from tests.support.simulated_study import RECIPE

pytestmark = pytest.mark.usefixtures("accept_all_models")


def copy_with_canary(source, destination, canary_id, scan_count=None):
    """Copy scans to a flat directory, in which the first participant has the id `canary_id`."""
    destination.mkdir()
    table = pd.read_csv(source / "participants.tsv", sep="\t")[:scan_count]
    for index, participant_id in enumerate(table["participant_id"]):
        path = next(source.rglob(f"{participant_id}_*.nii.gz"))
        shutil.copy(path, destination / f"{participant_id if index else canary_id}_T1w.nii.gz")
    table.loc[0, "participant_id"] = canary_id
    table.to_csv(destination / "participants.tsv", sep="\t", index=False)
    return destination


@pytest.fixture
def data(study, tmp_path):
    return copy_with_canary(study.north, tmp_path / "data", "sub-CANARY")


@pytest.fixture
def site(federation, data):
    """A site whose control socket is open, as while its daemon runs."""
    site = federation.add_site(data=data, preprocessed=True)
    site.home.run.mkdir()
    with serve_control(site.home.root, site.control.bind_methods()):
        yield site


def find_files_containing(canaries, *directories):
    files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    return {
        path for path in files if any(canary in os.fsencode(path) + path.read_bytes() for canary in canaries)
    }


def test_no_file_contains_participant_after_erasure(federation, site, study, data, tmp_path):
    home, outputs = site.home, tmp_path / "outputs"
    inbox = copy_with_canary(study.south, tmp_path / "inbox", "sub-CANARY", scan_count=2)
    deliver_model(federation, site)
    for arguments in (
        ["predict", data, "--out", outputs / "all.csv"],
        ["explain", inbox, "--out", outputs / "why"],
    ):
        assert run_site_command(home, *arguments).exit_code == 0
    prepare_output_directory(inbox, outputs / "watch")
    watcher = DirectoryWatcher(
        home, load_site_config(home), inbox, outputs / "watch", DataOptions(), create_runtime("cpu"), 0
    )
    watcher.poll_directory()
    watch_table = watcher.poll_directory()
    federation.start_round()
    federation.run_job(site, until=State.DELIVERING)

    pseudonym, canaries = load_tombstones(home).hash_id("canary").encode(), [b"CANARY", b"canary"]
    for directory in (data, inbox):
        path = directory / "sub-CANARY_T1w.nii.gz"
        (item,) = open_cohort(path, RECIPE, DataOptions(preprocessed=True)).scans
        canaries += [
            item.digest.encode(),
            item.volume_path.read_bytes(),
            compute_sha256(path.read_bytes()).encode(),
        ]
    assert all(find_files_containing([canary], home.root, outputs) for canary in canaries[2:4] + canaries[5:])
    (data / "sub-CANARY_T1w.nii.gz").unlink()
    other_rows = [
        line for line in (outputs / "all.csv").read_bytes().splitlines(True) if b"CANARY" not in line
    ]
    response = erase_participant(home, "canary")
    assert watcher.poll_directory() is watcher.poll_directory() is None

    assert find_files_containing(canaries, home.root, outputs) == set()
    assert find_files_containing([pseudonym], home.root, outputs) == {home.tombstones_file}
    assert (response.ended_round, response.remaining_files, response.pages) == (2, (), 2)
    assert (outputs / "all.csv").read_bytes() == b"".join(other_rows)
    assert len(pd.read_csv(watch_table)) == len(list((outputs / "why").glob("*/*.html"))) == 1
    assert len(list(home.cache_directory.rglob("*.npy"))) == 31
    assert "Erased a participant" in run_site_command(home, "audit", "show").stdout  # which verifies the log


def test_erased_participant_is_not_read_again(federation, data, tmp_path):
    """No daemon is running."""
    site = federation.add_site(data=data, preprocessed=True)
    assert "Check its spelling" in run_site_command(site.home, "erase", "sub-CANARY").stdout
    deliver_model(federation, site)
    result = run_site_command(site.home, "predict", "--out", tmp_path / "out.csv")
    assert "Erased participants" in result.stderr
    assert site.job_state.summary.scans == len(pd.read_csv(tmp_path / "out.csv")) == 31
    assert find_files_containing([b"CANARY"], site.home.root) == set()

    run_site_command(site.home, "erase", "sub-CANARY", "--readmit")
    run_site_command(site.home, "predict", "--out", tmp_path / "out.csv")
    assert len(pd.read_csv(tmp_path / "out.csv")) == 32


def test_lost_tombstones_block_scan_access_until_each_is_restored(federation):
    home = federation.add_site().home
    for participant_id in ("sub-1", "sub-2"):
        erase_participant(home, participant_id)
    home.tombstones_file.write_text("{")
    for count, participant_id in enumerate(("sub-1", "sub-2")):
        assert f"has {count} of 2" in str(run_site_command(home, "check").exception)
        erase_participant(home, participant_id)
    assert run_site_command(home, "check").exit_code == 0


@pytest.mark.parametrize(
    ("participant_id", "code"), [("sub-CANARY", ErrorCode.DECLINED), ("sub-other", None)]
)
def test_unsent_update_with_participant_is_never_sent(federation, site, participant_id, code):
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    site.run_pending_step()
    erase_participant(site.home, participant_id)
    is_sent = any(response.attachment for _, response in federation.run_job(site))
    assert (federation.get_job(site).code, is_sent) == (code, code is None)


def test_erasure_waits_for_readers(federation):
    home = federation.add_site().home
    with guard_scan_access(home), guard_scan_access(home), pytest.raises(BlockingIOError):
        lock_scan_data(home, exclusive=True, blocking=False).__enter__()


def test_erasure_refuses_results_that_are_source_data(federation, study):
    home = federation.add_site().home
    with pytest.raises(ArgumentError, match="--results"):
        erase_participant(home, "sub-1", [study.north])
    assert not home.tombstones_file.exists()


def test_table_keeps_other_rows_exactly(tmp_path):
    """The table was saved by a spreadsheet program."""
    path, kept = (
        tmp_path / "table.csv",
        ['\ufeff"participant_id";reason\r\n', 'sub-10;"a\r\nsub-1;b"\r\n', "sub-1a;\r\n"],
    )
    path.write_bytes("".join([*kept[:2], 'SUB-1;"two\r\nlines"\r\n', kept[2]]).encode())
    path.chmod(0o640)
    eraser = OutputEraser("1", "pseudonym")
    eraser.erase_output(path)
    assert (path.read_bytes().decode(), path.stat().st_mode & 0o777) == ("".join(kept), 0o640)
    assert (eraser.row_count, eraser.remaining_files) == (1, [path])


def test_erasure_removes_failure_detail_that_names_participant(federation, site):
    federation.start_round()
    federation.run_exchange(site)
    site.store.fail_job(site.job_state.job, DataError("Cannot use sub-CANARY."))
    erase_participant(site.home, "sub-CANARY")
    assert find_files_containing([b"CANARY"], site.home.root) == set()


def test_retention_removes_only_old_unused_files(federation, study):
    site = federation.add_site()
    home, base = site.home, Bundle.load(study.model)
    kept_ids = {deliver_model(federation, site), deliver_model(federation, site), base.id}
    unused = base.with_manifest(salt="unused")
    unused.save(home.models_directory / f"{unused.id}.attune")
    files = {path for path in home.root.rglob("*") if path.is_file()}
    apply_retention(home, site.store)
    assert all(path.exists() for path in files)

    for path in home.root.rglob("*"):
        os.utime(path, (0, 0))
    apply_retention(home, site.store)
    assert {path.stem for path in home.models_directory.glob("*.attune")} == kept_ids
    assert not [*home.cache_directory.rglob("*.npy"), *home.jobs_directory.iterdir()]
    assert ModelRegistry(home).roll_back(None) in kept_ids
