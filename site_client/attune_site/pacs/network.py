"""What incoming and outgoing DICOM associations have in common: timeouts, TLS and bounded reads."""

import logging
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pydicom.config
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, _config, build_context, evt
from pynetdicom.association import Association

from attune.errors import AttuneError, ConfigError
from attune_site.pacs_settings import PacsSettings

NETWORK_TIMEOUT_SECONDS = 60
NEGOTIATION_TIMEOUT_SECONDS = 10
# The largest protocol data unit that DCMTK supports.
_MAX_PDU_BYTES = 2**17
# An association request is not bound by the negotiated size.
_MAX_READ_BYTES = 2**20

# Both libraries would log header values.
_config.LOG_HANDLER_LEVEL = "none"
logging.getLogger("pynetdicom").setLevel(logging.CRITICAL)
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE


class PacsError(AttuneError):
    """The PACS is unreachable, or refuses an association or a request."""

    code = "pacs_unavailable"


def create_application_entity(settings: PacsSettings) -> AE:
    entity = AE(settings.pacs_ae_title)
    entity.maximum_pdu_size = _MAX_PDU_BYTES
    entity.acse_timeout = entity.connection_timeout = NEGOTIATION_TIMEOUT_SECONDS
    entity.network_timeout = entity.dimse_timeout = NETWORK_TIMEOUT_SECONDS
    return entity


def create_tls_context(settings: PacsSettings, *, server_side: bool) -> ssl.SSLContext | None:
    """Return a context that presents this site's certificate and requires the peer's, or None without TLS."""
    if settings.pacs_certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_2, ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if server_side:
        context.num_tickets = 0  # a pynetdicom client blocks on a ticket, which is not a PDU
    try:
        # The empty password prevents a prompt.
        context.load_cert_chain(settings.pacs_certificate, settings.pacs_key, password="")
        context.load_verify_locations(settings.pacs_authority)
    except OSError as error:
        raise ConfigError(
            "pacs_certificate, pacs_key and pacs_authority must be readable PEM files, and the key must be "
            f"unencrypted and match the certificate: {error.strerror}."
        ) from None
    return context


def configure_connection(event: evt.Event) -> None:
    """Handle EVT_CONN_OPEN. pynetdicom would read a PDU of any declared size into memory, with no timeout."""
    connection: Any = event.assoc.dul.socket
    connection.socket.settimeout(NETWORK_TIMEOUT_SECONDS)
    connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    receive = connection.recv

    def receive_bounded(byte_count: int) -> Any:
        if byte_count > _MAX_READ_BYTES:
            raise OSError(f"A PDU must have at most {_MAX_READ_BYTES} bytes, got {byte_count}.")
        return receive(byte_count)

    connection.recv = receive_bounded


@contextmanager
def open_association(settings: PacsSettings, sop_classes: Sequence[str]) -> Iterator[Association]:
    """Yield an association with the PACS, which has accepted at least one of `sop_classes`.

    Raises:
        PacsError: No association was established.
        ConfigError: The TLS files are unusable.
    """
    archive, tls_context = settings.get_archive(), create_tls_context(settings, server_side=False)
    syntaxes: list[str] = [ExplicitVRLittleEndian, ImplicitVRLittleEndian]
    try:
        association = create_application_entity(settings).associate(
            archive.host,
            archive.port,
            [build_context(sop_class, syntaxes) for sop_class in sop_classes],
            ae_title=archive.ae_title,
            max_pdu=_MAX_PDU_BYTES,
            tls_args=(tls_context, archive.host) if tls_context else None,
            evt_handlers=[(evt.EVT_CONN_OPEN, configure_connection)],
        )
    except OSError as error:
        raise PacsError(f"Cannot resolve the host of pacs = {settings.pacs!r}: {error.strerror}.") from None
    if not association.is_established:
        raise PacsError(f"The PACS {settings.pacs} {_describe_failure(association, settings)}")
    try:
        yield association
    except BaseException:
        association.abort()
        raise
    association.release()


def _describe_failure(association: Association, settings: PacsSettings) -> str:
    if association.is_rejected and association.acceptor.primitive:
        reason = association.acceptor.primitive.reason_str
        return f"rejected the association: {reason}. Register {settings.pacs_ae_title} there."
    if association.rejected_contexts:
        return f"does not accept {association.rejected_contexts[0].abstract_syntax.name}."  # type: ignore[union-attr]
    if settings.pacs_certificate:
        return (
            "does not respond, or TLS failed. Its certificate must name its host and chain to pacs_authority."
        )
    return "does not respond. Check `pacs`, the firewall, and whether it requires TLS."
