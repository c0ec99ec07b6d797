from datetime import timedelta

import pytest

from attune.errors import ConfigError, StateError
from attune_server import certificates
from attune_server.config import CoordinatorConfig
from attune_server.context import initialize_coordinator
from attune_server.diagnostics import run_diagnostics
from attune_server.gateway.limits import RateLimiter
from attune_server.state_directory import CoordinatorDirectory


@pytest.fixture
def context(tmp_path):
    config = CoordinatorConfig(address="127.0.0.1:18999")
    return initialize_coordinator(CoordinatorDirectory(tmp_path / "home"), config)


def get_certificate_result(directory):
    return {result.check: result.result for result in run_diagnostics(directory)}["certificate"]


def test_init_writes_private_files_and_never_replaces_keys(context):
    directory = context.directory
    assert all(path.stat().st_mode & 0o077 == 0 for path in [directory.root, *directory.root.iterdir()])
    with pytest.raises(StateError, match="already contains keys"):
        initialize_coordinator(directory, CoordinatorConfig(address="127.0.0.1:2"))
    assert directory.load_keys().signing == context.signing_key


@pytest.mark.parametrize(
    ("host", "days", "expected_result"),
    [("127.0.0.1", 10, "warning"), ("127.0.0.1", -1, "failed"), ("old.test", 365, "failed")],
)
def test_invalid_or_expiring_certificate_is_reported_and_renewed(context, host, days, expected_result):
    directory, config = context.directory, context.load_config()
    directory.certificate_file.write_bytes(certificates.issue_certificate(host, timedelta(days=days)))
    assert get_certificate_result(directory) == expected_result
    renewed = certificates.load_or_renew_credentials(directory, config)
    assert get_certificate_result(directory) == "ok"
    assert certificates.load_or_renew_credentials(directory, config).certificate == renewed.certificate


@pytest.mark.parametrize("mismatch", ["host", "key", "authority"])
def test_init_rejects_certificate_that_sites_would_reject(tmp_path, mismatch):
    chain_file, other_file = tmp_path / "chain.pem", tmp_path / "other.pem"
    chain_file.write_bytes(
        certificates.issue_certificate("other.test" if mismatch == "host" else "attune.test")
    )
    other_file.write_bytes(certificates.issue_certificate("attune.test"))
    key, authority = (other_file if mismatch == name else chain_file for name in ("key", "authority"))
    config = CoordinatorConfig(
        address="attune.test:443", certificate=chain_file, private_key=key, authority=authority
    )
    with pytest.raises(ConfigError, match=r"cannot serve attune\.test"):
        initialize_coordinator(CoordinatorDirectory(tmp_path / "home"), config)
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("localhost:9", ("127.0.0.1", 9)),
        ("127.0.0.1:9", ("127.0.0.1", 9)),
        ("[::1]:9", ("::1", 9)),
        ("mri.test:9", ("", 9)),
    ],
)
def test_loopback_address_listens_only_on_loopback(address, expected):
    assert CoordinatorConfig(address=address).listen_address == expected


def test_rate_limiter_has_one_bucket_per_caller():
    limiter = RateLimiter(calls_per_second=1e-6, burst_size=3)
    assert [limiter.try_acquire("a") for _ in range(5)] == [True] * 3 + [False] * 2
    assert limiter.try_acquire("b")
