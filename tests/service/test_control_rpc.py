import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from attune.errors import ArgumentError, DataUnavailableError, StateError, StorageError
from attune.schema.record import Record
from attune.service.control_rpc import (
    ControlClient,
    DaemonInternalError,
    DaemonNotRunningError,
    DaemonTimeoutError,
    EmptyRequest,
    RpcMethod,
    StreamingRpcMethod,
    get_control_target,
    serve_control,
)


class Number(Record):
    value: int


class CustomInitError(StateError):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


DOUBLE = RpcMethod("Double", Number, Number)
COUNT = StreamingRpcMethod("Count", Number, Number)
HANDLERS = [
    DOUBLE.bind(lambda request: Number(value=2 * request.value)),
    COUNT.bind(lambda request: (Number(value=index) for index in range(request.value))),
]


@pytest.fixture
def client(tmp_path):
    (tmp_path / "run").mkdir()
    return ControlClient(tmp_path, "attune serve")


@pytest.mark.parametrize("name", ["short", "a b%20?#ü", "long" * 50])
def test_control_socket_serves_calls_streams_and_health_under_any_path(tmp_path, name):
    state_directory = tmp_path / name
    (state_directory / "run").mkdir(parents=True)
    client = ControlClient(state_directory, "attune serve")
    with (
        serve_control(state_directory, HANDLERS) as set_healthy,
        grpc.insecure_channel(get_control_target(state_directory)) as channel,
    ):
        assert (state_directory / "run" / "control.sock").is_socket()
        assert client.call(DOUBLE, Number(value=2)) == Number(value=4)
        assert [number.value for number in client.stream(COUNT, Number(value=3))] == [0, 1, 2]
        for is_healthy, status in ((False, "NOT_SERVING"), (True, "SERVING")):
            set_healthy(is_healthy)
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert response.status == response.ServingStatus.Value(status)
    with pytest.raises(DaemonNotRunningError, match="attune serve"):
        client.call(DOUBLE, Number(value=2))


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_text"),
    [
        (DataUnavailableError("No scans: ü."), DataUnavailableError, "No scans: ü."),
        (DataUnavailableError("脳" * 5000), DataUnavailableError, "脳" * 600),
        (DataUnavailableError("Bad name \udcff."), DataUnavailableError, "Bad name \\udcff."),
        (CustomInitError("a", "b"), StateError, "a b"),
        (OSError("Read-only file system"), StorageError, "Read-only file system"),
        (KeyError("secret"), DaemonInternalError, "See its log"),
    ],
    ids=["subclass", "long", "surrogate", "custom_init", "os_error", "unexpected"],
)
def test_call_preserves_error_type(tmp_path, client, error, expected_type, expected_text):
    def raise_error(request):
        raise error

    with serve_control(tmp_path, [DOUBLE.bind(raise_error)]), pytest.raises(expected_type) as raised:
        client.call(DOUBLE, Number(value=1))
    assert type(raised.value) is expected_type
    assert expected_text in str(raised.value)


def test_call_rejects_invalid_request_and_unknown_method(tmp_path, client):
    with serve_control(tmp_path, HANDLERS):
        with pytest.raises(ArgumentError, match="value: Field required"):
            client.call(RpcMethod("Double", EmptyRequest, Number), EmptyRequest())
        with pytest.raises(StateError, match="another version of Attune"):
            client.call(RpcMethod("Unknown", EmptyRequest, Number), EmptyRequest())


def test_stream_times_out_when_handler_stops_responding(tmp_path, client):
    method, release = StreamingRpcMethod("Hang", Number, Number, timeout_seconds=2), threading.Event()

    def hang_after_first_response(request):
        yield request
        release.wait(60)

    with serve_control(tmp_path, [method.bind(hang_after_first_response)]):
        responses = client.stream(method, Number(value=1))
        assert next(responses) == Number(value=1)
        with pytest.raises(DaemonTimeoutError):
            next(responses)
        release.set()


def test_call_times_out_when_handler_hangs(tmp_path, client):
    method, release = RpcMethod("Hang", Number, Number, timeout_seconds=0.2), threading.Event()
    with serve_control(tmp_path, [method.bind(lambda request: release.wait(30) and request)]):
        with pytest.raises(DaemonTimeoutError, match=r"Hang within 0\.2 s"):
            client.call(method, Number(value=1))
        release.set()
