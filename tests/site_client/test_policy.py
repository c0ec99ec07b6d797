import shutil

import pytest

from attune.bundle.serialization import Bundle
from attune.errors import StateError
from attune.federation.protocol.error_codes import ErrorCode
from attune_server.rounds import service as round_service
from attune_server.storage.entities import State
from tests.support.in_process_site import update_site_config


@pytest.mark.parametrize(
    ("policy", "settings", "code"),
    [
        ({"min_participants": 33}, {}, ErrorCode.COHORT_TOO_SMALL),
        ({"allowed_columns": ["Age"]}, {}, ErrorCode.COLUMN_NOT_ALLOWED),
        ({}, {"tasks": ("diagnosis",)}, ErrorCode.COLUMN_NOT_ALLOWED),
        ({"max_epochs": 1}, {"epochs": 2}, ErrorCode.TOO_MANY_EPOCHS),
        ({}, {"method": "paper"}, ErrorCode.UNBOUNDED_NOT_ALLOWED),
        ({"max_rounds_per_day": 0}, {}, ErrorCode.TOO_MANY_ROUNDS),
    ],
)
def test_job_violating_policy_is_refused(federation, policy, settings, code):
    site = federation.add_site(**policy)
    federation.start_round(**settings)
    exchanges = federation.run_job(site)
    assert (federation.get_job(site).state, federation.get_job(site).code) == ("failed", code)
    assert not any(response.attachment for _, response in exchanges)
    assert site.get_status().job.detail


def test_large_model_is_refused_before_transfer(federation):
    site = federation.add_site(max_model_megabytes=2)
    federation.repository.save(federation.start_round().replace(base_bytes=2_000_001))
    assert len(federation.run_job(site)) == 1
    assert federation.get_job(site).code is ErrorCode.MODEL_TOO_LARGE


@pytest.mark.parametrize(
    ("is_installed", "allowed_presets", "code", "fix"),
    [
        (False, ["study-net"], ErrorCode.PRESET_NOT_INSTALLED, "Install the package study-package"),
        (True, [], ErrorCode.PRESET_NOT_ALLOWED, "add 'study-net' to allowed_presets"),
        (True, ["study-net"], None, ""),
    ],
)
def test_plugin_preset_must_be_installed_and_allowed(
    federation, monkeypatch, is_installed, allowed_presets, code, fix
):
    monkeypatch.setattr("attune_site.policy.is_preset_available", lambda name: is_installed)
    site, base = federation.add_site(allowed_presets=allowed_presets), Bundle.load(federation.study.model)
    architecture = base.manifest.architecture.replace(preset="study-net", package="study-package")
    round_service.open_round(
        federation.context, federation.make_round_spec(), base.with_manifest(architecture=architecture)
    )
    federation.run_job(site, until=State.PREPARING)
    assert federation.get_job(site).code is code
    assert fix in (site.get_status().job.detail or "")


def test_job_on_allowed_columns_runs(federation):
    site = federation.add_site(allowed_columns=["Age"])
    federation.start_round(tasks=("age",))
    federation.run_job(site, until=State.REFITTING)
    assert (federation.get_job(site).state, site.job_state.columns) == (State.REFITTING, ("age",))


@pytest.mark.parametrize("shortage", ["participants", "ages"])
def test_policy_counts_participants_not_scans(federation, tmp_path, shortage):
    data = shutil.copytree(federation.study.north, tmp_path / "data")
    header, *rows = (line.split("\t") for line in (data / "participants.tsv").read_text().splitlines())
    if shortage == "ages":
        rows = rows[:4] + [[row[0], "n/a", *row[2:]] for row in rows[4:]]
    else:
        first, *others = sorted(data.rglob("*.nii.gz"))
        for other in others[:3]:
            shutil.copy(first, other)
    (data / "participants.tsv").write_text("\n".join("\t".join(row) for row in [header, *rows]))
    site = federation.add_site(data=data)
    federation.start_round()
    federation.run_job(site)
    assert federation.get_job(site).code is ErrorCode.COHORT_TOO_SMALL


def test_rate_limit_persists_across_restart(federation):
    site = federation.add_site(max_rounds_per_day=1)
    federation.start_round()
    federation.run_exchange(site)
    round_service.cancel_round(federation.context, None, None)
    site.restart()
    federation.start_round()
    federation.run_exchange(site)
    assert federation.get_job(site).code is ErrorCode.TOO_MANY_ROUNDS


def test_job_and_result_wait_for_approval(federation):
    site = federation.add_site(approve_jobs=True)
    federation.start_round()
    federation.run_job(site, until=State.JOB_APPROVAL)
    site.run_pending_step()
    assert not site.home.cache_directory.exists()
    with pytest.raises(StateError, match="Nothing of round 2"):
        site.approve(2)
    site.approve(1)
    site.run_pending_step()
    update_site_config(site.home, approve_results=True)
    for _ in range(2):
        assert not federation.run_exchange(site)[1].attachment
        site.restart()
    assert (federation.get_job(site).state, federation.get_job(site).summary) == ("result_approval", None)
    pending_result = site.get_status().job.would_send
    site.approve(1)
    assert federation.run_exchange(site)[1].attachment == pending_result.encoder.read_bytes()
    assert federation.get_job(site).summary == pending_result.summary


@pytest.mark.parametrize(
    ("key", "state"), [("approve_jobs", "job_approval"), ("approve_results", "result_approval")]
)
def test_declining_fails_job_without_sending_weights(federation, key, state):
    site = federation.add_site(**{key: True})
    federation.start_round()
    exchanges = federation.run_job(site, until=state)
    site.approve(1, approve=False)
    assert not any(response.attachment for _, response in exchanges + federation.run_job(site))
    assert federation.get_job(site).code is ErrorCode.DECLINED


OTHER_IDS_TABLE = "participant_id\tage\tsex\nX1\t70\tF\nX2\t60\tM\n"


# The last names do not show that they are visits, so only the table can tell that they identify nobody.
@pytest.mark.parametrize(
    ("table", "name_format"),
    [(OTHER_IDS_TABLE, "P{:02}_{}"), (None, "P{:02}_{}"), (OTHER_IDS_TABLE, "sub-P{:02}{}_T1w")],
    ids=["table", "no-table", "distinct-ids"],
)
def test_visits_with_unmatched_ids_do_not_satisfy_min_participants(federation, tmp_path, table, name_format):
    data = tmp_path / "data"
    data.mkdir()
    for index, path in enumerate(sorted(federation.study.north.rglob("*.nii.gz"))[:30]):
        shutil.copy(path, data / f"{name_format.format(index // 3, 'abc'[index % 3])}.nii.gz")
    if table:
        (data / "participants.tsv").write_text(table)
    site = federation.add_site(data=data, preprocessed=True)
    federation.start_round()
    assert not any(response.attachment for _, response in federation.run_job(site))
    assert federation.get_job(site).code is ErrorCode.COHORT_TOO_SMALL
