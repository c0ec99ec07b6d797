import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.bundle.serialization import serialize_weights
from attune.federation.protocol.envelope import (
    Message,
    SignedEnvelope,
    parse_unverified_message,
    sign_message,
    verify_message,
)
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.weight_validation import validate_weights
from attune.federation.security.keys import PrivateKeys

KEYS = PrivateKeys()
PUBLIC_KEY = KEYS.derive_public_keys().signing


class Note(Message):
    MESSAGE_TYPE = "Note"

    text: str


class Memo(Message):
    MESSAGE_TYPE = "Memo"

    text: str


def get_rejection_code(action, *arguments):
    with pytest.raises(JobError) as raised:
        action(*arguments)
    return raised.value.code


@given(st.text(st.characters(codec="utf-8")), st.binary())
def test_verify_message_returns_signed_content(text, attachment):
    assert (
        verify_message(Note, sign_message(Note(text=text), KEYS.signing, attachment), PUBLIC_KEY).text == text
    )


@given(st.integers(0, 10**6), st.integers(1, 255))
def test_verify_message_rejects_any_changed_byte(index, bit_mask):
    envelope = sign_message(Note(text="hello"), KEYS.signing, b"weights")
    content = bytearray(envelope.signed_body + envelope.attachment)
    content[index % len(content)] ^= bit_mask
    changed = SignedEnvelope(bytes(content[:-7]), bytes(content[-7:]))
    assert get_rejection_code(verify_message, Note, changed, PUBLIC_KEY) is ErrorCode.BAD_SIGNATURE


def test_verify_message_rejects_other_key_or_message_type():
    assert (
        get_rejection_code(
            verify_message, Note, sign_message(Note(text=""), PrivateKeys().signing), PUBLIC_KEY
        )
        is ErrorCode.BAD_SIGNATURE
    )
    assert (
        get_rejection_code(verify_message, Note, sign_message(Memo(text=""), KEYS.signing), PUBLIC_KEY)
        is ErrorCode.BAD_SIGNATURE
    )


def test_parse_rejects_oversize_or_malformed_body():
    assert (
        get_rejection_code(parse_unverified_message, Note, sign_message(Note(text="x" * 2**20), KEYS.signing))
        is ErrorCode.OVERSIZE
    )
    assert (
        get_rejection_code(parse_unverified_message, Note, SignedEnvelope(bytes(64) + b"[" * 100_000))
        is ErrorCode.MALFORMED
    )


def test_private_keys_are_saved_as_0600_and_omitted_from_repr(tmp_path):
    KEYS.save(tmp_path / "keys.json")
    assert PrivateKeys.load(tmp_path / "keys.json") == KEYS
    assert (tmp_path / "keys.json").stat().st_mode & 0o777 == 0o600
    assert not any(secret in repr(KEYS) for secret in (KEYS.signing, KEYS.audit, KEYS.node))


def test_signature_does_not_depend_on_class_name():
    class RenamedNote(Message):
        MESSAGE_TYPE = "Note"

        text: str

    envelope = sign_message(Note(text="hello"), KEYS.signing, b"weights")
    assert sign_message(RenamedNote(text="hello"), KEYS.signing, b"weights") == envelope
    assert verify_message(RenamedNote, envelope, PUBLIC_KEY).text == "hello"


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (serialize_weights({"w": ONES.T}), ErrorCode.WRONG_TENSORS),
        (serialize_weights({"w": ONES.astype(np.float64)}), ErrorCode.WRONG_TENSORS),
        (serialize_weights({"w": ONES, "scan": ONES}), ErrorCode.WRONG_TENSORS),
        (serialize_weights({}), ErrorCode.WRONG_TENSORS),
        (serialize_weights({"w": ONES * np.inf}), ErrorCode.NOT_FINITE),
        (serialize_weights({"w": ONES})[:-1], ErrorCode.MALFORMED),
    ],
    ids=["shape", "type", "extra", "missing", "infinite", "truncated"],
)
def test_validate_weights_rejects_mismatch(content, code):
    assert get_rejection_code(validate_weights, content, {"w": ONES}) is code


def test_verify_message_rejects_replaced_attachment():
    signed_body = sign_message(Note(text=""), KEYS.signing, b"weights").signed_body
    envelope = SignedEnvelope(signed_body, b"other weights")
    assert get_rejection_code(verify_message, Note, envelope, PUBLIC_KEY) is ErrorCode.BAD_SIGNATURE
