from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.errors import StorageError
from attune.federation.security.audit_log import AuditLog
from attune.federation.security.keys import PrivateKeys

KEY = PrivateKeys().audit


def create_log(directory, key=KEY):
    log = AuditLog(directory, key)
    log.initialize()
    for number in range(4):
        log.append("sent", number=number, text='a "quoted"\nline,"signature":"00"}')
    return log


def test_read_entries_preserves_order_and_details(tmp_path):
    entries = list(create_log(tmp_path).read_entries())
    assert [entry.details.get("number") for entry in entries] == [None, 0, 1, 2, 3]
    assert entries[1].details["text"] == 'a "quoted"\nline,"signature":"00"}'


@pytest.fixture(scope="module")
def shared_log(tmp_path_factory):
    log = create_log(tmp_path_factory.mktemp("audit"))
    return log, log.path.read_bytes()


@given(index=st.integers(0, 10**6), bit_mask=st.integers(1, 255))
def test_verify_detects_any_changed_byte(shared_log, index, bit_mask):
    log, original = shared_log
    content = bytearray(original)
    content[index % len(content)] ^= bit_mask
    log.path.write_bytes(content)
    with pytest.raises(StorageError):
        log.verify()


@pytest.mark.parametrize("kept_indices", [[0, 1, 3, 4], [0, 2, 1, 3, 4], [1, 2, 3, 4], [0, 1, 2, 3], []])
@pytest.mark.parametrize("head_removed", [False, True])
def test_verify_detects_removed_entries_even_after_append(tmp_path, kept_indices, head_removed):
    log = create_log(tmp_path)
    lines = log.path.read_bytes().splitlines(keepends=True)
    log.path.write_bytes(b"".join(lines[index] for index in kept_indices))
    if head_removed:
        (tmp_path / "audit.head").unlink()
    for _ in range(2):
        with pytest.raises(StorageError, match="removed"):
            log.verify()
        log.append("later")


def test_verify_rejects_log_signed_with_another_key(tmp_path):
    create_log(tmp_path, PrivateKeys().audit)
    with pytest.raises(StorageError, match="signature"):
        AuditLog(tmp_path, KEY).verify()


def test_append_recovers_from_partial_write(tmp_path):
    log = create_log(tmp_path)
    head = (tmp_path / "audit.head").read_bytes()
    log.append("written, but the head was not")
    (tmp_path / "audit.head").write_bytes(head)
    log.path.write_bytes(log.path.read_bytes() + b'{"version":1,"num')
    assert log.verify() == 6
    log.append("next")
    assert log.verify() == 7


def test_concurrent_appends_form_one_chain(tmp_path):
    log = create_log(tmp_path)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: AuditLog(tmp_path, KEY).append("sent", n=n), range(12)))
    assert log.verify() == 17


@pytest.mark.parametrize("is_head_stale", [False, True])
def test_redact_removes_details_and_keeps_log_valid(tmp_path, is_head_stale):
    def remove_text(entry):
        return {"number": entry.details["number"]} if entry.event == "sent" else None

    log = create_log(tmp_path)
    head = (tmp_path / "audit.head").read_bytes()
    assert log.redact(remove_text) == 4
    if is_head_stale:  # a crash between the two writes
        (tmp_path / "audit.head").write_bytes(head)
    assert (log.verify(), log.redact(remove_text)) == (5, 0)
    assert not any(b"quoted" in path.read_bytes() for path in tmp_path.iterdir())
    log.append("erased")
    assert [bool(entry.redacted) for entry in log.read_entries()] == [False, *[True] * 4, False]


def test_redact_does_not_sign_modified_entry(tmp_path):
    log = create_log(tmp_path)
    log.path.write_bytes(log.path.read_bytes().replace(b'{"number":1,', b'{"number":7,'))
    log.redact(lambda entry: {})
    with pytest.raises(StorageError, match="line 3 was changed"):
        log.verify()
