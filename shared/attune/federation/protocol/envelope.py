"""Signing and verification of messages. The transport sees only a `SignedEnvelope`.

The signature format and the `version` key are the same in every protocol version, so that any peer's
version can be authenticated.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.version import PROTOCOL_VERSION, check_protocol_version
from attune.federation.security.keys import sign_bytes, verify_signature
from attune.schema.record import Record
from attune.utils.hashing import compute_sha256

SIGNATURE_BYTES = 64
MAX_BODY_BYTES = 2**20

_ProtocolVersion = Annotated[int, Field(ge=1, lt=10**6, strict=True)]


class Message(Record):
    """A record that is signed and sent to a peer.

    Audit entries contain whole messages, so a field whose name differs from its audit key has an alias.
    """

    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    # Part of the signed bytes, and therefore of the wire format: it must not change with the class name.
    MESSAGE_TYPE: ClassVar[str]

    version: _ProtocolVersion = PROTOCOL_VERSION


class _VersionField(BaseModel):
    version: _ProtocolVersion


MessageT = TypeVar("MessageT", bound=Message)
_ModelT = TypeVar("_ModelT", bound=BaseModel)


@dataclass(frozen=True)
class SignedEnvelope:
    """A signed message in transit.

    Attributes:
        signed_body: An Ed25519 signature followed by the message as JSON.
        attachment: Weights in safetensors format, or empty. The signature covers their digest.
    """

    signed_body: bytes
    attachment: bytes = b""

    def __len__(self) -> int:
        return len(self.signed_body) + len(self.attachment)

    @property
    def message_digest(self) -> str:
        """The digest that identifies this message in the audit logs of both sides."""
        return compute_sha256(self.signed_body)


def sign_message(message: Message, private_key: str, attachment: bytes = b"") -> SignedEnvelope:
    body = message.model_dump_json().encode()
    signature = sign_bytes(private_key, _build_signed_payload(type(message), body, attachment))
    return SignedEnvelope(signature + body, attachment)


def verify_message(message_class: type[MessageT], envelope: SignedEnvelope, public_key: str) -> MessageT:
    """Verify the signature, then the protocol version, and parse the message.

    Args:
        message_class: The expected type of message.
        envelope: The received bytes.
        public_key: The sender's Ed25519 key in hexadecimal.

    Raises:
        JobError: With code `bad_signature`, `oversize` or `malformed`.
        ProtocolVersionError: The signature is valid, but the sender uses another protocol version.
    """
    signature, body = envelope.signed_body[:SIGNATURE_BYTES], envelope.signed_body[SIGNATURE_BYTES:]
    payload = _build_signed_payload(message_class, body, envelope.attachment)
    if not verify_signature(public_key, signature, payload):
        raise JobError(ErrorCode.BAD_SIGNATURE)
    return parse_unverified_message(message_class, envelope)


def parse_unverified_message(message_class: type[MessageT], envelope: SignedEnvelope) -> MessageT:
    """Parse a message without verifying it, to look up the key that must have signed it.

    Raises:
        JobError: With code `oversize` or `malformed`.
        ProtocolVersionError: The message declares another protocol version.
    """
    check_protocol_version(read_message_version(envelope))
    return _parse_body(message_class, envelope)


def read_message_version(envelope: SignedEnvelope) -> int:
    """Return a message's protocol version, without verifying it or validating any other field.

    Raises:
        JobError: With code `oversize` or `malformed`.
    """
    return _parse_body(_VersionField, envelope).version


def _parse_body(model_class: type[_ModelT], envelope: SignedEnvelope) -> _ModelT:
    if len(envelope.signed_body) > MAX_BODY_BYTES:
        raise JobError(ErrorCode.OVERSIZE)
    try:
        return model_class.model_validate_json(envelope.signed_body[SIGNATURE_BYTES:])
    except ValidationError:
        raise JobError(ErrorCode.MALFORMED) from None


def _build_signed_payload(message_class: type[Message], body: bytes, attachment: bytes) -> bytes:
    """Include the message type, so that a signature is not valid for a message of another type."""
    return f"attune/1/{message_class.MESSAGE_TYPE}/{compute_sha256(attachment)}/".encode() + body
