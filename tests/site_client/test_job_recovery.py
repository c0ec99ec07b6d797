"""A job whose data, config or files change while it is open."""

import shutil

import pytest

from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import Phase
from attune.imaging.dataset import scan_preparation
from attune.imaging.errors import ScanRejectedError
from attune_server.storage.entities import State
from attune_site.model_registry import ModelRegistry
from attune_site.storage.job_directory import JobDirectory
from tests.support.in_process_site import update_site_config

pytestmark = pytest.mark.usefixtures("accept_all_models")


@pytest.fixture
def data(study, tmp_path):
    return shutil.copytree(study.north, tmp_path / "data")


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_job_uses_one_snapshot_of_its_cohort(federation, data):
    undisturbed, site = (
        federation.add_site("undisturbed", epsilon_budget=0),
        federation.add_site(data=data, epsilon_budget=0),
    )
    federation.start_round()
    federation.run_job(site, until=State.DELIVERING)
    update_site_config(site.home, data=federation.study.south)
    shutil.rmtree(data)
    shutil.rmtree(site.home.cache_directory)
    site.restart()
    for each_site in (site, undisturbed):
        federation.run_job(each_site)

    assert federation.get_job(site).state is State.DELIVERED
    # Without budget there is no noise, so the models differ only in their salt.
    first, second = (ModelRegistry(item.home).load_active_model() for item in (site, undisturbed))
    assert first.id != second.id
    assert first.with_manifest(salt=None).id == second.with_manifest(salt=None).id
    site.run_pending_step()
    assert not list(site.home.jobs_directory.iterdir())


@pytest.mark.parametrize("state", [State.WAITING, State.PREPARING, State.DELIVERING, State.CHECKING])
def test_config_typo_pauses_job_until_it_is_fixed(federation, state):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=state)
    valid_config, files = site.home.config_file.read_text(), set(site.home.jobs_directory.rglob("*"))
    site.home.config_file.write_text(valid_config + "\nmin_participant = 100")
    for _ in range(2):
        site.run_pending_step()
        assert not federation.run_exchange(site)[1].attachment

    assert site.job_state is None or site.job_state.phase in (Phase.PREPARING, Phase.CHECKING)
    assert files <= set(site.home.jobs_directory.rglob("*"))
    assert "min_participant" in site.get_status().config_error
    site.home.config_file.write_text(valid_config)
    federation.run_job(site)
    assert (federation.get_job(site).state, federation.get_job(site).attempt) == (State.DELIVERED, 1)


@pytest.mark.parametrize("outage", ["missing", "empty mount point", "listed scans missing"])
def test_job_waits_for_unavailable_data(federation, data, tmp_path, outage):
    table = tmp_path / "scans.csv"
    table.write_text(
        "id,path\n" + "".join(f"{path.name.split('_')[0]},{path}\n" for path in data.rglob("*.nii.gz"))
    )
    site = federation.add_site(data=table if outage == "listed scans missing" else data, preprocessed=True)
    unmounted = data.rename(tmp_path / "unmounted")
    if outage == "empty mount point":
        data.mkdir()
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    for _ in range(4):
        site.run_pending_step()
        federation.run_exchange(site)

    job = federation.get_job(site)
    assert (job.state, job.code, job.attempt) == (State.PREPARING, ErrorCode.DATA_UNAVAILABLE, 1)
    assert str(data) in site.get_status().job.pause_reason
    unmounted.replace(data)
    federation.run_job(site, until=State.REFITTING)
    assert (site.job_state.summary.scans, site.get_status().job.pause_reason) == (32, None)


def test_read_errors_during_preparation_do_not_shrink_cohort(federation, monkeypatch):
    read_scan, failures = (
        scan_preparation.read_scan,
        [ScanRejectedError("unreadable", "Input/output error")] * 5,
    )

    def read_scan_after_outage(scan, *arguments, **keywords):
        if failures:
            raise failures.pop()
        return read_scan(scan, *arguments, **keywords)

    monkeypatch.setattr(scan_preparation, "read_scan", read_scan_after_outage)
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.REFITTING)
    assert (site.job_state.summary.scans, failures) == (32, [])


def test_unusable_data_fails_job(federation, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "sub-01_T1w.nii.gz").write_text("not an image")
    site = federation.add_site(data=tmp_path / "data")
    federation.start_round()
    federation.run_job(site)
    assert federation.get_job(site).code is ErrorCode.BAD_DATA


@pytest.mark.parametrize("name", ["encoder.safetensors", "auxiliary.safetensors", "cohort/3.npy"])
def test_damaged_job_file_is_not_used(federation, name):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.CHECKING)
    zero_second_half(JobDirectory(site.home, site.job_state.job).root / name)
    federation.run_job(site)
    assert federation.get_job(site).code is ErrorCode.BAD_STORAGE
    assert ModelRegistry(site.home).load_index().active is None


@pytest.mark.parametrize(("name", "state"), [("encoder", State.PREPARING), ("head", State.CHECKING)])
def test_damaged_weights_are_replaced_in_next_attempt(federation, name, state):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=state)
    if name == "encoder":
        site.run_pending_step()
    checksum = getattr(site.job_state, name)
    zero_second_half(JobDirectory(site.home, site.job_state.job).get_weights_file(name))
    federation.run_job(site)
    assert (site.job_state.phase, site.job_state.attempt) == (Phase.DELIVERED, 2)
    assert getattr(site.job_state, name) == checksum
