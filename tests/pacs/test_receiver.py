"""The receiver, with DCMTK's storescu as the sender."""

import errno
import os
import socket
import struct
import tracemalloc

import numpy as np
import pytest
from pydantic import ValidationError
from pydicom import dcmread, uid
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from attune.imaging.volume import Volume
from attune_site.pacs.study_store import StudyStore
from attune_site.pacs_settings import PacsSettings
from attune_site.privacy.tombstones import add_tombstone
from tests.support.pacs_peers import run_storescu
from tests.support.pacs_site import list_rows, write_study
from tests.support.process_cluster import wait_until

SLICES = Volume(np.arange(8 * 8 * 3).reshape(8, 8, 3), np.eye(4))
SIEMENS_PRIVATE_CLASS = "1.3.12.2.1107.5.9.1"


def list_stored_files(home):
    """Return the instances, complete or not."""
    files = StudyStore(home).root.rglob("*")
    return [file for file in files if file.is_file() and file.stat().st_size and file.suffix != ".json"]


def associate(port, sop_class=uid.MRImageStorage):
    entity = AE("ORTHANC")
    entity.add_requested_context(Verification)
    entity.add_requested_context(sop_class, uid.ImplicitVRLittleEndian)
    return entity.associate("127.0.0.1", port, ae_title="ATTUNE")


def test_instances_are_stored_once_privately_and_unchanged(start_receiver, tmp_path):
    home, port = start_receiver()
    files = write_study(SLICES, tmp_path / "in", PatientID="../..\\x", AccessionNumber="/etc/x")
    assert run_storescu(port, files + files).returncode == 0
    stored = list_stored_files(home)
    assert sorted(dcmread(file).PixelData for file in stored) == sorted(dcmread(f).PixelData for f in files)
    assert not [path for path in StudyStore(home).root.rglob("[!.]*") if path.stat().st_mode & 0o077]
    assert [(row.patient_id, row.accession_number, row.status) for row in list_rows(home)] == [
        ("../..\\x", "/etc/x", "waiting")
    ]


def test_instance_is_synced_before_it_is_acknowledged(start_receiver, tmp_path, monkeypatch):
    home, port = start_receiver()
    synced_inodes, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced_inodes.add(os.fstat(fd).st_ino)))
    association = associate(port)
    assert association.send_c_store(write_study(SLICES, tmp_path / "in")[0]).Status == 0
    (file,) = list_stored_files(home)
    paths = [file, *file.parents[:4], StudyStore(home).root / "queues" / "scoring"]
    assert {path.stat().st_ino for path in paths} <= synced_inodes
    association.release()


@pytest.mark.parametrize(
    ("titles", "expected_reason"),
    [
        ({"calling_title": "OTHER"}, "Calling AE Title Not Recognized"),
        ({"calling_title": "REMOTE"}, "Calling AE Title Not Recognized"),
        ({"called_title": "OTHER"}, "Called AE Title Not Recognized"),
        ({"calling_title": "SUBNET"}, None),
        ({"calling_title": "NAMED"}, None),
    ],
)
def test_only_listed_callers_are_accepted(start_receiver, tmp_path, titles, expected_reason):
    home, port = start_receiver(pacs_callers=["REMOTE@127.0.0.2", "SUBNET@127.0.0.0/24", "NAMED@localhost"])
    result = run_storescu(port, write_study(SLICES, tmp_path / "in"), **titles)
    assert len(list_stored_files(home)) == (0 if expected_reason else 3)
    if expected_reason:
        assert "Rejected Permanent" in result.stdout
        assert expected_reason in result.stdout


def test_association_limit_is_a_transient_rejection(start_receiver, tmp_path):
    _, port = start_receiver(pacs_max_associations=1)
    files = write_study(SLICES, tmp_path / "in")
    with socket.create_connection(("127.0.0.1", port)):  # does not count until it identifies itself
        association = associate(port)
        assert association.send_c_echo().Status == 0
        output = run_storescu(port, files).stdout
        association.release()
    assert "Rejected Transient" in output
    assert "Local Limit Exceeded" in output
    assert run_storescu(port, files).returncode == 0


def test_oversize_instance_is_refused_without_being_held_in_memory(start_receiver, tmp_path):
    home, port = start_receiver(pacs_max_instance_bytes=10**7)
    large = write_study(Volume(np.zeros((3000, 3000, 1)), np.eye(4)), tmp_path / "large")
    small = write_study(SLICES, tmp_path / "small", 2)
    tracemalloc.start()
    try:
        output = run_storescu(port, large + small, "--debug", "--no-halt").stdout
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "0xa700: Refused: Out of resources" in output
    assert "pacs_max_instance_bytes" in output
    assert peak_bytes < 5 * 10**6
    assert len(list_stored_files(home)) == len(small)


def test_instance_is_refused_below_the_disk_reserve(start_receiver, tmp_path):
    home, port = start_receiver(pacs_min_free_bytes=10**18)
    output = run_storescu(port, write_study(SLICES, tmp_path / "in"), "--debug").stdout
    assert "0xa700: Refused: Out of resources" in output
    assert not list_stored_files(home)


def test_failed_sync_is_refused_and_a_resend_succeeds(start_receiver, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    home, port = start_receiver()
    files = write_study(SLICES, tmp_path / "in")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "0xa700" in run_storescu(port, files, "--debug").stdout
    assert not list_stored_files(home)
    assert run_storescu(port, files).returncode == 0


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    ("tags", "expected_status"),
    [
        ({"StudyInstanceUID": "../../escape"}, "0xa900"),
        ({"SeriesInstanceUID": ""}, "0xa900"),
        ({"PatientID": "ERASED"}, "0x0124"),
        ({"Manufacturer": "Attune"}, "0x0000"),
        ({"SOPClassUID": uid.BasicTextSRStorage}, "0x0000"),
    ],
)
def test_instances_that_are_not_stored(start_receiver, tmp_path, tags, expected_status):
    home, port = start_receiver()
    add_tombstone(home, "sub-erased")
    output = run_storescu(port, write_study(SLICES, tmp_path / "in", **tags), "--debug").stdout
    assert f": {expected_status}" in output
    assert not list_stored_files(home)
    assert not list_rows(home)


def test_private_vendor_object_does_not_fail_a_transfer(start_receiver, tmp_path):
    home, port = start_receiver()
    association = associate(port, SIEMENS_PRIVATE_CLASS)
    file = write_study(SLICES, tmp_path / "in", SOPClassUID=SIEMENS_PRIVATE_CLASS)[0]
    assert association.send_c_store(file).Status == 0
    association.release()
    assert not list_rows(home)


def test_oversize_pdu_closes_the_connection(start_receiver):
    _, port = start_receiver()
    with socket.create_connection(("127.0.0.1", port), timeout=8) as connection:
        connection.sendall(struct.pack(">BBL", 1, 0, 2**31))
        assert connection.recv(1) == b""


def test_interrupted_instance_leaves_no_file(start_receiver):
    home, port = start_receiver()
    association = associate(port)
    command = struct.pack("<HHLHHHLH", 0, 0x100, 2, 1, 0, 0x800, 2, 0)
    for header, content in ((3, command), (0, bytes(1000))):
        item = struct.pack(">LBB", len(content) + 2, 3, header) + content
        association.dul.socket.send(struct.pack(">BBL", 4, 0, len(item)) + item)
    wait_until(lambda: list_stored_files(home), 20)
    association.abort()
    wait_until(lambda: not list_stored_files(home), 20)


def test_tls_requires_a_trusted_client_certificate(start_receiver, tmp_path, tls_files, tls_settings):
    home, port = start_receiver(**tls_settings)
    files, trust = write_study(SLICES, tmp_path / "in"), ["+cf", tls_files["site"][0]]
    with socket.create_connection(("127.0.0.1", port)):  # a stalled handshake
        for options in ([], ["+tla", *trust], ["+tls", *tls_files["untrusted"][::-1], *trust]):
            assert run_storescu(port, files, *options).returncode != 0
        assert not list_stored_files(home)
        assert run_storescu(port, files, "+tls", *tls_files["pacs"][::-1], *trust).returncode == 0
    assert len(list_stored_files(home)) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pacs": "pacs.example.org:104"}, "AE_TITLE@HOST:PORT"),
        ({"pacs": "A@pacs.example.org"}, "HOST:PORT"),
        ({"pacs_ae_title": "X" * 17}, "1 to 16"),
        ({"pacs_callers": ["MR1"]}, "AE_TITLE@HOST"),
        ({"pacs_callers": ["MR1@10.0.0.0/40"]}, "AE_TITLE@NETWORK"),
        ({"pacs_key": "site.key"}, "pacs_certificate is not set"),
    ],
)
def test_invalid_settings_name_the_expected_form(settings, message):
    with pytest.raises(ValidationError, match=message):
        PacsSettings(**settings)
