"""Exchanges requests and responses with each site through a transport, one exchange at a time per site.

A node polls only after it has finished with the previous request. At each poll the previous response is
therefore either complete or lost, and no timeout is needed to tell which. The poll is then held until a
request is due, which avoids the node's three-second polling interval.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.messages import Phase
from attune.federation.transport.base import CallKind, CallResult, NodeCall, ServerTransport
from attune_server.context import CoordinatorContext
from attune_server.rounds import request_builder, response_handler
from attune_server.rounds.job_updates import fail_attempt, record_transfer
from attune_server.storage.entities import Site, SiteJob, State
from attune_server.storage.model_files import CorruptFileError

# A node abandons a call after 30 s.
POLL_TIMEOUT_SECONDS = 20
ONLINE_TIMEOUT_SECONDS = 45
# The delay after a failed exchange. It doubles with each consecutive failure.
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 2, 16
# Allows for the transport's framing around a response.
_UPLOAD_OVERHEAD_FACTOR = 1.01
_UNKNOWN_NONCE = "unknown"

log = logging.getLogger(__name__)


class CallRejectedError(Exception):
    """The gateway answers the call with this HTTP status and text."""

    def __init__(self, status: int, text: str = "") -> None:
        super().__init__(text)
        self.status = status


@dataclass
class Exchange:
    """A request that awaits its response, with the transport's ids of both."""

    request: request_builder.PendingRequest
    request_id: str
    response_ids: set[str] = field(default_factory=set)
    uploaded_bytes_by_chunk: dict[str, int] = field(default_factory=dict)

    @property
    def is_over_quota(self) -> bool:
        quota_bytes = _UPLOAD_OVERHEAD_FACTOR * self.request.max_response_bytes
        return sum(self.uploaded_bytes_by_chunk.values()) > quota_bytes


@dataclass
class SiteSession:
    """The volatile state of one site's connection. Losing it costs one repeated exchange."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Incremented by each poll and connect, which ends an older poll's wait.
    poll_generation: int = 0
    # In `time.monotonic` seconds.
    online_deadline: float = 0
    backoff_deadline: float = 0
    backoff_seconds: float = 0
    # The nonce of the job that the site may be working on.
    job_nonce: str | None = _UNKNOWN_NONCE
    needs_base_model: bool = False
    exchange: Exchange | None = None


class RequestDispatcher:
    """Serves the calls of authenticated nodes. It is replaced together with its transport."""

    def __init__(self, context: CoordinatorContext, transport: ServerTransport) -> None:
        self._context, self._transport = context, transport
        self._sessions: defaultdict[str, SiteSession] = defaultdict(SiteSession)

    def is_online(self, site_name: str) -> bool:
        return site_name in self._sessions and time.monotonic() < self._sessions[site_name].online_deadline

    async def handle_call(
        self, site: Site, call: NodeCall, is_disconnected: Callable[[], Awaitable[bool]]
    ) -> CallResult:
        """Serve one call. A poll processes the previous response, and waits for the next request.

        Args:
            site: The enrolled site that holds `call.node_key`.
            call: The node's call.
            is_disconnected: Returns whether the caller has closed its connection.

        Raises:
            CallRejectedError: 403 for an unsolicited upload, 413 for one over its quota, and 409 if the node
                must connect again.
        """
        session = self._sessions[site.name]
        is_leaving = call.kind is CallKind.DISCONNECT
        session.online_deadline = 0 if is_leaving else time.monotonic() + ONLINE_TIMEOUT_SECONDS
        if call.kind is CallKind.CONNECT:
            await self._register_node(session, call)
        elif not self._transport.is_registered(call.node_key):
            raise CallRejectedError(409, "The transport has restarted. Connect again.")
        elif call.kind is CallKind.POLL:
            await self._dispatch_next_request(site, session, call, is_disconnected)
        elif call.kind in (CallKind.UPLOAD_HEADER, CallKind.UPLOAD_CHUNK):
            _check_upload(session.exchange, call)
        has_request = call.kind is CallKind.POLL and session.exchange is not None
        return await asyncio.to_thread(self._transport.forward_call, call, has_pending_request=has_request)

    async def _register_node(self, session: SiteSession, call: NodeCall) -> None:
        session.poll_generation += 1
        async with session.lock:
            await asyncio.to_thread(self._transport.register_node, call)
            # The previous node's response may be signed by a key that has since been rotated.
            exchange, session.exchange = session.exchange, None
            session.backoff_seconds = session.backoff_deadline = 0
            if exchange:
                await asyncio.to_thread(
                    self._transport.discard_exchange, exchange.request_id, exchange.response_ids
                )

    async def _dispatch_next_request(
        self, site: Site, session: SiteSession, call: NodeCall, is_disconnected: Callable[[], Awaitable[bool]]
    ) -> None:
        session.poll_generation += 1
        generation, deadline = session.poll_generation, time.monotonic() + POLL_TIMEOUT_SECONDS
        repository = self._context.repository
        async with session.lock:
            await asyncio.to_thread(self._process_pending_response, site, session, call)
            while session.poll_generation == generation and repository.find_site_by_node_key(call.node_key):
                if await is_disconnected():
                    session.online_deadline = 0
                    break
                is_due, job = _select_request(session, repository.find_active_job(site.name))
                if is_due:
                    await asyncio.to_thread(self._send_request, site, session, call, job)
                if is_due or time.monotonic() > deadline:
                    return
                await asyncio.sleep(0.2 if job else 1)
        raise CallRejectedError(409)

    def _send_request(self, site: Site, session: SiteSession, call: NodeCall, job: SiteJob | None) -> None:
        try:
            envelope, request = request_builder.build_request(
                self._context, site.name, job, include_base_model=session.needs_base_model
            )
        except CorruptFileError as error:
            assert job
            log.error("Round %d, %s: %s", job.round, job.site, error)
            fail_attempt(self._context, job, ErrorCode.CORRUPT_FILE)
            return
        session.exchange = Exchange(request, self._transport.send_request(call.node_key, envelope))
        session.needs_base_model = False
        if job:
            session.job_nonce = job.nonce

    def _process_pending_response(self, site: Site, session: SiteSession, call: NodeCall) -> None:
        exchange, session.exchange = session.exchange, None
        if exchange is None:
            return
        # Reset below if the exchange succeeds. A site with a full disk, for example, sends an empty response.
        session.backoff_seconds = min(2 * session.backoff_seconds or MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        session.backoff_deadline = time.monotonic() + session.backoff_seconds
        request = exchange.request
        try:
            envelope = self._transport.collect_response(
                call, exchange.request_id, exchange.response_ids, request.max_response_bytes
            )
            if exchange.is_over_quota:
                raise JobError(ErrorCode.OVERSIZE)
        except JobError as error:
            response_handler.reject_response(self._context, site.name, request, error.code)
            envelope = None
        if request.job:
            record_transfer(
                self._context, request.job, to_site=request.size_bytes, from_site=len(envelope or b"")
            )
        if envelope and (
            response := response_handler.handle_response(self._context, site, request, envelope)
        ):
            session.backoff_seconds = session.backoff_deadline = 0
            session.needs_base_model = response.phase is Phase.NEEDS_MODEL
            if request.job is None:
                session.job_nonce = None


def _select_request(session: SiteSession, job: SiteJob | None) -> tuple[bool, SiteJob | None]:
    """Return whether a request is due, and for which job. A request without a job makes the site stop."""
    if time.monotonic() < session.backoff_deadline:
        return False, None
    if job is None or session.job_nonce not in (None, _UNKNOWN_NONCE, job.nonce):
        return session.job_nonce is not None, None
    return job.state is not State.REFITTING and job.is_due, job


def _check_upload(exchange: Exchange | None, call: NodeCall) -> None:
    """A site may upload only the response to its pending request, and only up to that response's size limit."""
    is_header = call.kind is CallKind.UPLOAD_HEADER
    if exchange is None or (is_header and call.upload.request_ids != (exchange.request_id,)):
        raise CallRejectedError(403)
    exchange.response_ids.update(call.upload.response_ids)
    sizes = exchange.uploaded_bytes_by_chunk
    # A retransmitted chunk counts once.
    chunk_id = f"header {len(sizes)}" if is_header else call.upload.chunk_id
    sizes[chunk_id] = max(len(call.body), sizes.get(chunk_id, 0))
    if exchange.is_over_quota:
        raise CallRejectedError(413)
