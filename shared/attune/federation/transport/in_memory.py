"""A `ServerTransport` without a network or processes, for unit tests."""

from collections.abc import Iterable
from itertools import count

from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.transport.base import CallResult, NodeCall


class InMemoryTransport:
    """The test acts as the nodes: it reads `requests` and writes `responses`, both by request id."""

    def __init__(self) -> None:
        self.requests: dict[str, SignedEnvelope] = {}
        self.responses: dict[str, SignedEnvelope] = {}
        self._node_keys: set[str] = set()
        self._request_ids = map(str, count(1))

    def is_registered(self, node_key: str) -> bool:
        return node_key in self._node_keys

    def register_node(self, call: NodeCall) -> None:
        self._node_keys.add(call.node_key)

    def forward_call(self, call: NodeCall, *, has_pending_request: bool = False) -> CallResult:
        return CallResult(200, {})

    def send_request(self, node_key: str, envelope: SignedEnvelope) -> str:
        request_id = next(self._request_ids)
        self.requests[request_id] = envelope
        return request_id

    def collect_response(
        self, call: NodeCall, request_id: str, response_ids: Iterable[str], max_bytes: int
    ) -> SignedEnvelope | None:
        response = self.responses.get(request_id)
        self.discard_exchange(request_id, response_ids)
        if response and len(response) > max_bytes:
            raise JobError(ErrorCode.OVERSIZE)
        return response

    def discard_exchange(self, request_id: str, response_ids: Iterable[str]) -> None:
        self.requests.pop(request_id, None)
        self.responses.pop(request_id, None)
