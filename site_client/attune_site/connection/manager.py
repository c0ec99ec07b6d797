"""Opens the transport to the coordinator, and tracks whether it is connected."""

import logging
import threading
from collections.abc import Callable

from attune.federation.protocol.enrollment import Membership
from attune.federation.transport.base import ClientTransport, ConnectionFailure, RequestHandler
from attune_site.config import SiteConfig, load_site_config
from attune_site.connection import enrollment
from attune_site.connection.gateway_client import GatewayUnreachableError
from attune_site.state_directory import SiteDirectory

_CONNECTING_MESSAGE = "Connecting."
_UNAUTHORIZED_MESSAGE = (
    "The coordinator does not accept this site's key. If this persists, the site was revoked or its clock "
    "is wrong: run `attune-site doctor`."
)

TransportFactory = Callable[[SiteDirectory, Membership, SiteConfig], ClientTransport]

log = logging.getLogger(__name__)


class ConnectionManager:
    """Serves requests over one transport connection at a time.

    Attributes:
        connection_error: Why the site is not connected, or None while it is.
    """

    def __init__(
        self,
        home: SiteDirectory,
        create_transport: TransportFactory,
        handle_request: RequestHandler,
        stop: threading.Event,
    ) -> None:
        self._home, self._create_transport = home, create_transport
        self._handle_request, self._stop = handle_request, stop
        self._transport: ClientTransport | None = None
        self._was_connected = False
        self.connection_error: str | None = _CONNECTING_MESSAGE

    def serve_connection(self) -> None:
        """Connect, and serve requests until the connection ends. Raises if it was never established."""
        self._was_connected = False
        try:
            config = load_site_config(self._home)
            enrollment.rotate_keys(self._home, config, only_unfinished=True)
            _, membership = enrollment.refresh_membership(self._home, config)
            self._transport = self._create_transport(self._home, membership, config)
            self._transport.serve(self._handle_request, self._update_connection_state)
        except Exception as error:
            self.connection_error = str(error)
            raise
        if self.connection_error in (None, _CONNECTING_MESSAGE):
            self.connection_error = "The transport process has stopped."
        if not self._was_connected:
            raise GatewayUnreachableError(self.connection_error)
        if not self._stop.is_set():
            log.warning("%s Reconnecting.", self.connection_error)

    def _update_connection_state(self, failure: ConnectionFailure | None) -> None:
        if failure:
            lost_message = f"The connection was lost ({failure.reason})."
            self.connection_error = _UNAUTHORIZED_MESSAGE if failure.is_unauthorized else lost_message
        elif self.connection_error:
            self.connection_error, self._was_connected = None, True
            log.info("Connected to the coordinator")

    def close(self) -> None:
        if self._transport:
            self._transport.close()
