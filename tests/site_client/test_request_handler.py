from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from attune.bundle.serialization import Bundle, deserialize_weights, serialize_weights
from attune.federation.protocol.envelope import SignedEnvelope, parse_unverified_message, sign_message
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import JobRequest, JobStatusResponse, Phase
from attune.federation.security.keys import PrivateKeys
from attune.progress import ProgressEvent
from attune.utils.clock import get_utc_now
from attune.workflows import adapt as workflows
from attune_server.rounds import service as round_service
from attune_server.storage.entities import State
from attune_site.model_registry import ModelRegistry


def send_envelope(site, envelope):
    return parse_unverified_message(JobStatusResponse, site.handle_request(envelope))


def send_modified_request(federation, site, /, *, key=None, attachment=None, **changes):
    envelope, _ = federation.build_request(site)
    request = parse_unverified_message(JobRequest, envelope).replace(**changes)
    key = key or federation.context.signing_key
    return send_envelope(site, sign_message(request, key, attachment or envelope.attachment))


FOREIGN_REQUESTS = [
    ({"key": PrivateKeys().signing}, ErrorCode.BAD_SIGNATURE),
    ({"federation": "0" * 64}, ErrorCode.REPLAYED),
    ({"site": "south"}, ErrorCode.REPLAYED),
]


@pytest.mark.parametrize(("changes", "code"), FOREIGN_REQUESTS)
def test_foreign_request_starts_no_job(federation, changes, code):
    site = federation.add_site()
    federation.start_round()
    assert send_modified_request(federation, site, **changes).code is code
    assert (site.job_state, site.store.state.last_sequence) == (None, 0)


@pytest.mark.parametrize(("changes", "code"), [*FOREIGN_REQUESTS, ({"sequence": 1}, ErrorCode.REPLAYED)])
def test_refused_request_leaves_open_job_unchanged(federation, changes, code):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    response = send_modified_request(federation, site, job=None, **changes)
    assert (response.code, response.job_nonce, site.job_state.phase) == (code, None, Phase.PREPARING)


def test_replayed_request_is_refused_after_restart(federation):
    site = federation.add_site()
    federation.start_round()
    request, _ = federation.run_exchange(site)
    site.restart()
    response = send_envelope(site, request)
    assert response.code is ErrorCode.REPLAYED
    assert response.last_sequence == parse_unverified_message(JobRequest, request).sequence


@pytest.mark.parametrize("step", [timedelta(seconds=5), timedelta(days=2)])
def test_request_is_accepted_after_coordinator_clock_steps_back(federation, step):
    site = federation.add_site()
    federation.start_round()
    federation.run_exchange(site)
    response = send_modified_request(federation, site, sent_at=get_utc_now() - step)
    assert (response.phase, response.code) == (Phase.PREPARING, None)


def test_base_model_must_match_signature_and_job(federation):
    site = federation.add_site()
    federation.start_round()
    other_model = Bundle.load(federation.study.model).with_manifest(learned=False).to_bytes()
    swapped = SignedEnvelope(federation.build_request(site)[0].signed_body, other_model)
    assert send_envelope(site, swapped).code is ErrorCode.BAD_SIGNATURE
    assert send_modified_request(federation, site, attachment=other_model).code is ErrorCode.WRONG_MODEL
    assert not list(site.home.models_directory.glob("*"))


@pytest.mark.parametrize("code", [ErrorCode.NOT_FINITE, ErrorCode.WRONG_MODEL])
def test_invalid_head_is_not_activated(federation, code):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.DELIVERING)
    envelope, _ = federation.build_request(site)
    if code is ErrorCode.NOT_FINITE:
        head = {
            name: tensor * np.float32("nan")
            for name, tensor in deserialize_weights(envelope.attachment).items()
        }
        changes = {"attachment": serialize_weights(head)}
    else:
        changes = {
            "delivery": parse_unverified_message(JobRequest, envelope).delivery.replace(encoder="0" * 64)
        }
    response = send_modified_request(federation, site, **changes)
    assert (response.code, response.job_nonce) == (code, site.job_state.job.nonce)
    assert ModelRegistry(site.home).load_index().active is None


def test_approval_does_not_cover_changed_job(federation):
    site = federation.add_site(approve_jobs=True)
    federation.start_round()
    federation.run_job(site, until=State.JOB_APPROVAL)
    site.approve(1)
    job = site.job_state.job
    changed_job = job.replace(settings=job.settings.replace(epochs=50))
    assert send_modified_request(federation, site, job=changed_job).phase is Phase.JOB_APPROVAL


def test_cancellation_stops_training_at_next_step(federation, monkeypatch):
    completed_steps = []

    def train_until_cancelled(base, cohort, settings, runtime):
        for step in range(100):
            runtime.progress(ProgressEvent("adapt", step, 100))
            completed_steps.append(step)
            if step == 3:
                round_service.cancel_round(federation.context, None, None)
                federation.run_exchange(site)

    monkeypatch.setattr(workflows, "adapt_at_site", train_until_cancelled)
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site)
    assert (completed_steps, site.job_state.phase) == ([0, 1, 2, 3], Phase.IDLE)


def test_restart_resumes_from_checkpoint(federation, monkeypatch):
    adapt_at_site, runs = workflows.adapt_at_site, []

    def adapt_with_interruption(base, cohort, settings, runtime):
        runs.append([])

        def record_progress(event):
            if len(runs) == 1 and runtime.checkpoint.exists():
                raise KeyboardInterrupt
            runs[-1].append((event.stage, event.done))

        return adapt_at_site(base, cohort, settings, replace(runtime, progress=record_progress))

    monkeypatch.setattr(workflows, "adapt_at_site", adapt_with_interruption)
    site = federation.add_site(allow_unbounded=True)
    federation.start_round(epochs=3, method="paper")
    with pytest.raises(KeyboardInterrupt):
        federation.run_job(site)
    site.restart()
    federation.run_job(site, until=State.REFITTING)
    stage, done = runs[0][-1]
    assert min(resumed for name, resumed in runs[1] if name == stage) > done > 0
