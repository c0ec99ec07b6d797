"""The gateway's socket and its HTTPS server."""

import asyncio
import errno
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from attune.errors import ConfigError
from attune_server.config import CoordinatorConfig
from attune_server.gateway import limits
from attune_server.gateway.app import Gateway


def bind_listener(config: CoordinatorConfig) -> socket.socket:
    host, port = config.listen_address
    is_dual_stack = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=512, dualstack_ipv6=is_dual_stack)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"Port {port} is in use. Stop the program that uses it, or"
        else:
            problem = f"Cannot listen on {host}:{port} ({error.strerror}). To fix this,"
        raise ConfigError(f"{problem} change `address` or `listen` in config.toml.") from None


class _HeaderTimeoutProtocol(H11Protocol):
    """Adds a timeout for a request's headers, which uvicorn lacks."""

    _timer: asyncio.TimerHandle | None = None

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(limits.HEADER_TIMEOUT_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._restart_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_timer()


def serve_https(gateway: Gateway, listener: socket.socket) -> threading.Thread:
    config = uvicorn.Config(
        gateway,
        http=_HeaderTimeoutProtocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=limits.HEADER_TIMEOUT_SECONDS,
    )
    config.load()

    def use_current_certificate(connection: Any, *_: object) -> None:
        connection.context = gateway.credentials.tls_context

    config.ssl = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    config.ssl.sni_callback = use_current_certificate

    async def run_server() -> None:
        # Enough threads that slow transfers do not block other sites.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32, "gateway"))
        await uvicorn.Server(config).serve([listener])

    thread = threading.Thread(target=asyncio.run, args=(run_server(),), name="gateway", daemon=True)
    thread.start()
    return thread
