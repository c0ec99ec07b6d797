"""An HTTPS proxy for one loopback port, which can silently drop all traffic."""

import socket
import threading
from contextlib import suppress

# A tunnel's first bytes start no fault. They cover the TLS handshake and the whole of a site report.
_EXEMPT_BYTES = 4096


class FaultProxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.tunnel_count = 0
        self.is_dropping = False
        self._trigger = None
        self._sockets = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_during_burst(self, direction, byte_count):
        """Start dropping once `byte_count` consecutive bytes pass "up" from the site or "down" to it."""
        self._trigger = direction, byte_count

    def restore_connection(self):
        """Forward traffic again. Open connections have lost bytes, so they are closed."""
        sockets, self._sockets, self._trigger, self.is_dropping = self._sockets, [], None, False
        _close_sockets(*sockets)

    def close(self):
        _close_sockets(self._listener, *self._sockets)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._open_tunnel, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _open_tunnel(self, site):
        self._sockets.append(site)
        try:
            request = site.recv(4096)
            if self.is_dropping:
                return
            if not request.startswith(f"CONNECT 127.0.0.1:{self._port} ".encode()):
                raise ConnectionRefusedError
            gateway = socket.create_connection(("127.0.0.1", self._port))
            site.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        except OSError:
            _close_sockets(site)
            return
        self._sockets.append(gateway)
        self.tunnel_count += 1
        burst_sizes = {"up": 0, "down": 0}
        threading.Thread(
            target=self._forward_bytes, args=(gateway, site, "down", burst_sizes), daemon=True
        ).start()
        self._forward_bytes(site, gateway, "up", burst_sizes)

    def _forward_bytes(self, source, sink, direction, burst_sizes):
        total_bytes = 0
        with suppress(OSError):
            while chunk := source.recv(16384):
                total_bytes += len(chunk)
                burst_sizes.update(
                    dict.fromkeys(burst_sizes, 0) | {direction: burst_sizes[direction] + len(chunk)}
                )
                if (
                    (trigger := self._trigger)
                    and trigger[0] == direction
                    and total_bytes > _EXEMPT_BYTES
                    and burst_sizes[direction] > trigger[1]
                ):
                    self.is_dropping = True
                if not self.is_dropping:
                    sink.sendall(chunk)
        if not self.is_dropping:
            _close_sockets(source, sink)


def _close_sockets(*sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()
