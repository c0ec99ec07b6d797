"""The coordinator's end of Flower: a SuperLink process, and one run that carries all envelopes."""

import io
import threading
import zipfile
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

import httpx
from flwr.app import Metadata
from flwr.app.message import make_message
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree, PushObjectResponse
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient

from attune.errors import StateError
from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.transport.base import CallKind, CallResult, NodeCall
from attune.federation.transport.flower import superlink
from attune.federation.transport.flower._compat import create_client
from attune.federation.transport.flower.child_process import ChildProcess
from attune.federation.transport.flower.codec import encode_envelope
from attune.federation.transport.flower.fleet_proxy import FLEET_PREFIX
from attune.federation.transport.flower.runtime_task import RuntimeTask, connect_unix_socket
from attune.utils.clock import get_utc_now

# Flower requires an app bundle for each run. This one has no code, and its components are never imported.
APP_PYPROJECT = """
project = { name = "attune", version = "1.0.0" }
tool.flwr.app = { publisher = "attune", components = { serverapp = "none:app", clientapp = "none:app" } }
"""
_MESSAGE_TTL_SECONDS = 12 * 3600
_MAX_POLL_ATTEMPTS = 8


def build_app_bundle(files: Mapping[str, str]) -> Fab:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return Fab(content=content.getvalue())


def _filter_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in headers.items() if k.startswith("flwr-") or k in ("content-type", "accept")}


class FlowerServerTransport:
    """A `ServerTransport` that lasts as long as one SuperLink process. Nodes are registered as they connect."""

    def __init__(self, run_directory: Path) -> None:
        socket_path = run_directory / "superlink.sock"
        settings = {"socket_path": str(socket_path), "upload_ttl_seconds": _MESSAGE_TTL_SECONDS}
        self._process = ChildProcess(superlink.__name__, run_directory, settings)
        self._connection = connect_unix_socket(socket_path)
        self._control_client = create_client(ControlHttpClient, self._connection)
        self._node_ids: dict[str, int] = {}
        self._process_exited = threading.Event()

    def start_run(self) -> None:
        """Wait until the SuperLink listens, and start the run."""
        events = self._process.read_events()
        if next(events, None) is None:
            raise StateError("Flower's SuperLink did not start.")

        def drain_events() -> None:
            deque(events, maxlen=0)
            self._process_exited.set()

        threading.Thread(target=drain_events, daemon=True).start()
        self._control_client.StartRun(
            StartRunRequest(fab=build_app_bundle({"pyproject.toml": APP_PYPROJECT}))
        )
        self._task = RuntimeTask(self._connection, TaskType.SERVER_APP)

    def wait_until_stopped(self) -> None:
        """Return when the process has exited or the run has expired."""
        while not self._process_exited.wait(1) and not self._task.is_expired:
            pass
        self._task.close()

    def close(self) -> None:
        self._process.stop()

    def _post_as_node(self, call: NodeCall, path: str, body: bytes) -> httpx.Response:
        return self._connection.post(path, headers=_filter_headers(call.headers), content=body)

    def forward_call(self, call: NodeCall, *, has_pending_request: bool = False) -> CallResult:
        # A message that was deleted before its node pulled it stays in Flower's queue, and makes one poll
        # return nothing. Without polling again, every later message would arrive one poll late.
        for _ in range(_MAX_POLL_ATTEMPTS):
            response = self._post_as_node(call, call.path, call.body)
            if not (has_pending_request and response.status_code == 200):
                break
            if fleet.PullMessagesResponse.FromString(response.content).messages_list:
                break
        content = response.content
        if call.kind is CallKind.UPLOAD_CHUNK and response.status_code == 200:
            # A node sends a chunk again if the acknowledgement was lost. Flower answers that it did not store
            # the duplicate, and the node would abandon the whole upload.
            is_stored = PushObjectResponse.FromString(content).stored or self._task.pull_object(
                call.upload.chunk_id
            )
            content = PushObjectResponse(stored=bool(is_stored)).SerializeToString()
        return CallResult(response.status_code, _filter_headers(response.headers), content)

    def is_registered(self, node_key: str) -> bool:
        return node_key in self._node_ids

    def register_node(self, call: NodeCall) -> None:
        if self.is_registered(call.node_key):
            # Otherwise Flower rejects a node for a minute after it crashes.
            request = fleet.DeactivateNodeRequest(node_id=self._node_ids[call.node_key])
            self._post_as_node(call, FLEET_PREFIX + "deactivate-node", request.SerializeToString())
        else:
            response = self._control_client.RegisterNode(
                RegisterNodeRequest(public_key=call.node_key.encode())
            )
            self._node_ids[call.node_key] = response.node_id

    def send_request(self, node_key: str, envelope: SignedEnvelope) -> str:
        metadata = Metadata(
            run_id=self._task.run_id,
            message_id="",
            src_node_id=self._task.node.node_id,
            dst_node_id=self._node_ids[node_key],
            reply_to_message_id="",
            group_id="",
            created_at=get_utc_now().timestamp(),
            ttl=_MESSAGE_TTL_SECONDS,
            message_type="query",
        )
        return self._task.push_message(make_message(metadata, encode_envelope(envelope)))

    def collect_response(
        self, call: NodeCall, request_id: str, response_ids: Iterable[str], max_bytes: int
    ) -> SignedEnvelope | None:
        # After an outage the node's heartbeat lags, and Flower drops the response of an offline node.
        node = Node(node_id=self._node_ids[call.node_key])
        heartbeat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=30)
        self._post_as_node(call, FLEET_PREFIX + "send-node-heartbeat", heartbeat.SerializeToString())
        try:
            tree = self._pull_response_tree(request_id)
            return None if tree is None else self._task.pop_envelope(tree, max_bytes)
        finally:
            self._delete_messages([request_id, *response_ids])

    def discard_exchange(self, request_id: str, response_ids: Iterable[str]) -> None:
        tree = self._pull_response_tree(request_id)
        self._delete_messages([request_id, *response_ids, *([] if tree is None else [tree.object_id])])

    def _pull_response_tree(self, request_id: str) -> ObjectTree | None:
        pulled = self._task.client.PullMessages(PullAppMessagesRequest(message_ids=[request_id]))
        for header, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            if not header.HasField("error"):
                return cast(ObjectTree, tree)
            self._task.delete_message(tree.object_id)
        return None

    def _delete_messages(self, message_ids: Iterable[str]) -> None:
        """Flower never frees the content of a response that it has dropped."""
        for message_id in message_ids:
            self._task.delete_message(message_id)
