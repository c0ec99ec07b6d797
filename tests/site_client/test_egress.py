import errno
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, seed
from hypothesis import strategies as st

from attune.bundle.serialization import deserialize_weights, serialize_weights
from attune.errors import DataError, DeviceError, DeviceOutOfMemoryError, DivergenceError, ModelError
from attune.federation.protocol.envelope import parse_unverified_message
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import JobStatusResponse, SharedCheck, UpdateProtection
from attune.federation.security.audit_log import AuditLog
from attune.schema.results import Acceptance, AcceptanceCheck, AdaptSummary, TaskError
from attune.schema.settings import AdaptSettings
from attune.utils.hashing import compute_sha256
from attune.workflows import adapt as workflows
from attune_server.storage.entities import State
from attune_site.jobs import executor
from attune_site.model_registry import ModelRegistry
from attune_site.policy import Policy
from attune_site.privacy.egress import filter_summary
from tests.support.in_process_site import set_acceptance, update_site_config


def test_audit_log_lists_every_response(federation):
    site = federation.add_site()
    federation.start_round()
    responses = [response for _, response in federation.run_job(site)]
    entries = [entry.details for entry in site.home.open_audit_log().read_entries() if entry.event == "sent"]
    assert [JobStatusResponse(**entry["report"]) for entry in entries] == [
        parse_unverified_message(JobStatusResponse, response) for response in responses
    ]
    assert [(entry["bytes"], entry["receipt"]) for entry in entries] == [
        (len(response), response.message_digest) for response in responses
    ]
    (encoder,) = [response.attachment for response in responses if response.attachment]
    assert [entry["encoder"]["sha256"] for entry in entries if entry["encoder"]] == [compute_sha256(encoder)]


def test_private_round_sends_no_other_value_from_data(federation, monkeypatch):
    checks = (
        AcceptanceCheck(name="score_distribution", passed=False, value=2.5, limit=1),
        AcceptanceCheck(name="estimated_accuracy", passed=True, value=0.8, limit=0.6),
    )
    set_acceptance(monkeypatch, Acceptance(accepted=False, checks=checks))
    site = federation.add_site(allow_unbounded=True)
    federation.start_round()
    exchanges = federation.run_job(site, until=State.PREPARING)
    site.store.percent = 45
    exchanges += [federation.run_exchange(site), *federation.run_job(site)]

    responses = [parse_unverified_message(JobStatusResponse, response) for _, response in exchanges]
    assert {(response.percent, response.summary) for response in responses} == {(0, None)}
    assert responses[-1].acceptance.checks == (SharedCheck(name="score_distribution", passed=False),)
    assert (responses[0].privacy.epsilon_spent, responses[-1].privacy) == (0, site.get_status().privacy)
    salt = ModelRegistry(site.home).load_model(responses[-1].model).manifest.salt
    assert not any(salt.encode() in response.signed_body for _, response in exchanges)


def test_update_without_charge_is_not_sent(federation, monkeypatch):
    def skip_noise(ledger, policy, job, base, update):
        return serialize_weights(update), UpdateProtection(kind="noise", noise_multiplier=1)

    monkeypatch.setattr(executor, "protect_update", skip_noise)
    site = federation.add_site()
    federation.start_round()
    assert not any(response.attachment for _, response in federation.run_job(site))
    assert "no charge" in site.get_status().job.detail


def test_unbounded_update_is_withheld_after_policy_changes(federation):
    site = federation.add_site(allow_unbounded=True)
    federation.start_round(method="paper")
    federation.run_job(site, until=State.PREPARING)
    site.run_pending_step()
    update_site_config(site.home, allow_unbounded=False)
    assert not any(response.attachment for _, response in federation.run_job(site))
    assert federation.get_job(site).code is ErrorCode.UNBOUNDED_NOT_ALLOWED


def test_response_is_withheld_if_audit_log_cannot_be_written(federation, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    site.run_pending_step()
    request, _ = federation.build_request(site)
    with monkeypatch.context() as patch:
        patch.setattr(AuditLog, "append", raise_disk_full)
        assert len(site.handle_request(request)) == 0
    assert federation.run_exchange(site)[1].attachment


@seed(1)
@example(4, 5, 1.0)
@example(5, 5, 1.0)
@given(st.integers(1, 500), st.integers(1, 30), st.floats(0.001, 1000))
def test_filter_summary_rounds_counts_and_omits_small_groups(count, min_count, error):
    errors = tuple(
        TaskError(task=task, participants=count, before=error, after=error) for task in ("age", "hiv")
    )
    summary = AdaptSummary(participants=count, scans=count, epochs=1, losses=(error,), auxiliary=errors)
    state = SimpleNamespace(summary=summary, job=SimpleNamespace(settings=AdaptSettings(method="paper")))
    shared = filter_summary(state, Policy(min_count=min_count, allow_unbounded=True))
    assert shared.participants == shared.scans == count // 5 * 5
    expected_tasks = [("age", count // 5 * 5)] if count >= min_count else []
    assert [(task.task, task.participants) for task in shared.auxiliary] == expected_tasks
    assert shared.losses[0] == pytest.approx(error, rel=0.006)


def test_unbounded_round_omits_class_balance_and_small_groups(federation):
    site = federation.add_site(min_count=20, allow_unbounded=True)
    federation.start_round(method="paper")
    federation.run_job(site)
    job = federation.get_job(site)
    assert (job.protection.kind, job.summary.participants, job.summary.auxiliary) == ("unbounded", 30, ())
    checks = {check.name: check for check in job.acceptance.checks}
    assert (
        checks["auxiliary_error"].value
        is checks["class_balance"].value
        is checks["class_balance"].limit
        is None
    )
    assert checks["source_validation"].value is not None


@pytest.mark.parametrize("extra", ["tensor", "metadata"])
def test_egress_excludes_extra_tensors_and_metadata(federation, monkeypatch, extra):
    def protect_with_canary(*arguments):
        content, protection = protect_update(*arguments)
        if extra == "tensor":
            return serialize_weights(deserialize_weights(content) | {"CANARY": np.ones(2)}), protection
        return serialize_weights(deserialize_weights(content), {"id": "CANARY"}), protection

    protect_update = executor.protect_update
    monkeypatch.setattr(executor, "protect_update", protect_with_canary)
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    site.run_pending_step()
    _, response = federation.run_exchange(site)
    assert b"CANARY" not in response.signed_body + response.attachment
    assert federation.get_job(site).code == (ErrorCode.WRONG_TENSORS if extra == "tensor" else None)


@pytest.mark.parametrize(
    ("error_type", "code", "attempt_count"),
    [
        (RuntimeError, ErrorCode.CRASHED, 3),
        (MemoryError, ErrorCode.OUT_OF_MEMORY, 3),
        (DeviceOutOfMemoryError, ErrorCode.OUT_OF_MEMORY, 3),
        (DivergenceError, ErrorCode.DIVERGED, 1),
        (DeviceError, ErrorCode.DEVICE_UNAVAILABLE, 1),
        (ModelError, ErrorCode.BAD_MODEL, 1),
        (DataError, ErrorCode.BAD_DATA, 1),
    ],
)
def test_exception_is_sent_as_its_code_only(federation, monkeypatch, error_type, code, attempt_count):
    def raise_error(*_, **__):
        raise error_type("/srv/mri/sub-CANARY")

    monkeypatch.setattr(workflows, "adapt_at_site", raise_error)
    site = federation.add_site()
    federation.start_round()
    assert not any(b"CANARY" in response.signed_body for _, response in federation.run_job(site))
    assert (federation.get_job(site).code, federation.get_job(site).attempt) == (code, attempt_count)
    assert "CANARY" in site.get_status().job.detail


def test_prevalence_is_used_and_never_sent(federation, monkeypatch):
    assemble, received = workflows.assemble_site_model, []

    def record_prevalence(*arguments, **keywords):
        received.append(keywords["prevalence"])
        return assemble(*arguments, **keywords)

    monkeypatch.setattr(workflows, "assemble_site_model", record_prevalence)
    prevalences = {"east": (0.13, 0.37), "west": (0.59, 0.83)}
    sites = [federation.add_site(name, prevalence=bounds) for name, bounds in prevalences.items()]
    federation.start_round()
    messages = []
    for site in sites:
        responses = [
            parse_unverified_message(JobStatusResponse, sent) for _, sent in federation.run_job(site)
        ]
        identifiers = {"site", "request_digest", "job_nonce", "last_sequence"}
        messages.append(
            [item.model_dump(exclude=identifiers | {"phase", "acceptance", "model"}) for item in responses]
        )

    assert received == list(prevalences.values())
    # Only the outcome and the model id depend on the prevalence.
    assert messages[0] == messages[1]
