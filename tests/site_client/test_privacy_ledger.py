import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from attune.bundle.serialization import Bundle, serialize_weights
from attune.privacy.accountant import compute_epsilon
from attune.privacy.update import make_empty_update
from attune.utils.hashing import compute_sha256
from attune_server.storage.entities import State
from attune_site.diagnostics import run_diagnostics
from attune_site.metrics import collect_site_metrics
from attune_site.policy import Policy
from attune_site.privacy.ledger import CHARGE_EVENT, PrivacyLedger, Release
from attune_site.storage.job_directory import JobDirectory
from tests.support.in_process_site import (
    connect_gateway,
    get_sent_update,
    run_site_command,
    update_site_config,
)

pytestmark = pytest.mark.usefixtures("accept_all_models")
POLICY = Policy()


@pytest.fixture
def site(federation):
    return federation.add_site()


def release_update(home, key, content=b"noised"):
    """Return the bytes that the site would send, or None without budget."""
    ledger = PrivacyLedger(home)
    multiplier = ledger.get_noise_multiplier("update", POLICY)
    release = multiplier and ledger.charge_release(key, "update", 1, Release(content, multiplier), POLICY)
    if release:
        ledger.confirm_charge(release.content, POLICY)
    return release and release.content


def get_spent_epsilon(home):
    return PrivacyLedger(home).get_budget(POLICY).epsilon_spent


def test_budget_covers_six_rounds(site):
    with ThreadPoolExecutor(8) as pool:
        contents = list(pool.map(lambda index: release_update(site.home, str(index)), range(8)))
    assert contents.count(None) == 2
    assert 7.999 < get_spent_epsilon(site.home) <= 8
    assert len(site.home.open_audit_log().find_entries(CHARGE_EVENT)) == 6


def test_repeated_release_returns_first_bytes(site):
    assert (
        release_update(site.home, "job", b"first") == release_update(site.home, "job", b"second") == b"first"
    )
    assert len(PrivacyLedger(site.home).load_state().charges) == 1


@pytest.mark.parametrize("damage", ["deleted", "truncated", "outdated", "edited"])
def test_damaged_ledger_does_not_reset_budget(site, damage):
    path = site.home.privacy_ledger_file
    release_update(site.home, "earlier")
    outdated = path.read_text()
    release_update(site.home, "job", b"first")
    spent, document = get_spent_epsilon(site.home), json.loads(path.read_text())
    document["charges"][1]["noise_multiplier"] = 1000
    document["contents"] = dict.fromkeys(document["contents"], "AAAA")
    path.unlink()
    if damage != "deleted":
        path.write_text(
            {"truncated": outdated[:50], "outdated": outdated, "edited": json.dumps(document)}[damage]
        )

    assert get_spent_epsilon(site.home) == spent
    # The first bytes are lost, so other bytes need a charge of their own.
    assert release_update(site.home, "job", b"second") == b"second"
    assert get_spent_epsilon(site.home) > spent


def test_budget_counts_as_used_up_until_ledger_or_audit_log_is_restored(federation, site, monkeypatch):
    connect_gateway(monkeypatch, federation)
    release_update(site.home, "job")
    spent, ledger = get_spent_epsilon(site.home), site.home.privacy_ledger_file.read_bytes()
    site.home.open_audit_log().path.unlink()
    assert get_spent_epsilon(site.home) == spent
    site.home.privacy_ledger_file.unlink()
    assert (get_spent_epsilon(site.home), release_update(site.home, "other")) == (8, None)
    assert [item.result for item in run_diagnostics(site.home) if item.check == "privacy"] == ["failed"]
    site.home.privacy_ledger_file.write_bytes(ledger)
    assert get_spent_epsilon(site.home) == spent


def test_round_is_charged_everywhere(federation, site):
    federation.start_round()
    update = get_sent_update(federation.run_job(site))
    job, privacy = federation.get_job(site), site.get_status().model_dump(mode="json")["privacy"]
    spent = compute_epsilon([job.protection.noise_multiplier], 1e-5)
    assert privacy == job.privacy.model_dump() == {"epsilon_spent": spent, "epsilon_budget": 8, "delta": 1e-5}
    metrics = {
        item.name: item.samples for item in collect_site_metrics(site.home, site.store, connected=True)
    }
    assert metrics["attune_site_epsilon_spent"][0].value == spent
    charge, sent = (
        entry
        for entry in site.home.open_audit_log().read_entries()
        if entry.event == CHARGE_EVENT or entry.details.get("encoder")
    )
    assert charge.details["charge"]["sha256"] == sent.details["encoder"]["sha256"] == compute_sha256(update)
    report = run_site_command(site.home, "audit", "show").stdout
    assert f"Privacy budget: ε = {spent:.2f} of 8" in report
    assert "with noise: 1\nResults sent without a privacy bound: 0\n" in report


def test_site_without_budget_sends_empty_update_and_gets_model(federation, site):
    for index in range(6):
        release_update(site.home, str(index))
    settings = federation.start_round().settings
    update = get_sent_update(federation.run_job(site))
    assert update == serialize_weights(make_empty_update(Bundle.load(federation.study.model), settings))
    job = federation.get_job(site)
    assert (job.protection.kind, job.model) == ("empty", site.get_status().active_model)


class SimulatedKill(BaseException):
    """Passes every `except Exception`, as SIGKILL does."""


def test_crash_at_any_write_gives_one_update_and_one_charge(federation, monkeypatch):
    """The job repeats step 2, and crashes one atomic write later each time. No response arrives."""
    site, remaining_writes = federation.add_site(epsilon_budget=0), [0]

    def crash_after(function):
        def write_and_crash(*arguments, **keywords):
            result = function(*arguments, **keywords)
            remaining_writes[0] -= 1
            if remaining_writes[0] == 0:
                raise SimulatedKill
            return result

        return write_and_crash

    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    site.run_pending_step()  # fills the cache and the snapshot, without a charge
    state = site.store.state
    update_site_config(site.home, epsilon_budget=8)
    updates = set()
    for write_count in itertools.count(1):
        site.home.job_state_file.write_text(
            state.replace(job_state=state.job_state.replace(phase="adapting")).model_dump_json()
        )
        site.restart()
        request, remaining_writes[0] = federation.build_request(site)[0], write_count
        with monkeypatch.context() as patch, suppress(SimulatedKill):
            patch.setattr(Path, "replace", crash_after(Path.replace))
            site.run_pending_step()
            updates.add(site.handle_request(request).attachment)
        if remaining_writes[0] > 0:
            break
    assert write_count > 8
    site.restart()
    assert updates == {get_sent_update(federation.run_job(site))}
    assert len(PrivacyLedger(site.home).load_state().charges) == 1
    assert len(site.home.open_audit_log().find_entries(CHARGE_EVENT)) == 1


@pytest.mark.parametrize("approve_results", [False, True])
def test_unsent_update_of_version_1_is_replaced(federation, approve_results):
    site = federation.add_site(approve_results=approve_results)
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    directory = JobDirectory(site.home, site.job_state.job)
    encoder = serialize_weights(Bundle.load(federation.study.model).get_weights("encoder"))
    job_state = site.job_state.replace(
        phase="result_approval" if approve_results else "adapted",
        encoder=directory.write_weights("encoder", encoder),
    )
    site.home.job_state_file.write_text(site.store.state.replace(job_state=job_state).model_dump_json())
    site.restart()
    exchanges = [federation.run_exchange(site), *federation.run_job(site, until=State.RESULT_APPROVAL)]
    if approve_results:
        site.approve(1)
    assert get_sent_update(exchanges + federation.run_job(site)) != encoder
    job = federation.get_job(site)
    assert (job.state, job.attempt, job.protection.kind) == (State.DELIVERED, 1, "noise")
