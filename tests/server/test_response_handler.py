import numpy as np
import pytest

from attune.bundle.serialization import Bundle, serialize_weights
from attune.federation.protocol.envelope import parse_unverified_message, sign_message
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import (
    JobStatusResponse,
    SharedAcceptance,
    SharedCheck,
    SharedSummary,
    UpdateProtection,
)
from attune.federation.security.keys import PrivateKeys
from attune.privacy.update import make_empty_update
from attune_server.rounds.service import cancel_round
from tests.server.site_messages import BUDGET

SUMMARY = SharedSummary(participants=30, scans=30, epochs=1, losses=(1,), auxiliary=())
NOISE = UpdateProtection(kind="noise", noise_multiplier=1.5)
ACCEPTED = SharedAcceptance(accepted=True, checks=())


@pytest.fixture
def respond(federation):
    """A function that answers north's request with an update, and returns north's job."""
    north, south = federation.add_site("north"), federation.add_site("south")
    round_ = federation.start_round()
    _, pending = federation.build_request(north)
    update = make_empty_update(Bundle.load(federation.study.model), round_.settings)

    def respond(serialize=serialize_weights, key=None, **changes):
        fields = {
            "federation": federation.context.federation_id,
            "site": "north",
            "request_digest": pending.message_digest,
            "software": "1",
            "round": 1,
            "job_nonce": pending.job.nonce,
            "phase": "adapted",
            "protection": NOISE,
            "privacy": BUDGET,
        }
        response = JobStatusResponse(**fields | changes)
        envelope = sign_message(response, key or north.home.load_keys().signing, serialize(update))
        south_state = federation.get_job(south).state
        federation.handle_response(north, pending, envelope)
        assert federation.get_job(south).state == south_state
        job = federation.get_job(north)
        assert federation.context.directory.get_encoder_file(1, "north").exists() == (
            job.state == "refitting"
        )
        return job

    return respond


def corrupt_largest_tensor(transform):
    def serialize(weights):
        name = max(weights, key=lambda name: weights[name].size)
        return serialize_weights(weights | {name: transform(weights[name])})

    return serialize


def get_audit_events(federation):
    return [entry.event for entry in federation.context.audit_log.read_entries()]


def test_valid_update_is_stored_and_audited_by_digest(respond, federation):
    job = respond()
    assert (job.state, job.protection, job.privacy) == ("refitting", NOISE, BUDGET)
    (entry,) = [entry for entry in federation.context.audit_log.read_entries() if entry.event == "received"]
    assert entry.details["report"].keys() == {"version", "federation", "site", "answers", "round", "job"}


def test_outcome_of_private_job_must_have_no_values(federation):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until="checking")
    site.run_pending_step()
    request, pending = federation.build_request(site)
    response = parse_unverified_message(JobStatusResponse, site.handle_request(request))
    checks = (SharedCheck(name="estimated_accuracy", passed=True, value=0.9, limit=0.6),)
    response = response.replace(acceptance=response.acceptance.replace(checks=checks))
    federation.handle_response(site, pending, sign_message(response, site.home.load_keys().signing))
    job = federation.get_job(site)
    assert (job.state, job.code, job.acceptance) == ("failed", "malformed", None)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"serialize": corrupt_largest_tensor(np.ravel)}, ErrorCode.WRONG_TENSORS),
        ({"serialize": corrupt_largest_tensor(lambda tensor: tensor * np.nan)}, ErrorCode.NOT_FINITE),
        ({"serialize": lambda weights: serialize_weights(weights, {"pad": "x" * 2**21})}, ErrorCode.OVERSIZE),
        ({"serialize": lambda _: b"not weights"}, ErrorCode.MALFORMED),
        ({"protection": None}, ErrorCode.MALFORMED),
        ({"protection": UpdateProtection(kind="unbounded")}, ErrorCode.MALFORMED),
        ({"summary": SUMMARY}, ErrorCode.MALFORMED),
        ({"phase": "checking"}, ErrorCode.MALFORMED),
        ({"phase": "delivered", "model": "0" * 16, "acceptance": ACCEPTED}, ErrorCode.MALFORMED),
    ],
)
def test_invalid_response_fails_only_its_job(respond, federation, changes, code):
    job = respond(**changes)
    assert (job.state, job.code, job.reason) == ("failed", code, code.description)
    assert "report refused" in get_audit_events(federation)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"key": PrivateKeys().signing}, ErrorCode.BAD_SIGNATURE),
        ({"request_digest": "0" * 64}, ErrorCode.REPLAYED),
        ({"federation": "0" * 64}, ErrorCode.REPLAYED),
        ({"site": "south"}, ErrorCode.REPLAYED),
        ({"round": 2}, ErrorCode.REPLAYED),
        ({"job_nonce": "0" * 64}, ErrorCode.REPLAYED),
    ],
)
def test_unauthenticated_or_replayed_response_is_refused_and_job_waits(respond, federation, changes, code):
    job = respond(**changes)
    assert (job.state, job.attempt, job.code) == ("waiting", 1, code)
    assert "report refused" in get_audit_events(federation)
    assert respond().state == "refitting"


@pytest.mark.parametrize("code", ["replayed", "bad_signature", "malformed", "bad_config", "protocol_version"])
def test_request_refused_by_site_leaves_job_open(respond, code):
    job = respond(phase="failed", code=code, round=None, job_nonce=None)
    assert (job.state, job.attempt, job.code) == ("waiting", 1, code)


@pytest.mark.parametrize(("reported_round", "expected_id"), [(7, 8), (10**9, 2)])
def test_next_round_number_follows_only_plausible_report(respond, federation, reported_round, expected_id):
    respond(latest_round=reported_round)
    assert federation.start_round().id == expected_id


def test_stale_response_does_not_change_cancelled_job(respond, federation):
    cancel_round(federation.context, 1, "north")
    job = respond(phase="adapting")
    assert (job.state, job.code) == ("cancelled", None)


def test_reason_for_waiting_is_shown_until_site_continues(respond):
    assert (
        respond(phase="preparing", code="data_unavailable").reason == ErrorCode.DATA_UNAVAILABLE.description
    )
    assert respond(phase="preparing").reason is None


def test_replayed_response_cannot_answer_second_request(federation):
    site = federation.add_site()
    federation.start_round()
    _, response = federation.run_exchange(site)
    assert federation.handle_response(site, federation.build_request(site)[1], response) is None
    assert (federation.get_job(site).state, federation.get_job(site).code) == ("shipping", "replayed")
