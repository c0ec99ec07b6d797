"""A site whose coordinator uses another protocol version."""

import threading

import httpx
import pytest

from attune.federation.protocol.enrollment import HelloResponse
from attune.federation.protocol.envelope import parse_unverified_message, sign_message
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import JobRequest, JobStatusResponse
from attune.federation.protocol.version import PROTOCOL_VERSION_HEADER, ProtocolVersionError
from attune.utils.clock import get_utc_now
from attune_server.storage.entities import State
from attune_site.connection.manager import ConnectionManager
from attune_site.diagnostics import run_diagnostics
from tests.support.in_process_site import mock_gateway

OUTDATED_SIDES = [(1, "Upgrade Attune at the coordinator"), (3, "Upgrade Attune at this site")]


@pytest.mark.parametrize(("version", "advice"), OUTDATED_SIDES)
def test_request_of_other_version_is_refused_and_job_waits(federation, caplog, version, advice):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    request = parse_unverified_message(JobRequest, federation.build_request(site)[0])
    state = site.store.state

    cancellation = sign_message(request.replace(version=version, job=None), federation.context.signing_key)
    response = parse_unverified_message(JobStatusResponse, site.handle_request(cancellation))

    assert (response.code, response.job_nonce, site.store.state) == (ErrorCode.PROTOCOL_VERSION, None, state)
    assert advice in site.get_status().connection_error
    assert advice in caplog.text
    federation.run_exchange(site)
    assert (site.get_status().connection_error, site.job_state) == (None, state.job_state)


@pytest.mark.parametrize(("version", "advice"), OUTDATED_SIDES)
def test_connection_and_doctor_name_side_to_upgrade(federation, monkeypatch, version, advice):
    def respond_to_hello(request):
        if version > 1:
            return httpx.Response(403, headers={PROTOCOL_VERSION_HEADER: str(version)})
        hello = HelloResponse(
            version=1, nonce=request.content.decode(), time=get_utc_now(), software="0.1.0", authority=""
        )
        return httpx.Response(200, content=sign_message(hello, federation.context.signing_key).signed_body)

    site = federation.add_site()
    mock_gateway(monkeypatch, respond_to_hello)
    membership = site.home.membership_file.read_bytes()
    connection = ConnectionManager(site.home, None, site.handle_request, threading.Event())

    with pytest.raises(ProtocolVersionError, match=advice):
        connection.serve_connection()
    assert advice in connection.connection_error
    (result,) = (result for result in run_diagnostics(site.home) if result.check == "versions")
    assert result.result == "failed"
    assert advice in result.message
    assert site.home.membership_file.read_bytes() == membership
