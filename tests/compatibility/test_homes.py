"""Homes and backups of release 0.1.0 work with the installed daemons."""

import pytest

import attune
from tests.compatibility import scenarios
from tests.compatibility.support import (
    Home,
    find_differences,
    invoke_command,
    read_fixture,
    replace_in_file,
    wait_until,
)

AFTER_ROUND = read_fixture("after_round.json")
MID_ROUND = read_fixture("mid_round.json")
# What a site no longer sends by default, as (parent key, key). The upgrade notes list these.
WITHHELD_FIELDS = {
    *((parent, "summary") for parent in (None, "sites", "report", "would_send")),
    ("acceptance", "checks"),
    *(("evaluation", key) for key in ("participants", "balanced_accuracy", "auc")),
    # Only the method `paper` trains at the site.
    ("summary", "losses"),
    ("summary", "auxiliary"),
    (None, "attune_training_loss"),
    (None, "attune_training_scans_per_second"),
}
# The coordinator's audit log has a digest instead of a site's values, so that an erasure need not change it.
UNAUDITED_FIELDS = {
    *(("report", key) for key in ("software", "phase", "percent", "code", "acceptance", "model")),
    *(("evaluation", key) for key in ("version", "federation", "time", "model")),
    ("delivery", "refit"),
}


def remove_fields(value, fields, parent=None):
    if isinstance(value, list):
        return [remove_fields(item, fields, parent) for item in value]
    if isinstance(value, dict):
        return {
            key: remove_fields(item, fields, key)
            for key, item in value.items()
            if (parent, key) not in fields
        }
    return value


@pytest.fixture(scope="module")
def after_round(root):
    return scenarios.run_after_round(root)


@pytest.fixture(scope="module")
def mid_round(root):
    return scenarios.run_mid_round(root)


def get_job(round_status, site_name):
    return next(job for job in round_status["sites"] if job["site"] == site_name)


def get_active_model_id(models):
    (model_id,) = (model["id"] for model in models if model["active"])
    return model_id


@pytest.mark.parametrize("command", AFTER_ROUND["stored"])
def test_homes_report_stored_state_after_round(after_round, command):
    expected, actual = AFTER_ROUND["stored"][command], after_round["stored"][command]
    assert find_differences(expected, actual, compare_values=True) == []


@pytest.mark.parametrize("command", MID_ROUND["stored"])
def test_homes_report_stored_state_in_mid_round(mid_round, command):
    expected, actual = MID_ROUND["stored"][command], mid_round["stored"][command]
    assert find_differences(expected, actual, compare_values=True) == []


def test_site_predicts_with_rolled_back_model(after_round):
    first_model, _ = AFTER_ROUND["stored"]["attune-site models (north)"]
    assert after_round["json"]["attune-site predict"]["model"] == first_model["id"]
    assert after_round["probabilities"] == pytest.approx(AFTER_ROUND["probabilities"], abs=0.001)


def test_enrolled_site_completes_new_round(after_round):
    round_status, models = (after_round["json"][key] for key in ("attune round status", "attune-site models"))
    job = get_job(round_status, "north")

    assert (round_status["id"], job["state"]) == (3, "delivered")
    assert [model["job"]["round"] for model in models] == [1, 2, 3]
    assert get_active_model_id(models) == job["model"] == models[-1]["id"]


@pytest.mark.parametrize(("program", "name"), [("attune", "coordinator"), ("attune-site", "north")])
def test_audit_log_verifies_with_new_entries(after_round, program, name):
    result = after_round["json"][f"{program} audit verify"]
    assert result["ok"]
    assert result["entries"] > AFTER_ROUND["stored"][f"{program} audit verify ({name})"]["entries"]


def test_only_unused_invite_enrolls_site(after_round):
    spent, unused = after_round["joins"]["north"], after_round["joins"]["south"]
    assert unused["exit_code"] == 0, unused
    assert spent["exit_code"] == 1, spent


@pytest.mark.parametrize("command", AFTER_ROUND["json"])
def test_federation_command_keeps_json_fields(after_round, command):
    expected, actual = AFTER_ROUND["json"][command], after_round["json"][command]
    fields = WITHHELD_FIELDS | (UNAUDITED_FIELDS if command == "attune audit show" else set())
    assert find_differences(remove_fields(expected, fields), actual, compare_values=False) == []


@pytest.mark.parametrize("program", AFTER_ROUND["metrics"])
def test_daemon_keeps_metric_names_types_and_labels(after_round, program):
    expected, actual = AFTER_ROUND["metrics"][program], after_round["metrics"][program]
    expected = remove_fields(expected, WITHHELD_FIELDS) if program == "attune-site" else expected
    assert find_differences(expected, actual, compare_values=True) == []


@pytest.mark.usefixtures("after_round")
def test_new_homes_keep_config_keys(root):
    Home("attune", root / "new-coordinator").run_command("init", "--address", "127.0.0.1:8443")
    for stored_name, new_name in (("coordinator", "new-coordinator"), ("north", "new-south")):
        expected = scenarios.read_config_keys(root / "after-round" / stored_name / "config.toml")
        assert "metrics" in expected
        assert expected <= scenarios.read_config_keys(root / new_name / "config.toml")


@pytest.mark.usefixtures("after_round")
def test_watch_opens_stored_state(root):
    """Its stamps include inode numbers, so after extraction each scan counts as new."""
    site, output_directory = (
        Home("attune-site", root / "after-round" / "north"),
        root / "after-round/watch-output",
    )
    (stored_file,) = output_directory.glob("*.csv")

    def find_new_files():
        site.check_process()
        return set(output_directory.glob("*.csv")) - {stored_file}

    with site.start_process("watch", root / "study" / "test", "--out", output_directory, "--interval", "0.1"):
        (new_file,) = wait_until(find_new_files)
    assert scenarios.read_probabilities(new_file).keys() == scenarios.read_probabilities(stored_file).keys()


@pytest.mark.parametrize("site_name", ["east", "west"])
def test_site_completes_interrupted_round(mid_round, site_name):
    job, final = get_job(mid_round["round"], site_name), mid_round["final"]
    expected_job = get_job(MID_ROUND["round"], site_name)

    assert (job["state"], job["attempt"], job["nonce"]) == ("delivered", 1, expected_job["nonce"])
    assert get_active_model_id(final[f"attune-site models ({site_name})"]) == job["model"]
    assert final[f"attune-site audit verify ({site_name})"]["ok"]
    assert final["attune audit verify (coordinator)"]["ok"]


def test_interrupted_adaptation_sends_private_update(mid_round):
    entries = mid_round["final"]["attune-site audit show (east)"]
    updates = [entry["details"] for entry in entries if entry["details"].get("encoder")]
    assert {update["report"]["protection"]["kind"] for update in updates} == {"noise"}


def test_stored_update_is_not_computed_again(mid_round):
    job, expected_job = get_job(mid_round["round"], "west"), get_job(MID_ROUND["round"], "west")
    states = [transition["state"] for transition in job["timeline"]]

    assert (job["encoder"], job["summary"]) == (expected_job["encoder"], expected_job["summary"])
    assert "adapting" not in states[states.index("refitting") :]


def test_backup_restores(root, tmp_path):
    coordinator, stored = Home("attune", tmp_path / "restored"), AFTER_ROUND["stored"]
    coordinator.run_command("restore", root / "backup.zip")

    models = coordinator.run_json_command("model", "list")
    assert find_differences(stored["attune model list (coordinator)"], models, compare_values=True) == []
    expected_entries = stored["attune audit show (coordinator)"]
    entries = coordinator.run_json_command("audit", "show")
    assert entries[: len(expected_entries)] == expected_entries
    assert entries[-1]["event"] == "restored"

    # The export reads the base model, the site's encoder and the refitted head.
    coordinator.run_command("model", "export", "north", "--out", tmp_path / "north.attune")
    assert attune.Bundle.load(tmp_path / "north.attune").manifest.learned


def test_audit_verify_detects_modified_stored_entry(root, tmp_path):
    coordinator = Home("attune", tmp_path / "restored")
    coordinator.run_command("restore", root / "backup.zip")
    assert coordinator.run_json_command("audit", "verify")["ok"]

    replace_in_file(coordinator.directory / "audit.jsonl", {'"round started"': '"round stopped"'})
    assert invoke_command("attune", "audit", "verify", "--home", coordinator.directory).exit_code == 1
