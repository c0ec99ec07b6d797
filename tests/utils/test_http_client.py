"""Proxy selection and TLS verification. Connections go only to a loopback server that the test starts."""

import os
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from attune.errors import ConfigError
from attune.utils.http_client import create_http_client, resolve_proxy
from attune.utils.tls import create_tls_client_context

PROXY = "http://proxy.example.org:3128"


@pytest.fixture(autouse=True)
def unset_proxy_variables(monkeypatch):
    for variable in list(os.environ):
        if variable.lower().endswith("_proxy"):
            monkeypatch.delenv(variable)


def issue_certificate(common_name, extension, issuer=None):
    """Return a certificate and its key. It has no key usage or key identifiers, which strict mode requires."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={common_name}")
    issuer_name, issuer_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1)
    )
    return builder.add_extension(extension, critical=True).sign(issuer_key, hashes.SHA256()), key


class NoContentHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield the address of an HTTPS server, and the PEM certificates of its CAs and of an unrelated one."""
    ca_extension = x509.BasicConstraints(ca=True, path_length=None)
    issued = {name: issue_certificate(name, ca_extension) for name in ("root", "unrelated")}
    issued["intermediate"] = issue_certificate("intermediate", ca_extension, issued["root"])
    host_extension = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    issued["leaf"] = issue_certificate("leaf", host_extension, issued["intermediate"])
    pems = {name: pair[0].public_bytes(serialization.Encoding.PEM).decode() for name, pair in issued.items()}
    key_pem = issued["leaf"][1].private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    chain_file = tmp_path_factory.mktemp("tls") / "chain.pem"
    chain_file.write_text(key_pem.decode() + pems["leaf"] + pems["intermediate"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain_file)
    with HTTPServer(("127.0.0.1", 0), NoContentHandler) as https_server:
        https_server.socket = context.wrap_socket(https_server.socket, server_side=True)
        threading.Thread(target=https_server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{https_server.server_port}", pems
        https_server.shutdown()


def get_status_code(address, trusted_pem, **request_options):
    context = create_tls_client_context(trusted_pem)
    with create_http_client(address, tls_context=context, timeout_seconds=30) as client:
        return client.get("/", **request_options).status_code


@pytest.mark.parametrize("anchor", ["root", "intermediate"])
def test_tls_context_accepts_partial_chain_and_non_strict_ca(server, anchor):
    """With default flags, Python 3.11 rejects the intermediate anchor, and Python 3.13 rejects both."""
    address, pems = server
    assert get_status_code(address, pems[anchor]) == 204


def test_tls_context_rejects_other_ca_and_other_host_name(server):
    address, pems = server
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        get_status_code(address, pems["unrelated"])
    with pytest.raises(httpx.ConnectError, match="Hostname mismatch"):
        get_status_code(address, pems["root"], extensions={"sni_hostname": "attune.example.org"})


def test_tls_context_trusts_only_given_certificates_and_ignores_comments(server):
    _, pems = server
    context = create_tls_client_context("\ufeff# Klinikum Würzburg\r\n" + pems["root"].replace("\n", "\r\n"))
    assert context.cert_store_stats()["x509"] == 1


@pytest.mark.parametrize(
    "pem", ["", "text", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"]
)
def test_tls_context_rejects_invalid_pem(pem):
    with pytest.raises(ConfigError, match="PEM"):
        create_tls_client_context(pem)


@pytest.mark.parametrize(
    "variables",
    [
        {"NO_PROXY": "fd00::/8,[::1],fe80::/10"},
        {"ALL_PROXY": "socks5://proxy.example.org:1080", "NO_PROXY": "127.0.0.0/8"},
        {"HTTP_PROXY": "socks://proxy.example.org:port"},
    ],
    ids=["ipv6-range", "excluded-socks", "http-only"],
)
def test_client_connects_despite_inapplicable_proxy_variables(server, monkeypatch, variables):
    address, pems = server
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert resolve_proxy(address) is None
    assert get_status_code(address, pems["root"]) == 204


@pytest.mark.parametrize(
    "url", ["socks5://ann:secret@host:1080", "http://ann:secret@host:port", "http://", "http://host:99999"]
)
def test_unusable_proxy_raises_error_without_password(monkeypatch, url):
    monkeypatch.setenv("ALL_PROXY", url)
    with pytest.raises(ConfigError, match="ALL_PROXY must be an http") as raised:
        create_http_client("attune.example.org:8443", tls_context=False, timeout_seconds=1)
    assert "secret" not in str(raised.value)


def test_resolve_proxy_prefers_config_then_https_proxy(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://proxy.example.org:1080")
    monkeypatch.setenv("HTTPS_PROXY", PROXY.removeprefix("http://"))
    assert resolve_proxy("attune.example.org:8443") == PROXY
    monkeypatch.setenv("NO_PROXY", "*")
    assert resolve_proxy("attune.example.org:8443", "http://other.example.org") == "http://other.example.org"


@pytest.mark.parametrize(
    ("address", "no_proxy", "is_direct"),
    [
        ("attune.example.org:8443", "localhost, example.org", True),
        ("Attune.example.org:8443", "*.EXAMPLE.org", True),
        ("attune.example.org:8443", ".example.org:8443", True),
        ("attune.example.org:8443", "example.org:443", False),
        ("attune.example.org:8443", "ample.org,,fd00::/8", False),
        ("192.0.2.10:8443", "192.0.2.0/24", True),
        ("192.0.2.10:8443", "192.0.2.1,fd00::/8", False),
        ("[2001:db8::1]:8443", "2001:db8::/32", True),
        ("[2001:db8::1]:8443", "[2001:db8::1]:8443", True),
        ("[2001:db8::1]:8443", "::1,10.0.0.0/8", False),
    ],
)
def test_resolve_proxy_applies_no_proxy(monkeypatch, address, no_proxy, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert resolve_proxy(address) == (None if is_direct else PROXY)
