"""The only network-facing application: signed messages, and the transport's calls from enrolled sites."""

import asyncio
import logging
import re
from collections.abc import Callable

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from attune.errors import AttuneError, StorageError
from attune.federation.protocol import enrollment, site_messages
from attune.federation.protocol.envelope import SignedEnvelope, sign_message
from attune.federation.protocol.version import (
    ProtocolVersionError,
    check_protocol_version,
    make_version_headers,
    read_header_version,
)
from attune.federation.transport.base import (
    MAX_CLOCK_AHEAD_SECONDS,
    MAX_CLOCK_BEHIND_SECONDS,
    CallKind,
    CallParser,
    NodeCall,
)
from attune.service.prometheus import create_counter
from attune.utils.clock import get_utc_now
from attune_server.certificates import Credentials
from attune_server.context import CoordinatorContext
from attune_server.erasure.service import withdraw_site
from attune_server.gateway import limits
from attune_server.rounds.dispatcher import CallRejectedError, RequestDispatcher
from attune_server.rounds.response_handler import record_protocol_version
from attune_server.sites import evaluations, site_reports
from attune_server.sites import registry as site_registry
from attune_server.storage.entities import Site

# A handler returns the signed response, if the call has one.
SIGNED_MESSAGE_HANDLERS: dict[str, Callable[[CoordinatorContext, SignedEnvelope], SignedEnvelope | None]] = {
    enrollment.JOIN_PATH: site_registry.enroll_site,
    enrollment.ROTATE_PATH: site_registry.rotate_keys,
    site_messages.EVALUATION_PATH: evaluations.record_evaluation,
    site_messages.SITE_REPORT_PATH: site_reports.record_site_report,
    site_messages.WITHDRAWAL_PATH: withdraw_site,
}
_LAST_SEEN_RESOLUTION_SECONDS = 60
_DENIED_CALLS = create_counter(
    "attune_coordinator_denied_calls",
    "Calls that the gateway rejected.",
    "status",
    map(str, (400, 401, 403, 404, 408, 409, 413, 429, 503)),
)

log = logging.getLogger(__name__)


class Gateway:
    """An ASGI application.

    Attributes:
        credentials: The current TLS certificate.
        dispatcher: None while the transport starts.
    """

    def __init__(
        self, context: CoordinatorContext, credentials: Credentials, call_parser: CallParser
    ) -> None:
        self.credentials = credentials
        self.dispatcher: RequestDispatcher | None = None
        self._context, self._call_parser = context, call_parser
        self._site_limiter = limits.RateLimiter(*limits.SITE_RATE_LIMIT)
        self._unauthenticated_limiter = limits.RateLimiter(*limits.UNAUTHENTICATED_RATE_LIMIT)

    @property
    def is_ready(self) -> bool:
        return self.dispatcher is not None

    def is_online(self, site_name: str) -> bool:
        dispatcher = self.dispatcher
        return dispatcher is not None and dispatcher.is_online(site_name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._handle_request(Request(scope, receive))
        except CallRejectedError as error:
            response = PlainTextResponse(str(error), error.status, {"connection": "close"})
            _DENIED_CALLS.labels(error.status).inc()
        except ClientDisconnect:
            return
        except (OSError, StorageError, httpx.HTTPError) as error:
            log.warning("The gateway could not serve a call: %s", error)
            response = Response(status_code=503)
        response.headers.update(make_version_headers())
        await response(scope, receive, send)

    async def _handle_request(self, request: Request) -> Response:
        parser, repository = self._call_parser, self._context.repository
        path = request.scope["path"] if request.method == "POST" else ""
        kind, node_key = parser.get_call_kind(path), parser.get_claimed_node_key(request.headers)
        site = repository.find_site_by_node_key(node_key) if kind else None
        skew_seconds = parser.measure_clock_skew(request.headers, node_key) if site else None
        if kind and site and skew_seconds is not None:
            now = get_utc_now()
            if not site.last_seen or (now - site.last_seen).total_seconds() > _LAST_SEEN_RESOLUTION_SECONDS:
                await asyncio.to_thread(
                    repository.update_site, site.name, last_seen=now, clock_skew_seconds=skew_seconds
                )
            if -MAX_CLOCK_BEHIND_SECONDS < skew_seconds < MAX_CLOCK_AHEAD_SECONDS:
                return await self._handle_node_call(request, site, node_key, kind)
        if not self._unauthenticated_limiter.try_acquire(request.client.host if request.client else ""):
            raise CallRejectedError(429, "Too many calls. Try again in a minute.")
        if path != enrollment.HELLO_PATH and path not in SIGNED_MESSAGE_HANDLERS:
            raise CallRejectedError(401 if kind else 404)
        return await self._handle_signed_call(request, path)

    async def _handle_node_call(
        self, request: Request, site: Site, node_key: str, kind: CallKind
    ) -> Response:
        if not self._site_limiter.try_acquire(site.name):
            raise CallRejectedError(503, "Too many calls.")  # A node retries after 503, but not after 429.
        is_chunk = kind is CallKind.UPLOAD_CHUNK
        body = await _read_body(request, *(limits.CHUNK_BODY_LIMIT if is_chunk else limits.BODY_LIMIT))
        try:
            check_protocol_version(read_header_version(request.headers))
        except ProtocolVersionError as error:
            await asyncio.to_thread(record_protocol_version, self._context, site, error)
            # The site reconnects after 409, and then displays the response to its hello call.
            raise CallRejectedError(409) from None
        upload = self._call_parser.parse_upload(kind, body)
        call = NodeCall(node_key, kind, request.scope["path"], request.headers, body, upload)
        dispatcher = await self._wait_for_dispatcher()
        result = await dispatcher.handle_call(site, call, request.is_disconnected)
        return Response(result.body, result.status, result.headers)

    async def _wait_for_dispatcher(self) -> RequestDispatcher:
        for _ in range(150):
            if self.dispatcher:
                return self.dispatcher
            await asyncio.sleep(0.1)
        raise CallRejectedError(503)

    async def _handle_signed_call(self, request: Request, path: str) -> Response:
        """A site of any release displays the text of a 403 response."""
        is_report = path == site_messages.SITE_REPORT_PATH
        body = await _read_body(
            request, *(limits.REPORT_BODY_LIMIT if is_report else limits.ENROLLMENT_BODY_LIMIT)
        )
        try:
            check_protocol_version(read_header_version(request.headers))
            if path == enrollment.HELLO_PATH:
                return Response(self._sign_hello(body).signed_body)
            response = await asyncio.to_thread(
                SIGNED_MESSAGE_HANDLERS[path], self._context, SignedEnvelope(body)
            )
        except ProtocolVersionError as error:
            raise CallRejectedError(403, error.format_message("this site", "the coordinator")) from None
        except (OSError, StorageError):
            raise  # A storage failure gets 503, so that the site tries again.
        except AttuneError as error:
            log.warning("Rejected a call on %s: %s", path, error)
            raise CallRejectedError(403, str(error)) from None
        return Response(response.signed_body if response else b"")

    def _sign_hello(self, nonce: bytes) -> SignedEnvelope:
        if not re.fullmatch(rb"[0-9a-f]{64}", nonce):
            raise CallRejectedError(400)
        hello = enrollment.HelloResponse(
            nonce=nonce.decode(),
            time=get_utc_now(),
            software=enrollment.get_software_version(),
            authority=self.credentials.authority,
        )
        return sign_message(hello, self._context.signing_key)


async def _read_body(request: Request, max_bytes: int, timeout_seconds: float) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(timeout_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise CallRejectedError(413, f"The body of this call must not exceed {max_bytes} bytes.")
    except TimeoutError:
        raise CallRejectedError(408) from None
    return bytes(body)
