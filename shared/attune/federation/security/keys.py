"""Key pairs and signatures. Private keys never leave the state directory, except in a backup."""

import hmac
import secrets
from pathlib import Path
from typing import Annotated, Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from attune.schema.json_store import load_record, save_record
from attune.schema.record import Record

# 32 bytes in hex: an Ed25519 key, a SHA-256 digest or a secret.
Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class PublicKeys(Record):
    signing: Hex32
    # In the PEM format by which Flower identifies a SuperNode.
    node: str = Field(max_length=400)


class PrivateKeys(Record):
    """The private keys of a coordinator or site. The constructor generates any that is not given."""

    version: Literal[1] = 1
    # Ed25519. Signs messages.
    signing: Hex32 = Field(default_factory=lambda: secrets.token_hex(32), repr=False)
    # Ed25519. Signs only the audit log, derives local secrets, and is kept when the other keys are rotated.
    audit: Hex32 = Field(default_factory=lambda: secrets.token_hex(32), repr=False)
    # ECDSA P-256. Authenticates a site's connection.
    node: Hex32 = Field(default_factory=lambda: f"{secrets.randbits(255) + 1:064x}", repr=False)

    @classmethod
    def load(cls, path: Path) -> Self:
        return load_record(cls, path)

    def save(self, path: Path) -> None:
        save_record(self, path)

    def derive_secret(self, purpose: str) -> str:
        """Return a secret that is specific to `purpose`, and unchanged by a key rotation."""
        return hmac.new(bytes.fromhex(self.audit), f"attune/secret/{purpose}".encode(), "sha256").hexdigest()

    def derive_node_key(self) -> ec.EllipticCurvePrivateKey:
        return ec.derive_private_key(int(self.node, 16), ec.SECP256R1())

    def derive_public_keys(self) -> PublicKeys:
        pem_format = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        node = self.derive_node_key().public_key().public_bytes(*pem_format).decode()
        return PublicKeys(signing=derive_public_key(self.signing), node=node)


def derive_public_key(private_key: str) -> str:
    return (
        Ed25519PrivateKey.from_private_bytes(bytes.fromhex(private_key)).public_key().public_bytes_raw().hex()
    )


def sign_bytes(private_key: str, content: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(private_key)).sign(content)


def verify_signature(public_key: str, signature: bytes, content: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key)).verify(signature, content)
    except InvalidSignature:
        return False
    return True
