"""Parsing of calls on Flower's Fleet API, the only Flower API that sites may reach."""

from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from flwr.common.constant import TIMESTAMP_HEADER
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from attune.federation.transport.base import CallKind, Upload
from attune.utils.clock import get_utc_now

FLEET_PREFIX = "/v1/fleet/"
_ALLOWED_METHODS = {
    "activate-node": CallKind.CONNECT,
    "deactivate-node": CallKind.DISCONNECT,
    "pull-messages": CallKind.POLL,
    "push-messages": CallKind.UPLOAD_HEADER,
    "push-object": CallKind.UPLOAD_CHUNK,
    "send-node-heartbeat": CallKind.OTHER,
    "get-run": CallKind.OTHER,
    "get-fab": CallKind.OTHER,
    "pull-object": CallKind.OTHER,
    "confirm-message-received": CallKind.OTHER,
}


class FleetCallParser:
    """The `CallParser` for Flower. It authenticates a caller as Flower does, but before the body is read."""

    def get_call_kind(self, path: str) -> CallKind | None:
        return (
            _ALLOWED_METHODS.get(path.removeprefix(FLEET_PREFIX)) if path.startswith(FLEET_PREFIX) else None
        )

    def get_claimed_node_key(self, headers: Mapping[str, str]) -> str:
        with suppress(ValueError):
            return b64decode(headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, "")).decode()
        return ""

    def measure_clock_skew(self, headers: Mapping[str, str], node_key: str) -> float | None:
        with suppress(KeyError, TypeError, ValueError):
            timestamp, signature = headers[TIMESTAMP_HEADER], b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
            if verify_signature(bytes_to_public_key(node_key.encode()), timestamp.encode(), signature):
                return (datetime.fromisoformat(timestamp) - get_utc_now()).total_seconds()
        return None

    def parse_upload(self, kind: CallKind, body: bytes) -> Upload:
        with suppress(DecodeError):
            if kind is CallKind.UPLOAD_CHUNK:
                return Upload(chunk_id=PushObjectRequest.FromString(body).object_id[:64])
            if kind is CallKind.UPLOAD_HEADER:
                request = PushMessagesRequest.FromString(body)
                return Upload(
                    request_ids=tuple(item.metadata.reply_to_message_id for item in request.messages_list),
                    response_ids=tuple(tree.object_id for tree in request.message_object_trees[:1]),
                )
        return Upload()
