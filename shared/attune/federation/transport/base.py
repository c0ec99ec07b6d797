"""The interface between the daemons and a transport, which carries signed envelopes and is not trusted.

A site's node dials the coordinator's gateway and long-polls for a request. It uploads the response before
it polls again, so at most one exchange per site is in flight.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from attune.federation.protocol.envelope import SignedEnvelope

# A node signs the time of each call. These bound its clock's offset from the coordinator's.
MAX_CLOCK_AHEAD_SECONDS = 5
MAX_CLOCK_BEHIND_SECONDS = 305


@dataclass(frozen=True)
class ConnectionFailure:
    """A failed call from a node to the gateway."""

    # An HTTP status or an exception type, for logs.
    reason: str
    # The gateway rejected the node's key or its timestamp.
    is_unauthorized: bool = False


RequestHandler = Callable[[SignedEnvelope], SignedEnvelope]
# Receives None after each successful call to the gateway.
ConnectionCallback = Callable[[ConnectionFailure | None], None]


class ClientTransport(Protocol):
    """One connection of a site's node. The daemon creates another after `serve` returns."""

    def serve(self, handle_request: RequestHandler, on_connection_change: ConnectionCallback) -> None:
        """Respond to each request until the connection ends or `close` is called.

        Args:
            handle_request: Returns the response. An unreadable request is passed as an empty envelope.
            on_connection_change: Receives the outcome of each call to the gateway.
        """

    def close(self) -> None:
        """End `serve`. Idempotent, and safe to call from another thread."""


class CallKind(Enum):
    CONNECT = auto()
    DISCONNECT = auto()
    POLL = auto()
    # Announces a response, whose content follows in chunks.
    UPLOAD_HEADER = auto()
    UPLOAD_CHUNK = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Upload:
    """The identifiers in an upload call, from which the coordinator enforces a quota."""

    # Of a chunk: the same for each retransmission.
    chunk_id: str = ""
    # Of a header: the transport's ids of the requests that it answers, and of the responses.
    request_ids: tuple[str, ...] = ()
    response_ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeCall:
    """An authenticated HTTP call from a node to the gateway."""

    node_key: str
    kind: CallKind
    path: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    upload: Upload = Upload()


@dataclass(frozen=True)
class CallResult:
    """The HTTP response to a `NodeCall`."""

    status: int
    headers: Mapping[str, str]
    body: bytes = b""


class CallParser(Protocol):
    """Reads a transport's HTTP calls. It is stateless, so it works while the `ServerTransport` restarts."""

    def get_call_kind(self, path: str) -> CallKind | None:
        """Return None if nodes may not call `path`."""

    def get_claimed_node_key(self, headers: Mapping[str, str]) -> str:
        """Return the public key that the caller claims to hold, or an empty string."""

    def measure_clock_skew(self, headers: Mapping[str, str], node_key: str) -> float | None:
        """Return the seconds by which the signed timestamp is ahead, or None if `node_key` did not sign it."""

    def parse_upload(self, kind: CallKind, body: bytes) -> Upload:
        """Return an empty `Upload` if the call is not an upload or `body` is malformed."""


class ServerTransport(Protocol):
    """The coordinator's end. Its state is disposable, and its methods block."""

    def is_registered(self, node_key: str) -> bool: ...

    def register_node(self, call: NodeCall) -> None:
        """Allow the caller to connect now, ending any earlier connection that has the same key."""

    def forward_call(self, call: NodeCall, *, has_pending_request: bool = False) -> CallResult:
        """Serve `call`. `has_pending_request` says that a poll must return the request last sent."""

    def send_request(self, node_key: str, envelope: SignedEnvelope) -> str:
        """Queue a request for the node's next poll, and return the request's id."""

    def collect_response(
        self, call: NodeCall, request_id: str, response_ids: Iterable[str], max_bytes: int
    ) -> SignedEnvelope | None:
        """Remove a request and its response from the transport, without waiting.

        Args:
            call: The node's current call.
            request_id: The result of `send_request`.
            response_ids: The responses that the node announced, complete or not.
            max_bytes: The maximum size of the response.

        Returns:
            The response, or None if it is missing or incomplete.

        Raises:
            JobError: The response is malformed or larger than `max_bytes`.
        """

    def discard_exchange(self, request_id: str, response_ids: Iterable[str]) -> None:
        """Remove a request and its responses from the transport unread."""
