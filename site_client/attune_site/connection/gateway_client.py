"""A site's calls to the gateway outside rounds. They carry a nonce, public keys or a message from `Egress`."""

import secrets

import httpx

from attune.errors import AttuneError, ConfigError, StateError
from attune.federation.protocol.enrollment import (
    HELLO_PATH,
    HelloResponse,
    KeyRegistrationRequest,
    Membership,
)
from attune.federation.protocol.envelope import MAX_BODY_BYTES, SignedEnvelope, sign_message, verify_message
from attune.federation.protocol.error_codes import JobError
from attune.federation.protocol.version import (
    PROTOCOL_VERSION,
    PROTOCOL_VERSION_HEADER,
    ProtocolVersionError,
    make_version_headers,
    read_header_version,
)
from attune.federation.security.keys import PrivateKeys
from attune.utils.http_client import create_http_client
from attune.utils.tls import create_tls_client_context
from attune_site.config import SiteConfig

_TIMEOUT_SECONDS = 15
_MAX_ERROR_BYTES = 500


class GatewayUnreachableError(AttuneError):
    """No valid response arrived, so the request may or may not have been processed."""


class UntrustedCertificateError(GatewayUnreachableError):
    """The gateway's certificate does not verify."""


class RequestRefusedError(StateError):
    """The coordinator refused the request. The message is the coordinator's."""


class CoordinatorVersionError(ProtocolVersionError):
    def __str__(self) -> str:
        return self.format_message("the coordinator", "this site")


def read_trusted_certificates(membership: Membership, config: SiteConfig) -> tuple[str, ...]:
    """Return the PEM trust anchors for the gateway. The system's certificates are not among them."""
    if config.proxy_authority is None:
        return (membership.authority,)
    try:
        return membership.authority, config.proxy_authority.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"proxy_authority must be a PEM file, got {config.proxy_authority}: {error}"
        ) from None


def _post_request(
    membership: Membership, config: SiteConfig, path: str, body: bytes, *, verify_tls: bool = True
) -> bytes:
    address = membership.address
    tls_context = verify_tls and create_tls_client_context(*read_trusted_certificates(membership, config))
    try:
        with (
            create_http_client(
                address, tls_context=tls_context, proxy=config.proxy, timeout_seconds=_TIMEOUT_SECONDS
            ) as client,
            client.stream("POST", path, content=body, headers=make_version_headers()) as response,
        ):
            content = next(response.iter_raw(MAX_BODY_BYTES), b"")
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise UntrustedCertificateError(
                f"The certificate at {address} is not trusted ({error}). If a proxy inspects TLS, set "
                "`proxy_authority`; otherwise ask the coordinator to run `attune doctor`."
            ) from None
        raise GatewayUnreachableError(
            f"Cannot reach the coordinator at {address} ({error or type(error).__name__}). Check that "
            "`attune serve` is running there, and that the firewall or `proxy` allows the connection."
        ) from None
    # A proxy's error page has no version header.
    peer_version = read_header_version(response.headers)
    if PROTOCOL_VERSION_HEADER in response.headers and peer_version != PROTOCOL_VERSION:
        raise CoordinatorVersionError(peer_version)
    if response.status_code == httpx.codes.FORBIDDEN:
        raise RequestRefusedError(content[:_MAX_ERROR_BYTES].decode(errors="replace"))
    if response.status_code != httpx.codes.OK:
        raise GatewayUnreachableError(
            f"The coordinator at {address} returned HTTP {response.status_code}. Try again."
        )
    return content


def _request_hello(
    membership: Membership, config: SiteConfig, *, verify_tls: bool
) -> tuple[HelloResponse, Membership]:
    nonce = secrets.token_hex(32)
    envelope = SignedEnvelope(
        _post_request(membership, config, HELLO_PATH, nonce.encode(), verify_tls=verify_tls)
    )
    try:
        hello = verify_message(HelloResponse, envelope, membership.federation)
    except ProtocolVersionError as error:
        raise CoordinatorVersionError(error.peer_version) from None
    except JobError:
        hello = None
    if hello is None or hello.nonce != nonce:
        raise GatewayUnreachableError(
            f"The server at {membership.address} is not this federation's coordinator."
        )
    return hello, membership.replace(authority=hello.authority)


def fetch_hello(membership: Membership, config: SiteConfig) -> tuple[HelloResponse, Membership]:
    """Return the coordinator's signed hello, and `membership` with the certificate authority that it names.

    Raises:
        GatewayUnreachableError: The coordinator cannot be reached or authenticated.
        CoordinatorVersionError: The coordinator uses another protocol version.
    """
    try:
        return _request_hello(membership, config, verify_tls=True)
    except UntrustedCertificateError:
        # The certificate may have been rotated. Only a nonce is sent without TLS verification, the response
        # must be signed by the federation's key, and the authority that it names must then verify.
        _, membership = _request_hello(membership, config, verify_tls=False)
        return _request_hello(membership, config, verify_tls=True)


def register_keys(
    membership: Membership, config: SiteConfig, path: str, keys: PrivateKeys, proof: str
) -> None:
    """Ask the coordinator to register the public keys of `keys` for this site."""
    request = KeyRegistrationRequest(
        federation=membership.federation, site=membership.site, keys=keys.derive_public_keys(), proof=proof
    )
    send_message(membership, config, path, sign_message(request, keys.signing))


def send_message(membership: Membership, config: SiteConfig, path: str, envelope: SignedEnvelope) -> bytes:
    """Post `envelope` and return the response's body, with one retry: every gateway call is idempotent."""
    try:
        return _post_request(membership, config, path, envelope.signed_body)
    except GatewayUnreachableError:
        return _post_request(membership, config, path, envelope.signed_body)
