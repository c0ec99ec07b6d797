"""A site's end of Flower: a SuperNode process, and a task loop that replaces Flower's SuperExec."""

from contextlib import closing, suppress
from pathlib import Path

import httpx
from flwr.app import Message
from flwr.common.serde import message_from_proto
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PushTaskOutputRequest
from flwr.supercore.constant import TaskType

from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.protocol.error_codes import JobError
from attune.federation.transport.base import ConnectionCallback, ConnectionFailure, RequestHandler
from attune.federation.transport.flower import supernode
from attune.federation.transport.flower.child_process import FAILURE_PREFIX, ChildProcess
from attune.federation.transport.flower.codec import encode_envelope
from attune.federation.transport.flower.runtime_task import RuntimeTask, connect_unix_socket

# A SuperNode never frees the record of a task, so it is replaced after this many.
_MAX_TASKS_PER_PROCESS = 5000


class FlowerClientTransport:
    """A `ClientTransport` that lasts as long as one SuperNode process.

    Args:
        run_directory: A private directory for the socket and Flower's files.
        address: The gateway as HOST:PORT.
        authority: The only certificates to trust, as PEM.
        proxy: The configured proxy URL. If None, the environment selects one.
        keys_file: The site's private keys.
        max_request_bytes: The size of the largest envelope to accept.
    """

    def __init__(
        self,
        run_directory: Path,
        *,
        address: str,
        authority: str,
        proxy: str | None,
        keys_file: Path,
        max_request_bytes: int,
    ) -> None:
        self._socket_path, self._max_request_bytes = run_directory / "supernode.sock", max_request_bytes
        settings = supernode.SuperNodeSettings(
            address=address,
            authority=authority,
            proxy=proxy,
            keys_file=str(keys_file),
            socket_path=str(self._socket_path),
            max_request_bytes=max_request_bytes,
        )
        self._process = ChildProcess(supernode.__name__, run_directory, settings)

    def serve(self, handle_request: RequestHandler, on_connection_change: ConnectionCallback) -> None:
        task_count = 0
        with (
            connect_unix_socket(self._socket_path) as connection,
            closing(self),
            suppress(httpx.TransportError),  # The SuperNode exited during an exchange.
        ):
            for event in self._process.read_events():
                reason = event.removeprefix(FAILURE_PREFIX)
                on_connection_change(ConnectionFailure(reason, reason == "401") if reason != event else None)
                if event == "confirm-message-received":
                    self._run_task(connection, handle_request)
                    task_count += 1
                elif event == "pull-messages" and task_count >= _MAX_TASKS_PER_PROCESS:
                    return

    def _run_task(self, connection: httpx.Client, handle_request: RequestHandler) -> None:
        with closing(RuntimeTask(connection, TaskType.CLIENT_APP)) as task:
            pulled = task.client.PullMessages(PullAppMessagesRequest())
            try:
                request = task.pop_envelope(pulled.message_object_trees[0], self._max_request_bytes)
            except JobError:
                request = None
            content = encode_envelope(handle_request(request or SignedEnvelope(b"")))
            task.push_message(Message(content, reply_to=message_from_proto(pulled.messages_list[0])))
            task.client.PushTaskOutput(PushTaskOutputRequest(sub_status="completed"))

    def close(self) -> None:
        self._process.stop()
