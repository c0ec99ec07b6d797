"""Conversion between a `SignedEnvelope` and the content of a Flower message."""

from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.protocol.error_codes import ErrorCode, JobError

# One HTTP request carries one chunk, so a broken connection loses at most one chunk.
CHUNK_BYTES = 2 * 2**20
_ALLOWED_OBJECT_PREFIXES = (b"Message ", b"RecordDict ", b"ConfigRecord ")


def encode_envelope(envelope: SignedEnvelope) -> RecordDict:
    offsets = range(0, len(envelope.attachment), CHUNK_BYTES)
    chunks = [envelope.signed_body, *(envelope.attachment[start : start + CHUNK_BYTES] for start in offsets)]
    return RecordDict({str(index): ConfigRecord({"bytes": chunk}) for index, chunk in enumerate(chunks)})


def decode_envelope(root_id: str, objects: dict[str, bytes], max_bytes: int) -> SignedEnvelope:
    """Assemble the message `root_id` from serialized Flower `objects`, keyed by object id.

    Raises:
        JobError: With code `malformed`, or `oversize` if the envelope exceeds `max_bytes`.
    """
    try:
        # Flower's other object types, and repeated chunks, let a small upload inflate to any size.
        if not all(content.startswith(_ALLOWED_OBJECT_PREFIXES) for content in objects.values()):
            raise JobError(ErrorCode.MALFORMED)
        message = inflate_object_from_contents(root_id, objects)
        assert isinstance(message, Message)
        records = message.content.config_records
        chunks: list[Any] = [records[str(index)]["bytes"] for index in range(len(records))]
        if sum(len(chunk) for chunk in chunks) > max_bytes:
            raise JobError(ErrorCode.OVERSIZE)
        return SignedEnvelope(b"".join(chunks[:1]), b"".join(chunks[1:]))
    except JobError:
        raise
    except Exception:
        raise JobError(ErrorCode.MALFORMED) from None
