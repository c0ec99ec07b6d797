import os
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects

from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.transport.flower.codec import CHUNK_BYTES, decode_envelope, encode_envelope
from attune_server.gateway.limits import CHUNK_BODY_LIMIT


def serialize_and_decode(content, max_bytes):
    message = make_message(Metadata(1, "", 1, 2, "", "", 1.8e9, 60, "query"), content)
    objects = {object_id: item.deflate() for object_id, item in get_all_nested_objects(message).items()}
    return decode_envelope(message.object_id, objects, max_bytes)


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES, 11 * CHUNK_BYTES + 1])
def test_envelope_survives_chunking(size):
    envelope = SignedEnvelope(b"body", np.random.default_rng(0).bytes(size))
    assert serialize_and_decode(encode_envelope(envelope), len(envelope)) == envelope


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ({str(index): ConfigRecord({"bytes": bytes(100)}) for index in range(20)}, ErrorCode.OVERSIZE),
        ({"0": ConfigRecord({"bytes": b""}), "x": ArrayRecord([np.ones(3)])}, ErrorCode.MALFORMED),
        ({"0": ConfigRecord({"bytes": 7})}, ErrorCode.MALFORMED),
        ({"1": ConfigRecord({"bytes": b""})}, ErrorCode.MALFORMED),
    ],
)
def test_decode_rejects_oversized_or_malformed_content(content, code):
    with pytest.raises(JobError) as raised:
        serialize_and_decode(RecordDict(content), 1000)
    assert raised.value.code is code


def test_superlink_keeps_upload_session_beyond_flowers_default(tmp_path):
    script = """
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.date import now
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.superlink.cli.flower_superlink import _parse_superlink_lifespan_config
from attune.federation.transport.flower._compat import create_superlink_app

create_superlink_app(3600)
state = LinkStateFactory(_parse_superlink_lifespan_config().database, MagicMock(), ObjectStoreFactory()).state()
print((state._object_push_sessions[state.start_session(1)].expires_at - now()).total_seconds())
"""
    command = [sys.executable, "-c", "from unittest.mock import MagicMock" + script]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"FLWR_HOME": str(tmp_path)}
    )
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) > CHUNK_BODY_LIMIT.timeout_seconds
