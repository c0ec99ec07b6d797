import os
import socket

import httpx
import pytest

from attune.errors import AttuneError, ConfigError, DataError
from attune.federation.protocol.enrollment import HELLO_PATH, HelloResponse
from attune.federation.protocol.envelope import SignedEnvelope, sign_message
from attune.utils import atomic_io
from attune.utils.clock import get_utc_now
from attune_server.sites import registry as site_registry
from attune_site.connection.enrollment import join_federation
from attune_site.connection.gateway_client import GatewayUnreachableError, RequestRefusedError
from attune_site.state_directory import SiteDirectory
from tests.support.in_process_site import mock_gateway


class JoinScenario:
    def __init__(self, federation, monkeypatch):
        self.federation, self.invite = federation, federation.create_invite("north")
        self.home = SiteDirectory(federation.directory / "north")
        self.loses_response = False
        mock_gateway(monkeypatch, self.handle_request)

    def handle_request(self, request):
        context = self.federation.context
        if request.url.path == HELLO_PATH:
            hello = HelloResponse(
                nonce=request.content.decode(),
                time=get_utc_now(),
                software="1",
                authority=self.invite.authority,
            )
            return httpx.Response(200, content=sign_message(hello, context.signing_key).signed_body)
        try:
            site_registry.enroll_site(context, SignedEnvelope(request.content))
        except AttuneError as error:
            return httpx.Response(403, text=str(error))
        if self.loses_response:
            raise httpx.ReadTimeout("timed out")
        return httpx.Response(200)

    def join(self, home=None):
        return join_federation(home or self.home, self.invite, {"data": self.federation.study.north})

    def assert_enrolled(self):
        assert self.home.is_set_up()
        assert (
            self.federation.repository.find_site("north").signing_key
            == self.home.load_keys().derive_public_keys().signing
        )
        assert self.home.open_audit_log().verify() >= 2
        assert self.home.load_keys().signing not in self.home.join_attempt_file.read_text()


@pytest.fixture
def scenario(federation, monkeypatch):
    return JoinScenario(federation, monkeypatch)


def test_join_succeeds_again_after_lost_response(scenario):
    scenario.loses_response = True
    with pytest.raises(GatewayUnreachableError):
        scenario.join()
    scenario.loses_response = False
    scenario.join()
    scenario.assert_enrolled()


@pytest.mark.parametrize("completed_write_count", range(1, 9))
def test_join_succeeds_again_after_crash(scenario, monkeypatch, completed_write_count):
    sync_to_disk, written_directories = atomic_io.sync_to_disk, []

    def crash_after_write(path):
        sync_to_disk(path)
        if path == scenario.home.root:
            written_directories.append(path)
            if len(written_directories) == completed_write_count:
                raise KeyboardInterrupt

    monkeypatch.setattr(atomic_io, "sync_to_disk", crash_after_write)
    with pytest.raises(KeyboardInterrupt):
        scenario.join()
    scenario.join()
    scenario.assert_enrolled()


def test_used_invite_is_refused_for_another_home_and_leaves_no_files(scenario, tmp_path):
    scenario.join()
    with pytest.raises(RequestRefusedError, match="only once"):
        scenario.join(SiteDirectory(tmp_path / "other"))
    assert not (tmp_path / "other").exists()


def test_revoked_site_joins_with_new_invite_and_keeps_audit_log(scenario, federation):
    scenario.join()
    site_registry.revoke_site(federation.context, "north")
    scenario.invite = federation.create_invite("north")
    scenario.join()
    scenario.assert_enrolled()
    assert [entry.event for entry in scenario.home.open_audit_log().read_entries()] == [
        "begun",
        "sent",
        "sent",
    ]


@pytest.mark.parametrize(
    ("environment", "error_type", "message"),
    [
        ({"ALL_PROXY": "socks5://127.0.0.1:{port}"}, ConfigError, "ALL_PROXY"),
        ({"NO_PROXY": "fd00::/8"}, GatewayUnreachableError, "Cannot reach"),
    ],
)
def test_unusual_proxy_variables_give_user_error(
    federation, monkeypatch, tmp_path, environment, error_type, message
):
    # A port that is bound but not listening refuses connections.
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        port = closed_port.getsockname()[1]
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value.format(port=port))
        invite = federation.create_invite("north").replace(address=f"127.0.0.1:{port}")
        with pytest.raises(error_type, match=message):
            join_federation(SiteDirectory(tmp_path / "north"), invite, {"data": federation.study.north})


def test_join_needs_scans_unless_they_will_come_from_pacs(scenario, tmp_path):
    with pytest.raises(DataError):
        join_federation(scenario.home, scenario.invite, {"data": tmp_path / "new"})
    join_federation(scenario.home, scenario.invite, {"data": tmp_path / "new", "pacs": "ARCHIVE@127.0.0.1:1"})
    scenario.assert_enrolled()
