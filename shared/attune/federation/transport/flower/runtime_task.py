"""A client of Flower's Runtime API, through which a daemon pushes and pulls messages."""

from pathlib import Path

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    ObjectTree,
    PullObjectRequest,
    PushObjectRequest,
)
from flwr.proto.node_pb2 import Node
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_object
from flwr.supercore.runtime import RuntimeHttpClient

from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.transport.flower._compat import assign_message_id, create_client
from attune.federation.transport.flower.codec import decode_envelope
from attune.utils.sockets import get_socket_address


def connect_unix_socket(path: Path) -> httpx.Client:
    # The socket carries plain HTTP. `verify=False` only avoids loading the system's certificates.
    transport = httpx.HTTPTransport(uds=get_socket_address(path), verify=False)
    return httpx.Client(transport=transport, base_url="http://flower", timeout=60, trust_env=False)


class RuntimeTask:
    """Acquires the next pending task of `task_type`, and sends its heartbeats. Its app bundle is ignored."""

    def __init__(self, connection: httpx.Client, task_type: str) -> None:
        request = runtime.AcquireTaskRequest(supported_task_types=[task_type])
        token = create_client(RuntimeHttpClient, connection).AcquireTask(request).token
        self.client = create_client(RuntimeHttpClient, connection, token)
        context = self.client.PullTaskInput(runtime.PullTaskInputRequest()).context
        self.run_id: int = context.run_id
        self.node = Node(node_id=context.node_id)
        self.is_expired = False
        self._heartbeat = HeartbeatSender(self._send_heartbeat)
        self._heartbeat.start()

    def _send_heartbeat(self) -> bool:
        try:
            self.is_expired |= not self.client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest()).success
        except (httpx.HTTPError, RuntimeError):
            self.is_expired = True
        return True

    def close(self) -> None:
        self._heartbeat.stop()

    def push_message(self, message: Message) -> str:
        """Store `message` in Flower, and return its id."""
        with inflatable_object.no_object_id_recompute():
            assign_message_id(message)
            header = message_to_proto(remove_content_from_message(message))
            trees = [inflatable_object.get_object_tree(message)]
            session = self.client.PushMessages(
                runtime.PushAppMessagesRequest(messages_list=[header], message_object_trees=trees)
            )
            objects = inflatable_object.get_all_nested_objects(message)
            for object_id in session.objects_to_push:
                self.client.PushObject(
                    PushObjectRequest(
                        node=self.node,
                        run_id=self.run_id,
                        session_id=session.session_id,
                        object_id=object_id,
                        object_content=objects[object_id].deflate(),
                    )
                )
        return message.metadata.message_id

    def pull_object(self, object_id: str) -> bytes:
        """Return the object's content, which is empty if Flower has not stored it."""
        request = PullObjectRequest(node=self.node, run_id=self.run_id, object_id=object_id)
        return self.client.PullObject(request).object_content

    def pop_envelope(self, tree: ObjectTree, max_bytes: int) -> SignedEnvelope | None:
        """Remove a message from Flower and decode it. Return None at once if its upload is incomplete."""
        object_ids = {node.object_id for node in inflatable_object.iterate_object_tree(tree)}
        objects = {object_id: self.pull_object(object_id) for object_id in object_ids}
        self.delete_message(tree.object_id)
        return decode_envelope(tree.object_id, objects, max_bytes) if all(objects.values()) else None

    def delete_message(self, message_id: str) -> None:
        self.client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=self.node, run_id=self.run_id, message_object_id=message_id)
        )
