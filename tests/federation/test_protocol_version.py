"""Protocol versions, sequence numbers, and the signed messages that version 0.1.0 wrote."""

import json
import pickle
import tarfile
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from attune.federation.protocol.enrollment import (
    HelloResponse,
    KeyRegistrationRequest,
    build_key_rotation_payload,
)
from attune.federation.protocol.envelope import (
    SIGNATURE_BYTES,
    SignedEnvelope,
    read_message_version,
    sign_message,
    verify_message,
)
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.messages import JobRequest, JobStatusResponse
from attune.federation.protocol.sequence import SequenceNumber, synchronize_sequence
from attune.federation.protocol.site_messages import Evaluation
from attune.federation.protocol.version import (
    PROTOCOL_VERSION,
    ProtocolVersionError,
    make_version_headers,
    read_header_version,
)
from attune.federation.security.keys import PrivateKeys, verify_signature

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
V1_SAMPLES = json.loads((FIXTURES / "messages.json").read_text())
MESSAGE_CLASSES = {
    "Application": KeyRegistrationRequest,
    "Evaluation": Evaluation,
    "Hello": HelloResponse,
    "Order": JobRequest,
    "Report": JobStatusResponse,
}


@pytest.fixture(scope="module")
def v1_envelopes():
    with tarfile.open(FIXTURES / "federation.tar.xz") as archive:
        files = {
            member.name: archive.extractfile(member).read()
            for member in archive
            if member.isfile() and member.name.startswith("messages/")
        }
    return {
        name: SignedEnvelope(files[f"messages/{name}.message"], files[f"messages/{name}.attachment"])
        for name in V1_SAMPLES
    }


def read_body(envelope):
    return json.loads(envelope.signed_body[SIGNATURE_BYTES:])


@pytest.mark.parametrize("name", V1_SAMPLES)
def test_v1_message_signature_verifies_and_reports_version_1(v1_envelopes, name):
    sample, envelope = V1_SAMPLES[name], v1_envelopes[name]
    message_class = MESSAGE_CLASSES[sample["type"]]
    assert envelope.message_digest == sample["receipt"]
    with pytest.raises(ProtocolVersionError) as version_error:
        verify_message(message_class, envelope, sample["public_key"])
    assert version_error.value.peer_version == 1
    with pytest.raises(JobError) as signature_error:
        verify_message(message_class, envelope, PrivateKeys().derive_public_keys().signing)
    assert signature_error.value.code is ErrorCode.BAD_SIGNATURE


@pytest.mark.parametrize("name", V1_SAMPLES)
def test_message_keeps_v1_keys_on_wire_and_in_audit_entries(v1_envelopes, name):
    message_class, v1_body = MESSAGE_CLASSES[V1_SAMPLES[name]["type"]], read_body(v1_envelopes[name])
    message = message_class.model_validate(v1_body | ({"sequence": 1} if message_class is JobRequest else {}))
    assert v1_body.keys() <= to_jsonable_python(message).keys()
    assert v1_body.keys() <= read_body(sign_message(message, PrivateKeys().signing)).keys()


def test_v1_key_rotation_proof_verifies(v1_envelopes):
    request = KeyRegistrationRequest.model_validate(read_body(v1_envelopes["application-rotate"]))
    payload = build_key_rotation_payload(request.federation, request.site, request.keys)
    assert verify_signature(
        V1_SAMPLES["application-join"]["public_key"], bytes.fromhex(request.proof), payload
    )


def test_read_message_version_ignores_other_fields():
    assert read_message_version(SignedEnvelope(bytes(64) + b'{"phase": [1], "version": 7}')) == 7


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{}", b'{"version": "2"}', b'{"version": 0}', b'{"version": true}']
)
def test_read_message_version_rejects_invalid_version(body):
    with pytest.raises(JobError) as raised:
        read_message_version(SignedEnvelope(bytes(64) + body))
    assert raised.value.code is ErrorCode.MALFORMED


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (make_version_headers(), PROTOCOL_VERSION),
        ({}, 1),
        ({"Attune-Protocol-Version": "3"}, 3),
        ({"attune-protocol-version": "9" * 5000}, 1),
    ],
)
def test_read_header_version_defaults_to_1(headers, expected):
    assert read_header_version(httpx.Headers(headers)) == expected


@pytest.mark.parametrize(("offset", "outdated"), [(-1, "site north"), (1, "the coordinator")])
def test_version_error_names_side_to_upgrade(offset, outdated):
    error = pickle.loads(pickle.dumps(ProtocolVersionError(PROTOCOL_VERSION + offset)))
    assert f"Upgrade Attune at {outdated}." in error.format_message("site north", "the coordinator")


@given(last_sent=st.integers(0, 2**52), last_accepted=st.integers(0, 2**52 - 1))
def test_synchronize_sequence_yields_valid_unused_number(last_sent, last_accepted):
    next_sequence = synchronize_sequence(last_sent, last_accepted) + 1
    assert TypeAdapter(SequenceNumber).validate_python(next_sequence) > max(last_sent, last_accepted)


def test_synchronize_sequence_skips_undelivered_requests_after_restore():
    assert synchronize_sequence(last_sent=5, last_accepted=5) == 5
    assert synchronize_sequence(last_sent=5, last_accepted=90) > 90 + 100_000
