"""The gateway's checks on a real coordinator. The tests make a SuperNode's calls directly."""

import shutil
import time

import httpx
import pytest
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from attune.federation.protocol.enrollment import HELLO_PATH, JOIN_PATH
from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.protocol.version import PROTOCOL_VERSION, PROTOCOL_VERSION_HEADER, make_version_headers
from attune.federation.security.keys import PrivateKeys
from attune.federation.transport.flower._compat import assign_message_id, create_client
from attune.federation.transport.flower.codec import encode_envelope
from attune.federation.transport.flower.runtime_task import connect_unix_socket
from attune.federation.transport.flower.server import APP_PYPROJECT, build_app_bundle
from attune.utils.tls import create_tls_client_context
from attune_server.gateway import limits
from attune_site.connection.enrollment import load_membership
from tests.support.process_cluster import ProcessCluster


class ManualNode:
    def __init__(self, cluster, site, *, signer=None):
        key = site.home.load_keys().derive_node_key()
        self.auth = NodeAuthHttpInterceptor(signer or key, key.public_key())
        tls_context = create_tls_client_context(load_membership(site.home).authority)
        self.fleet = FleetHttpClient(f"https://127.0.0.1:{cluster.port}", interceptors=[self.auth])
        self.fleet._client = self.http = httpx.Client(
            verify=tls_context,
            headers=make_version_headers(),
            trust_env=False,
            timeout=60,
            base_url=self.fleet._base_url,
        )
        self.public_key = site.home.load_keys().derive_public_keys().node.encode()

    def activate(self):
        request = fleet.ActivateNodeRequest(public_key=self.public_key, heartbeat_interval=30)
        self.node = Node(node_id=self.fleet.ActivateNode(request).node_id)
        return self

    def get_http_status(self, path, body=b"", method="POST"):
        """Make a call with this node's credentials."""
        request = self.http.build_request(method, path, content=body)
        return self.auth.intercept(
            type("Call", (), {"request": request}), lambda _: self.http.send(request)
        ).status_code

    def pull(self):
        (request,) = self.fleet.PullMessages(fleet.PullMessagesRequest(node=self.node)).messages_list
        return message_from_proto(request)

    def push(self, request, envelope, *, repetitions=1):
        """Return the ids of the response's objects."""
        response = Message(encode_envelope(envelope), reply_to=request)
        assign_message_id(response)
        header, tree = (
            message_to_proto(remove_content_from_message(response)),
            objects.get_object_tree(response),
        )
        session = self.fleet.PushMessages(
            fleet.PushMessagesRequest(node=self.node, messages_list=[header], message_object_trees=[tree])
        )
        identifiers = {"node": self.node, "run_id": request.metadata.run_id, "session_id": session.session_id}
        response_objects = objects.get_all_nested_objects(response)
        for object_id, item in list(response_objects.items()) * repetitions:
            chunk = PushObjectRequest(object_id=object_id, object_content=item.deflate(), **identifiers)
            assert self.fleet.PushObject(chunk).stored
        return list(response_objects)

    def has_object(self, request, object_id):
        return self.fleet.PullObject(
            PullObjectRequest(node=self.node, run_id=request.metadata.run_id, object_id=object_id)
        ).object_found


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, study):
    with ProcessCluster(tmp_path_factory.mktemp("gateway"), study, gated=False) as cluster:
        cluster.start_coordinator()
        cluster.north, cluster.south = (
            cluster.add_site("north", study.north),
            cluster.add_site("south", study.south),
        )
        yield cluster


def test_only_allowed_fleet_methods_are_reachable(cluster):
    with connect_unix_socket(cluster.coordinator.home.run / "superlink.sock") as superlink:
        paths = set(superlink.get("/openapi.json").json()["paths"])
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task", "/v1/fleet/register-node"} <= paths
    node = ManualNode(cluster, cluster.north).activate()
    other_paths = {"/docs", "/openapi.json", "/v1/fleet/%2e%2e/control/start-run", "/v1/fleet/get-run/"}
    reachable = {
        path.removeprefix("/v1/fleet/") for path in paths | other_paths if node.get_http_status(path) != 404
    }
    assert reachable == {
        *("activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages"),
        *("get-run", "get-fab", "push-object", "pull-object", "confirm-message-received"),
    }
    assert node.get_http_status("/v1/fleet/get-run", method="GET") == 404


def test_node_call_requires_enrolled_key(cluster):
    node = ManualNode(cluster, cluster.north, signer=PrivateKeys().derive_node_key())
    assert node.http.post("/v1/fleet/pull-messages").status_code == 401
    # If only Flower verified the signature, this would get the gateway's 403 for an unsolicited upload.
    assert node.get_http_status("/v1/fleet/push-object") == 401


def test_oversized_body_is_rejected(cluster):
    node = ManualNode(cluster, cluster.north).activate()
    assert node.get_http_status("/v1/fleet/get-run", bytes(limits.BODY_LIMIT.max_bytes + 1)) == 413
    assert node.get_http_status("/v1/fleet/push-object", bytes(limits.CHUNK_BODY_LIMIT.max_bytes + 1)) == 413
    assert node.get_http_status(JOIN_PATH, bytes(limits.ENROLLMENT_BODY_LIMIT.max_bytes + 1)) == 413
    assert node.get_http_status(JOIN_PATH, b"nonsense") == 403


@pytest.mark.parametrize("reconnects", [False, True])
def test_finished_exchange_is_deleted_from_flower(cluster, reconnects):
    node = ManualNode(cluster, cluster.north).activate()
    cluster.start_round("--site", "north")
    request = node.pull()
    object_ids = [request.metadata.message_id, *node.push(request, SignedEnvelope(b"", b""))]
    assert all(node.has_object(request, object_id) for object_id in object_ids)
    node.activate() if reconnects else node.pull()
    assert not any(node.has_object(request, object_id) for object_id in object_ids)
    cluster.coordinator.run("round", "cancel")


def test_repeated_chunk_is_acknowledged_and_unannounced_chunk_is_not(cluster):
    node = ManualNode(cluster, cluster.north).activate()
    cluster.start_round("--site", "north")
    request = node.pull()
    node.push(request, SignedEnvelope(b"body", b"weights"), repetitions=2)
    unannounced = PushObjectRequest(node=node.node, run_id=request.metadata.run_id, object_id="0" * 64)
    assert not node.fleet.PushObject(unannounced).stored
    node.pull()
    # Only a complete upload gets as far as the signature check.
    *_, last_entry = cluster.coordinator.home.open_audit_log().read_entries()
    assert (last_entry.event, last_entry.details["code"]) == ("report refused", "bad_signature")
    cluster.coordinator.run("round", "cancel")


def test_round_start_resolves_table_in_callers_directory(cluster, tmp_path, monkeypatch):
    shutil.copy(cluster.study.source / "participants.tsv", tmp_path / "relative.tsv")
    monkeypatch.chdir(tmp_path)
    assert cluster.start_round("--table", "relative.tsv")["options"]["table"] == str(
        tmp_path / "relative.tsv"
    )
    cluster.coordinator.run("round", "cancel")


def test_undelivered_request_does_not_block_next_request(cluster):
    node = ManualNode(cluster, cluster.north).activate()
    cluster.start_round("--site", "north")
    node.get_http_status("/v1/fleet/pull-messages", b"Flower cannot read this, so the request stays queued")
    assert node.pull().metadata.dst_node_id == node.node.node_id
    cluster.coordinator.run("round", "cancel")


def test_upload_for_other_site_or_over_quota_is_rejected(cluster):
    north, south = (
        ManualNode(cluster, cluster.north).activate(),
        ManualNode(cluster, cluster.south).activate(),
    )
    cluster.start_round()
    north.pull()
    south_request = south.pull()
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        north.push(south_request, SignedEnvelope(b"forged"))
    with pytest.raises(httpx.HTTPStatusError, match="413"):
        south.push(south_request, SignedEnvelope(b"", b"".join(bytes([n]) * 2**21 for n in range(3))))
    south.pull()
    assert (cluster.get_job(cluster.south)["code"], cluster.get_job(cluster.north)["state"]) == (
        "oversize",
        "waiting",
    )
    cluster.coordinator.run("round", "cancel")


def test_app_submitted_on_coordinator_host_is_never_run(cluster, tmp_path):
    run_directory = cluster.coordinator.home.run
    assert run_directory.stat().st_mode & 0o777 == 0o700
    app = {"pyproject.toml": APP_PYPROJECT, "none.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    with connect_unix_socket(run_directory / "superlink.sock") as superlink:
        assert (
            create_client(ControlHttpClient, superlink)
            .StartRun(StartRunRequest(fab=build_app_bundle(app)))
            .run_id
        )
    time.sleep(3)  # Flower's own executor polls once a second.
    assert cluster.coordinator.get_flower_process().children(recursive=True) == []
    assert not (tmp_path / "ran").exists()


def test_site_with_earlier_protocol_version_is_told_to_upgrade(cluster):
    node = ManualNode(cluster, cluster.north)
    del node.http.headers[PROTOCOL_VERSION_HEADER]  # Release 0.1.0 sends no version.
    cluster.start_round("--site", "north")
    for path in (HELLO_PATH, JOIN_PATH):
        response = node.http.post(path, content="0" * 64)
        assert (response.status_code, response.headers[PROTOCOL_VERSION_HEADER]) == (
            403,
            str(PROTOCOL_VERSION),
        )
        assert "Upgrade Attune at this site" in response.text
    assert node.get_http_status("/v1/fleet/activate-node") == 409

    assert cluster.coordinator.get_status().sites_needing_upgrade == ["north"]
    assert "needs upgrade" in cluster.coordinator.run("site", "list").stdout
    assert b'site_protocol_mismatch{site="north"} 1' in cluster.coordinator.scrape_metrics()
    job = cluster.get_job(cluster.north)
    assert (job["state"], job["needs_upgrade"]) == ("waiting", True)
    cluster.coordinator.run("round", "cancel")


def test_unauthenticated_rate_limit_does_not_block_enrolled_site(cluster):
    node = ManualNode(cluster, cluster.north)
    assert any(node.http.post("/").status_code == 429 for _ in range(3000))
    assert node.activate().node.node_id
