import asyncio
import json

import pytest

from attune.federation.protocol.envelope import SIGNATURE_BYTES, SignedEnvelope, sign_message
from attune.federation.protocol.messages import JobStatusResponse
from attune.federation.transport.base import CallKind, NodeCall, Upload
from attune.federation.transport.in_memory import InMemoryTransport
from attune_server.rounds import dispatcher as dispatcher_module
from attune_server.rounds.dispatcher import CallRejectedError, RequestDispatcher
from attune_server.rounds.service import cancel_round
from attune_server.sites.registry import revoke_site
from tests.server.corruption import zero_second_half


class Node:
    """Makes one site's calls on a dispatcher with an in-memory transport."""

    def __init__(self, federation, runner):
        self.federation, self.runner, self.site = federation, runner, federation.add_site()
        self.record = federation.repository.find_site(self.site.name)
        self.transport = InMemoryTransport()
        self.dispatcher = RequestDispatcher(federation.context, self.transport)

    async def call_async(self, kind, *, is_disconnected=False, **fields):
        async def check_disconnected():
            return is_disconnected

        call = NodeCall(self.record.node_key, kind, **fields)
        return await self.dispatcher.handle_call(self.record, call, check_disconnected)

    def call(self, kind, **fields):
        """Return the HTTP status."""
        try:
            return self.runner.run(self.call_async(kind, **fields)).status
        except CallRejectedError as error:
            return error.status

    def poll(self):
        """Return the pending request as JSON, or None."""
        assert self.call(CallKind.POLL) == 200
        assert len(self.transport.requests) <= 1
        for request in self.transport.requests.values():
            return json.loads(request.signed_body[SIGNATURE_BYTES:])
        return None

    def respond(self, handle_request=None):
        ((request_id, request),) = self.transport.requests.items()
        self.transport.responses[request_id] = (handle_request or self.site.handle_request)(request)

    @property
    def job(self):
        return self.federation.get_job(self.site)


@pytest.fixture
def node(federation, monkeypatch):
    """A connected node. A poll returns at once, and a failed exchange causes no backoff."""
    monkeypatch.setattr(dispatcher_module, "POLL_TIMEOUT_SECONDS", -1)
    monkeypatch.setattr(dispatcher_module, "MIN_BACKOFF_SECONDS", 0)
    with asyncio.Runner() as runner:
        node = Node(federation, runner)
        assert node.call(CallKind.POLL) == 409
        assert node.call(CallKind.CONNECT) == 200
        yield node


def test_idle_site_gets_one_stop_request(node):
    assert node.poll()["job"] is None
    node.respond()
    assert node.poll() is None


def test_base_model_is_attached_only_after_site_requests_it(node, federation):
    round_, attachment_sizes = federation.start_round(), []
    for _ in range(3):
        node.poll()
        attachment_sizes += [len(request.attachment) for request in node.transport.requests.values()]
        node.respond()
    assert attachment_sizes == [0, round_.base_bytes, 0]
    assert (node.job.state, node.job.bytes_to_site > round_.base_bytes) == ("preparing", True)


def test_lost_response_is_requested_again_with_higher_sequence(node, federation):
    federation.start_round()
    first, second = node.poll(), node.poll()
    assert (second["job"], second["sequence"], node.job.state) == (
        first["job"],
        first["sequence"] + 1,
        "waiting",
    )


def test_failed_exchange_delays_next_request_until_reconnect(node, federation, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "MIN_BACKOFF_SECONDS", 1000)
    monkeypatch.setattr(dispatcher_module, "MAX_BACKOFF_SECONDS", 1000)
    federation.start_round()
    node.poll()
    assert node.poll() is None
    node.call(CallKind.CONNECT)
    assert node.poll()["job"]["round"] == 1


def test_cancelled_job_is_stopped_before_next_job_starts(node, federation):
    federation.start_round()
    node.poll()
    node.respond()
    cancel_round(federation.context, None, None)
    federation.start_round()
    assert node.poll()["job"] is None
    assert federation.repository.find_job(1, "north").state == "cancelled"
    node.respond()
    assert node.poll()["job"]["round"] == 2


def test_reconnect_discards_pending_exchange(node, federation):
    federation.start_round()
    node.poll()
    node.respond()
    node.call(CallKind.CONNECT)
    assert (node.transport.requests, node.transport.responses, node.job.state) == ({}, {}, "waiting")


def test_newer_poll_ends_older_poll(node, monkeypatch):
    node.poll()
    node.respond()
    monkeypatch.setattr(dispatcher_module, "POLL_TIMEOUT_SECONDS", 60)

    async def poll_twice():
        older = node.call_async(CallKind.POLL)
        return await asyncio.gather(
            older, node.call_async(CallKind.POLL, is_disconnected=True), return_exceptions=True
        )

    assert [error.status for error in node.runner.run(poll_twice())] == [409, 409]


def test_site_is_offline_after_disconnect(node):
    assert (node.dispatcher.is_online("north"), node.dispatcher.is_online("south")) == (True, False)
    node.call(CallKind.DISCONNECT)
    assert not node.dispatcher.is_online("north")
    assert (node.call(CallKind.POLL, is_disconnected=True), node.dispatcher.is_online("north")) == (
        409,
        False,
    )


def test_revoked_site_gets_no_request(node, federation):
    revoke_site(federation.context, "north")
    assert (node.call(CallKind.POLL), node.transport.requests) == (409, {})


def test_upload_must_answer_pending_request(node):
    assert node.call(CallKind.UPLOAD_CHUNK, upload=Upload("a")) == 403
    node.poll()
    (request_id,) = node.transport.requests
    assert node.call(CallKind.UPLOAD_HEADER, upload=Upload(request_ids=("other",))) == 403
    assert node.call(CallKind.UPLOAD_HEADER, upload=Upload(request_ids=(request_id,))) == 200


def test_upload_quota_counts_repeated_chunk_once(node, federation):
    chunk = bytes(2**20 + federation.start_round().encoder_bytes)
    node.poll()
    statuses = [node.call(CallKind.UPLOAD_CHUNK, body=chunk, upload=Upload(name)) for name in "aab"]
    node.poll()
    assert (statuses, node.job.state, node.job.code) == ([200, 200, 413], "failed", "oversize")


def test_unauthenticated_response_leaves_job_open(node, federation):
    federation.start_round()
    node.poll()
    node.respond(lambda request: SignedEnvelope(bytes(100)))
    node.poll()
    assert (node.job.state, node.job.code) == ("waiting", "bad_signature")
    node.respond()
    node.poll()
    assert (node.job.state, node.job.code) == ("shipping", None)


def test_corrupt_base_model_is_not_sent(node, federation):
    path = federation.context.directory.get_base_model_file(federation.start_round().base)
    zero_second_half(path)
    node.poll()
    node.respond()
    assert (node.poll(), node.job.state, node.job.code) == (None, "failed", "corrupt_file")


def test_job_waits_for_site_with_earlier_protocol_version(node, federation):
    def respond_with_version_1(request):
        response = JobStatusResponse(
            version=1,
            federation=federation.context.federation_id,
            site="north",
            request_digest=request.message_digest,
            software="0.1.0",
            phase="failed",
            code="malformed",
        )
        return sign_message(response, node.site.home.load_keys().signing)

    federation.start_round()
    node.poll()
    node.respond(respond_with_version_1)
    node.poll()
    node.record = federation.repository.find_site("north")
    assert (node.job.state, node.job.attempt, node.record.needs_upgrade) == ("waiting", 1, True)
    node.respond()
    node.poll()
    assert (node.job.state, federation.repository.find_site("north").needs_upgrade) == ("shipping", False)
