from datetime import timedelta

import pytest

from attune.federation.protocol.enrollment import HelloResponse
from attune.utils.clock import get_utc_now
from attune_site import diagnostics


@pytest.fixture
def run_doctor(federation, monkeypatch):
    def run_with_clock_offset(seconds_behind=0, **settings):
        site = federation.add_site(**settings)
        coordinator_time = get_utc_now() + timedelta(seconds=seconds_behind)
        hello = HelloResponse(nonce="0" * 64, time=coordinator_time, software="0.0.1", authority="")
        monkeypatch.setattr(diagnostics.enrollment, "refresh_membership", lambda *_: (hello, site.membership))
        monkeypatch.setattr(diagnostics.gateway_client, "register_keys", lambda *_, **__: None)
        return {result.check: result for result in diagnostics.run_diagnostics(site.home)}

    return run_with_clock_offset


@pytest.mark.parametrize(
    ("seconds_behind", "expected"), [(0, "ok"), (-30, "failed"), (60, "warning"), (400, "failed")]
)
def test_doctor_fails_clock_that_transport_rejects(run_doctor, seconds_behind, expected):
    results = run_doctor(seconds_behind)
    assert (results["clock"].result, results["versions"].result) == (expected, "warning")
    assert expected == "ok" or "timedatectl" in results["clock"].message


def test_doctor_counts_participants(run_doctor):
    result = run_doctor(min_participants=50)["data"]
    assert (result.result, result.message[:15]) == ("failed", "32 participants")
