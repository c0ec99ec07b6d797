"""The gateway's TLS certificate: Attune's own, or an institution's.

Attune's own is issued by a single-use certificate authority whose key is discarded, so no trusted key can
sign another certificate. Sites receive each new authority in a message signed by the federation's key,
which is their root of trust.
"""

import ipaddress
import secrets
import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from attune.errors import ConfigError
from attune.service.diagnostics import CERTIFICATE_RENEWAL_WINDOW
from attune.utils.atomic_io import write_atomically
from attune.utils.clock import get_utc_now
from attune.utils.tls import create_tls_client_context
from attune_server.config import CoordinatorConfig
from attune_server.state_directory import CoordinatorDirectory

CERTIFICATE_LIFETIME = timedelta(days=365)
_ROTATE_HINT = "Run `attune rotate-certificate`."


def issue_certificate(host: str, lifetime: timedelta = CERTIFICATE_LIFETIME) -> bytes:
    """Return a new private key, its certificate for `host`, and a new authority's certificate, as PEM."""
    authority_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    issuer = x509.Name.from_rfc4514_string(f"CN=Attune authority {secrets.token_hex(4)}")

    def sign_certificate(
        subject: x509.Name, subject_key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        start = get_utc_now() - timedelta(days=2)
        builder = x509.CertificateBuilder(
            issuer,
            subject,
            subject_key.public_key(),
            x509.random_serial_number(),
            start,
            get_utc_now() + lifetime,
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(subject_key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(
                extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            )
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    try:
        alternative_name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        alternative_name = x509.DNSName(host)
    authority_key_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        + sign_certificate(
            x509.Name.from_rfc4514_string("CN=Attune gateway"),
            key,
            x509.BasicConstraints(ca=False, path_length=None),
            x509.SubjectAlternativeName([alternative_name]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        )
        + sign_certificate(
            issuer, authority_key, x509.BasicConstraints(ca=True, path_length=0), authority_key_usage
        )
    )


@dataclass(frozen=True)
class Credentials:
    tls_context: ssl.SSLContext
    certificate: x509.Certificate
    # The certificates that sites must trust, as PEM.
    authority: str


def read_credentials(directory: CoordinatorDirectory, config: CoordinatorConfig) -> Credentials:
    """Load the certificate, and check with an in-memory handshake that a site would accept it.

    Raises:
        ConfigError: The files are unreadable, or the certificate is not valid for `config.host`.
    """
    chain = config.certificate or directory.certificate_file
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(chain, config.private_key, password="")
        roots = _load_certificates(config.authority) if config.authority else _load_certificates(chain)[-1:]
        authority = b"".join(root.public_bytes(Encoding.PEM) for root in roots).decode()
        _simulate_handshake(context, create_tls_client_context(authority), config.host)
    except (OSError, ValueError) as error:
        cause = error.verify_message if isinstance(error, ssl.SSLCertVerificationError) else error
        fix = "Check the certificate, its key and its authority." if config.certificate else _ROTATE_HINT
        raise ConfigError(f"{chain} cannot serve {config.host}: {str(cause).rstrip('.')}. {fix}") from None
    return Credentials(context, _load_certificates(chain)[0], authority)


def load_or_renew_credentials(directory: CoordinatorDirectory, config: CoordinatorConfig) -> Credentials:
    """As `read_credentials`, but first replace Attune's own certificate if it is invalid or expires soon."""
    if config.certificate is None:
        with suppress(ConfigError):
            credentials = read_credentials(directory, config)
            if credentials.certificate.not_valid_after_utc > get_utc_now() + CERTIFICATE_RENEWAL_WINDOW:
                return credentials
        rotate_certificate(directory, config)
    return read_credentials(directory, config)


def rotate_certificate(directory: CoordinatorDirectory, config: CoordinatorConfig) -> None:
    if config.certificate:
        raise ConfigError(
            f"The config file names a certificate. Replace {config.certificate} and its key to rotate it."
        )
    directory.open_audit_log().append("certificate issued", host=config.host)
    write_atomically(directory.certificate_file, issue_certificate(config.host), private=True)


def _load_certificates(path: Path) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(path.read_bytes())


def _simulate_handshake(server_context: ssl.SSLContext, client_context: ssl.SSLContext, host: str) -> None:
    upstream, downstream = ssl.MemoryBIO(), ssl.MemoryBIO()
    site, gateway = (
        client_context.wrap_bio(downstream, upstream, server_hostname=host),
        server_context.wrap_bio(upstream, downstream, server_side=True),
    )
    for peer in (site, gateway, site, gateway):
        with suppress(ssl.SSLWantReadError):
            peer.do_handshake()
    site.do_handshake()
