import pytest

from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, DataError, ModelError, StateError
from attune.federation.protocol.error_codes import ErrorCode
from attune.progress import ProgressEvent
from attune.simulate.cohort_generator import Hospital
from attune.workflows import adapt as adapt_workflow
from attune_server.rounds import model_catalog
from attune_server.rounds import service as round_service
from attune_server.rounds.job_updates import apply_event, fail_attempt
from attune_server.rounds.state_machine import Event
from attune_server.storage.entities import State
from attune_site.model_registry import ModelRegistry
from tests.support.in_process_federation import MAX_STEPS
from tests.support.in_process_site import InlineWorker
from tests.support.simulated_study import write_scans

pytestmark = pytest.mark.usefixtures("accept_all_models")


def test_round_records_timeline_and_model_provenance(federation, tmp_path):
    site, round_ = federation.add_site(), federation.start_round(seed=3)
    federation.run_job(site)
    job, model = federation.get_job(site), ModelRegistry(site.home).load_active_model()
    expected_states = ["waiting", "shipping", "preparing", "refitting", "delivering", "checking", "delivered"]
    assert [transition.state for transition in job.timeline] == expected_states
    entry = model_catalog.get_model(federation.context, "north")
    assert (entry.id, entry.base, entry.job) == (model.id, round_.base, job.nonce)
    assert (entry.settings.seed, entry.software.site) == (3, model.manifest.lineage[-1].software)
    _, copy_id = model_catalog.export_model(federation.context, model.id, tmp_path / "copy.attune")
    exported = Bundle.load(tmp_path / "copy.attune")
    assert exported.id == copy_id != model.id
    assert model_catalog.get_model(federation.context, copy_id) == entry.replace(copies=(copy_id,))
    expected, actual = model.get_weights("diagnosis"), exported.get_weights("diagnosis")
    assert expected.keys() == actual.keys()
    assert all((actual[name] == tensor).all() for name, tensor in expected.items())


def test_round_name_is_valid_and_has_one_task(federation):
    site, spec, base = (
        federation.add_site(),
        federation.make_round_spec(),
        Bundle.load(federation.study.model),
    )
    other_base = base.with_manifest(classes=("CN", "PD"), control_class=None)

    def open_round(model, name):
        return round_service.open_round(federation.context, spec.replace(name=name), model)

    assert [open_round(base, name).name for name in (None, "Dementia")] == ["ad-cn", "dementia"]
    for name, text in (("dementia", "another task"), ("a b", "--name must"), ("", "--name must")):
        with pytest.raises(ArgumentError, match=text):
            open_round(other_base, name)
    assert open_round(other_base, None).name == "cn-pd"
    federation.run_exchange(site)
    assert site.job_state.job.name == "ad-cn"


def test_failure_reason_names_package_to_install(federation):
    site, base = federation.add_site(), Bundle.load(federation.study.model)
    architecture = base.manifest.architecture.replace(preset="my-net", package="my-package")
    round_ = round_service.open_round(
        federation.context, federation.make_round_spec(), base.with_manifest(architecture=architecture)
    )
    fail_attempt(federation.context, federation.get_job(site), ErrorCode.PRESET_NOT_INSTALLED)
    assert "must install `my-package`" in round_.describe_outcome(federation.get_job(site))


def test_base_model_is_sent_only_once(federation):
    site, transfer_counts = federation.add_site(), []
    for _ in range(2):
        round_ = federation.start_round()
        exchanges = federation.run_job(site)
        transfer_counts.append(sum(len(request.attachment) == round_.base_bytes for request, _ in exchanges))
    assert transfer_counts == [1, 0]


def test_lost_responses_and_site_restarts_cost_no_attempt_and_no_budget(federation):
    stable_site, restarting_site = federation.add_site("north"), federation.add_site("south")
    federation.start_round()
    federation.run_job(stable_site)
    for _ in range(MAX_STEPS):
        restarting_site.handle_request(federation.build_request(restarting_site)[0])
        restarting_site.restart()
        restarting_site.run_pending_step()
        federation.run_exchange(restarting_site)
        federation.run_refit()
        if not (job := federation.get_job(restarting_site)).state.is_open:
            break
    assert (job.state, job.attempt, job.privacy) == ("delivered", 1, federation.get_job(stable_site).privacy)


def test_new_site_joins_only_unrestricted_open_rounds(federation):
    federation.add_site("north")
    federation.start_round()
    round_service.cancel_round(federation.context, 1, None)
    federation.start_round(only=("north",))
    federation.start_round()
    federation.add_site("late")
    assert [job.round for job in federation.repository.list_open_jobs("late")] == [3]


def test_expired_job_ignores_later_progress(federation):
    site = federation.add_site()
    federation.start_round()
    federation.start_round(hours=0)
    overdue_job = federation.get_job(site)
    round_service.expire_overdue_jobs(federation.context)
    apply_event(federation.context, overdue_job, Event.ADAPTATION_REPORTED)
    assert [federation.repository.find_job(number, "north").state for number in (1, 2)] == [
        "waiting",
        "expired",
    ]


def test_crash_gets_three_attempts_and_policy_refusal_gets_one(federation):
    north, south = federation.add_site("north"), federation.add_site("south")
    federation.start_round()
    states = []
    for _ in range(3):
        fail_attempt(federation.context, federation.get_job(north), ErrorCode.CRASHED)
        states.append(federation.get_job(north).state)
    fail_attempt(federation.context, federation.get_job(south), ErrorCode.DECLINED)
    assert (states, federation.get_job(south).state) == (["waiting", "waiting", "failed"], "failed")


@pytest.mark.parametrize("step", ["adapt_at_site", "refit_on_source", "assemble_site_model"])
def test_step_that_crashes_once_is_retried(federation, monkeypatch, step):
    original = getattr(adapt_workflow, step)

    def crash_once(*_, **__):
        monkeypatch.setattr(adapt_workflow, step, original)
        raise RuntimeError("once")

    monkeypatch.setattr(adapt_workflow, step, crash_once)
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site)
    job = federation.get_job(site)
    assert (job.state, job.attempt, job.reason) == ("delivered", 2, None)


def test_cancel_stops_running_refit(federation, monkeypatch):
    completed_steps = []

    def cancel_during_refit(*arguments):
        for step in range(3):
            arguments[-1].progress(ProgressEvent("refit", step, 3))
            completed_steps.append(step)
            round_service.cancel_round(federation.context, None, None)

    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.REFITTING)
    monkeypatch.setattr(adapt_workflow, "refit_on_source", cancel_during_refit)
    federation.run_refit()
    assert (completed_steps, federation.get_job(site).state) == ([0], "cancelled")


def test_model_activated_during_cancellation_is_recorded(federation):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.CHECKING)
    round_service.cancel_round(federation.context, None, "north")
    site.run_pending_step()
    federation.run_exchange(site)
    job = federation.get_job(site)
    assert (job.state, job.model) == ("delivered", ModelRegistry(site.home).load_active_model().id)


def test_round_commands_reject_unknown_site_or_round(federation):
    with pytest.raises(StateError, match="No site has joined"):
        federation.start_round()
    federation.add_site()
    with pytest.raises(ArgumentError, match="No site 'nord'"):
        federation.start_round(only=("nord",))
    with pytest.raises(ArgumentError, match="no round yet"):
        round_service.cancel_round(federation.context, None, None)
    federation.start_round()
    for round_id in (0, 2, 2**70):
        with pytest.raises(ArgumentError, match=f"no round {round_id}"):
            round_service.cancel_round(federation.context, round_id, None)


def test_start_round_opens_round_only_after_preflight_checks(federation, study, tmp_path):
    federation.add_site()
    other_source = write_scans(tmp_path / "other", Hospital("other", 12), labels=True)
    unlearned_file, spec = tmp_path / "unlearned.attune", federation.make_round_spec()
    Bundle.load(study.model).with_manifest(learned=False).save(unlearned_file)
    for invalid_spec, error_type, text in [
        (spec.replace(model_file=unlearned_file), ModelError, "--ship-unlearned"),
        (federation.make_round_spec(tasks=("height",)), ArgumentError, "no auxiliary task 'height'"),
        (spec.replace(source=study.south), DataError, "diagnos"),
        (spec.replace(source=other_source), DataError, "cohort that trained"),
    ]:
        with pytest.raises(error_type, match=text):
            round_service.start_round(federation.context, invalid_spec, InlineWorker())
    spec = spec.replace(model_file=unlearned_file, allow_unlearned=True)
    assert round_service.start_round(federation.context, spec, InlineWorker()).id == 1
