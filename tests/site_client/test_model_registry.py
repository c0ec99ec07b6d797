import json

import pytest

from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, StateError, StorageError
from attune.federation.protocol.error_codes import ErrorCode
from attune.schema.results import Acceptance, AcceptanceCheck
from attune_site.model_registry import ModelRegistry
from tests.support.in_process_site import (
    activate_model,
    deliver_model,
    run_site_command,
    set_acceptance,
    update_site_config,
)

pytestmark = pytest.mark.usefixtures("accept_all_models")


def test_later_round_uses_new_scans_and_can_be_rolled_back(federation):
    site = federation.add_site()
    registry, first_id = ModelRegistry(site.home), deliver_model(federation, site)
    update_site_config(site.home, data=federation.study.south)
    second_id = deliver_model(federation, site)
    assert registry.load_active_model().id == second_id != first_id
    assert registry.roll_back(None) == registry.load_active_model().id == first_id
    with pytest.raises(StateError, match="no earlier model"):
        registry.roll_back(None)

    path = site.home.models_directory / f"{second_id}.attune"
    content = path.read_bytes()
    path.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(StorageError, match="damaged"):
        registry.roll_back(second_id)
    assert registry.load_active_model().id == first_id


def test_rejected_model_is_not_activated(federation, monkeypatch):
    site = federation.add_site()
    registry, first_id = ModelRegistry(site.home), deliver_model(federation, site)
    failed_check = AcceptanceCheck(name="score_distribution", passed=False, value=2.5, limit=1)
    set_acceptance(monkeypatch, Acceptance(accepted=False, checks=(failed_check,)))
    rejected_id = deliver_model(federation, site)
    assert (federation.get_job(site).state, registry.load_active_model().id) == ("rejected", first_id)
    assert "score distribution" in federation.get_job(site).reason
    assert "score distribution" in site.get_status().job.detail
    with pytest.raises(ArgumentError, match="accepted"):
        registry.roll_back(rejected_id)


def write_version_1_index(home):
    index = ModelRegistry(home).load_index()
    models = [
        record.model_dump(mode="json", include={"id", "accepted", "time", "job", "software"})
        for record in index.models
    ]
    document = {"version": 1, "active": index.active, "models": models}
    (home.models_directory / "index.json").write_text(json.dumps(document))


@pytest.mark.parametrize("is_version_1_index", [False, True])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [("A B - C -", "A"), ("A B C - -", "A"), ("A B A -", "B"), ("A B - B! -", "A"), ("A B C A! D -", "A")],
)
def test_rollback_activates_model_that_was_replaced(federation, steps, expected, is_version_1_index):
    """A letter delivers that model, `-` rolls back, and `X!` rolls back to model X."""
    site, base = federation.add_site(), Bundle.load(federation.study.model)
    registry = ModelRegistry(site.home)
    models = {name: base.with_manifest(metrics={name: 1.0}) for name in "ABCD"}
    for step in steps.split():
        if step in models:
            activate_model(site.home, models[step])
        else:
            registry.roll_back(models[step[0]].id if step.endswith("!") else None)
        if is_version_1_index:
            write_version_1_index(site.home)
    assert registry.load_active_model().id == models[expected].id


@pytest.fixture
def models(study):
    """Two models for each of two tasks."""
    base = Bundle.load(study.model)
    return [
        base.with_manifest(classes=classes, control_class=None, salt=salt)
        for classes in (("CN", "AD"), ("HC", "MS"))
        for salt in "12"
    ]


def test_each_name_has_own_history(federation, models):
    home = federation.add_site().home
    registry = ModelRegistry(home)
    for model in models:
        activate_model(home, model)
    assert registry.load_active_model().id == registry.load_active_model("ad-cn").id == models[1].id
    run_site_command(home, "rollback", "hc-ms")
    assert [record.id for record in registry.load_index().active_records] == [models[1].id, models[2].id]
    run_site_command(home, "activate", "hc-ms", "--default")
    assert registry.load_active_model().id == models[2].id
    assert registry.load_active_model(models[0].id).id == models[0].id
    assert f"{models[2].id} (hc-ms, default; HC, MS; " in run_site_command(home, "models").stdout
    with pytest.raises(ArgumentError, match="no model 'other'"):
        registry.load_active_model("other")


def test_version_1_index_gets_one_name_for_each_task(federation, models):
    home = federation.add_site().home
    for model in models[:3]:
        activate_model(home, model)
    ModelRegistry(home).activate_model("hc-ms", as_default=True)
    write_version_1_index(home)
    index = ModelRegistry(home).load_index()
    assert index.active == models[2].id
    assert {name: history.activations for name, history in index.histories.items()} == {
        "ad-cn": (models[0].id, models[1].id),
        "hc-ms": (models[2].id,),
    }


def test_round_for_other_task_fails_before_it_is_charged(federation, models):
    site = federation.add_site()
    activate_model(site.home, models[2], name=federation.start_round().name)
    federation.run_job(site)
    assert federation.get_job(site).code is ErrorCode.NAME_CONFLICT
    assert (site.get_status().active_model, site.get_status().privacy.epsilon_spent) == (models[2].id, 0)


def test_model_is_used_only_after_approval(federation):
    site = federation.add_site()
    first_id = deliver_model(federation, site)
    (name,) = ModelRegistry(site.home).load_index().histories
    update_site_config(site.home, approve_models=[name])
    second_id = deliver_model(federation, site)
    assert [(model.id, model.state) for model in site.get_status().models] == [
        (first_id, "active"),
        (second_id, "pending"),
    ]
    assert run_site_command(site.home, "activate", name).exit_code == 0
    assert [(model.id, model.state) for model in site.get_status().models] == [(second_id, "active")]
    assert isinstance(run_site_command(site.home, "activate", name).exception, StateError)
