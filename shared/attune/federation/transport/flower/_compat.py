"""Every access to a private name or attribute of Flower. Review this module when the pinned version changes."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
from flwr.app import Message
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClient

ClientT = TypeVar("ClientT", bound=ProtobufClient)


def create_client(client_class: type[ClientT], connection: httpx.Client, token: str = "") -> ClientT:
    """Return a Flower API client that uses `connection`. Flower's constructors support only TCP."""
    client = client_class.__new__(client_class)
    vars(client).update(
        _base_url=str(connection.base_url).rstrip("/"),
        _client=connection,
        _interceptors=(RuntimeTokenHttpInterceptor(token),) if token else (),
        _retry_invoker=None,
    )
    return client


def assign_message_id(message: Message) -> None:
    """Set the read-only `message_id` to the object id, as Flower's own runtime does before a push."""
    vars(message.metadata)["_message_id"] = message.object_id


def create_superlink_app(upload_ttl_seconds: int) -> Any:
    """Return the SuperLink's ASGI application, with node authentication and without an app executor."""
    from flwr.supercore.corestate import in_memory_corestate
    from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
    from flwr.superlink.main import create_app

    # Flower discards an upload 180 s after its last complete chunk, which is shorter than a slow chunk or an
    # outage can take. The dispatcher deletes each abandoned upload itself.
    vars(in_memory_corestate)["OBJECT_PUSH_SESSION_TTL_SECONDS"] = upload_ttl_seconds
    # With process isolation and no SuperExec, nothing runs a submitted app.
    sys.argv[1:] = ["--insecure", "--isolation=process", "--disable-runtime-dependency-installation"]
    config = _parse_superlink_lifespan_config()
    config.enable_supernode_auth = True  # The command-line flag requires TLS, which ends at the gateway.
    return create_app(config, SuperLinkLifespan)


def install_fleet_client(
    connection: httpx.Client, wrap_call: Callable[[str, Callable[[], Any]], Any]
) -> None:
    """Make this process's SuperNode use `connection`, and make each call as `wrap_call(method, send)`."""
    from flwr.supernode import fleet_http_connection
    from flwr.supernode.fleet_http_client import FleetHttpClient

    class WrappedFleetClient(FleetHttpClient):
        def __init__(self, base_url: str, **options: Any) -> None:
            # The base constructor is skipped because its HTTP client fails on unsupported proxy variables.
            self._base_url, self._client = base_url, connection
            self._interceptors, self._retry_invoker = tuple(options["interceptors"]), None

        def _unary_unary(self, **call: Any) -> Any:
            send = super()._unary_unary
            return wrap_call(call["path"].rpartition("/")[2], lambda: send(**call))

    vars(fleet_http_connection)["FleetHttpClient"] = WrappedFleetClient
