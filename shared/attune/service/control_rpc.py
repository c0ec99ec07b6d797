"""Typed RPC from a CLI command to its daemon: gRPC on a private Unix socket, with pydantic models as JSON.

The same server provides the standard gRPC health service.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from attune.errors import ArgumentError, AttuneError, StateError, StorageError, format_error, is_user_error
from attune.schema.record import Record
from attune.utils.sockets import get_socket_address

# gRPC reads these on import. Its fork handlers would delay, and log about, every child process.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

SERVICE_NAME = "attune.v2.Control"
DEFAULT_TIMEOUT_SECONDS = 10.0
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
_ERROR_TYPES_KEY = "attune-error-types"
# gRPC percent-encodes an error message into a header, and rejects headers above 8 KiB.
_MAX_ERROR_BYTES = 2000

Request = TypeVar("Request", bound=BaseModel)
Response = TypeVar("Response", bound=BaseModel)

log = logging.getLogger(__name__)


class DaemonNotRunningError(StateError):
    """No daemon listens on the control socket."""


class DaemonTimeoutError(StateError):
    """The daemon did not respond before the method's deadline."""


class DaemonInternalError(StateError):
    """The handler raised an unexpected exception, which is in the daemon's log."""


class EmptyRequest(Record):
    """The request of a method without parameters."""


@dataclass(frozen=True)
class RpcHandler:
    """A method bound to its implementation. Created by `RpcMethod.bind` and `StreamingRpcMethod.bind`."""

    name: str
    request_type: type[BaseModel]
    handle: Callable[[Any], Iterable[BaseModel]]


@dataclass(frozen=True)
class RpcMethod(Generic[Request, Response]):
    """A method with one response, which must arrive within `timeout_seconds`."""

    name: str
    request_type: type[Request]
    response_type: type[Response]
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS

    def bind(self, handle: Callable[[Request], Response]) -> RpcHandler:
        return RpcHandler(self.name, self.request_type, lambda request: [handle(request)])


@dataclass(frozen=True)
class StreamingRpcMethod(Generic[Request, Response]):
    """A method with a stream of responses, each of which must arrive within `timeout_seconds` of the last."""

    name: str
    request_type: type[Request]
    response_type: type[Response]
    timeout_seconds: float = 60

    def bind(self, handle: Callable[[Request], Iterable[Response]]) -> RpcHandler:
        return RpcHandler(self.name, self.request_type, handle)


def get_control_target(state_directory: Path) -> str:
    return "unix:" + quote(get_socket_address(state_directory / "run" / "control.sock"))


def _get_qualified_name(error_type: type) -> str:
    return f"{error_type.__module__}.{error_type.__qualname__}"


def _make_grpc_handler(handler: RpcHandler) -> Any:
    def handle_call(content: bytes, context: Any) -> Iterator[bytes]:
        try:
            for response in handler.handle(handler.request_type.model_validate_json(content)):
                yield response.model_dump_json(by_alias=True).encode()
        except Exception as error:
            if not is_user_error(error):
                log.exception("Control method %s failed", handler.name)
                context.abort(grpc.StatusCode.INTERNAL, "")
            fallback_type = StorageError if isinstance(error, OSError) else ArgumentError
            error_type = type(error) if isinstance(error, AttuneError) else fallback_type
            type_names = " ".join(map(_get_qualified_name, error_type.__mro__))
            context.set_trailing_metadata([(_ERROR_TYPES_KEY, type_names)])
            message = format_error(error).encode(errors="backslashreplace")[:_MAX_ERROR_BYTES]
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, message.decode(errors="ignore"))

    return grpc.unary_stream_rpc_method_handler(handle_call)


@contextmanager
def serve_control(state_directory: Path, handlers: Iterable[RpcHandler]) -> Iterator[Callable[[bool], None]]:
    """Serve `handlers` on the control socket until the context exits.

    Args:
        state_directory: The daemon's state directory. The socket is `run/control.sock` in it.
        handlers: The bound methods.

    Yields:
        A function that sets the health service's status to serving (True) or not serving (False).
    """
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc

    server = grpc.server(ThreadPoolExecutor(32, "control"), options=_CHANNEL_OPTIONS)
    grpc_handlers = {handler.name: _make_grpc_handler(handler) for handler in handlers}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, grpc_handlers)])
    health_service = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)

    def set_healthy(is_healthy: bool) -> None:
        status = health_pb2.HealthCheckResponse
        health_service.set("", status.SERVING if is_healthy else status.NOT_SERVING)

    set_healthy(False)
    server.add_insecure_port(get_control_target(state_directory))
    server.start()
    try:
        yield set_healthy
    finally:
        server.stop(grace=None).wait(2)


def _find_error_type(type_names: list[str], base: type[AttuneError] = AttuneError) -> type[AttuneError]:
    """Return the most derived of `type_names` that is imported here and is constructed from a message."""
    for subclass in base.__subclasses__():
        if _get_qualified_name(subclass) in type_names and "__init__" not in vars(subclass):
            return _find_error_type(type_names, subclass)
    return base


class ControlClient:
    """Calls the methods of the daemon that owns `state_directory`.

    Args:
        state_directory: The daemon's state directory.
        start_command: The command that starts the daemon, for error messages.
    """

    def __init__(self, state_directory: Path, start_command: str) -> None:
        self._state_directory = state_directory
        self._start_command = start_command

    def call(self, method: RpcMethod[Request, Response], request: Request) -> Response:
        """Call `method` and return its response.

        Raises:
            DaemonNotRunningError: No daemon is running, or it stopped during the call.
            DaemonTimeoutError: No response arrived within `method.timeout_seconds`.
            AttuneError: The subclass that the handler raised.
        """
        (content,) = self._invoke(method.name, request, method.timeout_seconds)
        return method.response_type.model_validate_json(content)

    def stream(self, method: StreamingRpcMethod[Request, Response], request: Request) -> Iterator[Response]:
        """Call `method` and yield its responses. Raises as `call` does."""
        for content in self._invoke(method.name, request, method.timeout_seconds):
            yield method.response_type.model_validate_json(content)

    def _invoke(self, name: str, request: BaseModel, timeout_seconds: float) -> Iterator[bytes]:
        if not (self._state_directory / "run").is_dir():
            raise self._make_not_running_error()
        content = request.model_dump_json(by_alias=True).encode()
        with grpc.insecure_channel(get_control_target(self._state_directory), _CHANNEL_OPTIONS) as channel:
            responses = channel.unary_stream(f"/{SERVICE_NAME}/{name}")(content)
            while True:
                # A gRPC deadline would limit the whole stream, not the wait for each response.
                timer = threading.Timer(timeout_seconds, responses.cancel)
                timer.daemon = True
                timer.start()
                try:
                    response = next(responses, None)
                except grpc.RpcError as error:
                    code = grpc.StatusCode.DEADLINE_EXCEEDED if responses.cancelled() else error.code()
                    raise self._convert_error(error, code, name, timeout_seconds) from None
                finally:
                    timer.cancel()
                if response is None:
                    return
                yield response

    def _make_not_running_error(self) -> DaemonNotRunningError:
        return DaemonNotRunningError(
            f"No daemon is running in {self._state_directory}. Start it with `{self._start_command}`."
        )

    def _convert_error(self, error: Any, code: Any, name: str, timeout_seconds: float) -> AttuneError:
        daemon = f"The daemon in {self._state_directory}"
        match code:
            case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
                return self._make_not_running_error()
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return DaemonTimeoutError(
                    f"{daemon} did not respond to {name} within {timeout_seconds:g} s. "
                    "See its log, and restart it if this persists."
                )
            case grpc.StatusCode.UNIMPLEMENTED:
                return StateError(f"{daemon} runs another version of Attune. Restart it.")
            case grpc.StatusCode.FAILED_PRECONDITION:
                type_names = dict(error.trailing_metadata())[_ERROR_TYPES_KEY].split()
                return _find_error_type(type_names)(error.details())
        return DaemonInternalError(f"{daemon} failed with an unexpected error in {name}. See its log.")
