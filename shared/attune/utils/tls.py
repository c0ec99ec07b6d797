"""TLS client contexts whose verification does not depend on the Python version."""

import re
import ssl

from attune.errors import ConfigError

_PEM_CERTIFICATE = re.compile(
    r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----", re.ASCII
)


def create_tls_client_context(*trusted_pem: str) -> ssl.SSLContext:
    """Return a context that verifies the host name and trusts only the given certificates.

    `ssl.create_default_context` adds VERIFY_X509_PARTIAL_CHAIN and VERIFY_X509_STRICT from Python 3.13 on.
    Here the first is always set, so that an intermediate CA can be the trust anchor. The second never is,
    because it rejects the CAs of many TLS-inspecting proxies, which lack the key usage extension.

    Args:
        trusted_pem: Texts with one or more PEM certificates each. Text around the certificates is ignored.

    Raises:
        ConfigError: One of the texts has no valid PEM certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Requires a certificate and checks the host name.
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    for pem in trusted_pem:
        try:
            context.load_verify_locations(cadata="\n".join(_PEM_CERTIFICATE.findall(pem)))
        except (ssl.SSLError, ValueError):
            raise ConfigError(
                "A trusted certificate is not in PEM format (-----BEGIN CERTIFICATE-----). "
                "Check the invite and `proxy_authority`."
            ) from None
    return context
