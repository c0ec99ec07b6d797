"""The SuperNode process: Flower's main loop, with its Runtime API on a private Unix socket."""

import logging
import os
import resource
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import httpx

from attune.federation.protocol.version import make_version_headers
from attune.federation.security.keys import PrivateKeys
from attune.federation.transport.flower.child_process import (
    FAILURE_PREFIX,
    bind_unix_socket,
    emit_event,
    read_parent_settings,
)
from attune.utils.http_client import create_http_client
from attune.utils.tls import create_tls_client_context


class SuperNodeSettings(TypedDict):
    address: str
    authority: str
    proxy: str | None
    keys_file: str
    socket_path: str
    max_request_bytes: int


def _monitor_call(method: str, send: Callable[[], Any]) -> Any:
    """Report a call's outcome to the daemon. Exit on a failure that requires a new connection."""
    try:
        response = send()
    except httpx.HTTPError as error:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status in (403, 413):  # The coordinator has discarded this message, and Flower continues.
            raise
        emit_event(f"{FAILURE_PREFIX}{status or type(error).__name__}")
        # Only the daemon can fetch the authority of a rotated certificate.
        is_network_error = status is None and "CERTIFICATE_VERIFY_FAILED" not in str(error)
        if status == 503 or (is_network_error and method.endswith(("-object", "-heartbeat"))):
            raise  # Flower retries the call, so a transfer survives a short outage.
        os._exit(1)
    emit_event(method)
    return response


def main() -> None:
    settings: SuperNodeSettings = read_parent_settings()
    # Flower buffers a message of any size before Attune sees it. Above this limit only this process fails.
    max_memory_bytes = 2 * 2**30 + 4 * settings["max_request_bytes"]
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (max_memory_bytes, max_memory_bytes))

    import uvicorn
    from flwr.supercore.object_store import ObjectStoreFactory
    from flwr.supernode.main import create_app
    from flwr.supernode.nodestate import NodeStateFactory
    from flwr.supernode.start_client_internal import start_client_internal

    from attune.federation.transport.flower._compat import install_fleet_client

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    tls_context = create_tls_client_context(settings["authority"])
    connection = create_http_client(
        settings["address"], tls_context=tls_context, proxy=settings["proxy"], timeout_seconds=30
    )
    connection.headers.update(make_version_headers())
    install_fleet_client(connection, _monitor_call)
    state_factory = NodeStateFactory(objectstore_factory=ObjectStoreFactory())
    server = uvicorn.Server(uvicorn.Config(create_app(state_factory), log_config=None, access_log=False))
    listener = bind_unix_socket(Path(settings["socket_path"]))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    node_key = PrivateKeys.load(Path(settings["keys_file"])).derive_node_key()
    start_client_internal(
        state_factory=state_factory,
        server_address=settings["address"],
        node_config={},
        insecure=False,
        authentication_keys=(node_key, node_key.public_key()),
        isolation="process",
    )


if __name__ == "__main__":
    main()
