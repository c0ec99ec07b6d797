import shutil
import stat

import pandas as pd
import pytest

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune.errors import ArgumentError, DeviceError
from attune_site.config import load_site_config
from attune_site.inference.service import resolve_data_options
from attune_site.model_registry import ModelRegistry
from tests.support.in_process_site import activate_model, deliver_model, run_site_command, update_site_config


@pytest.fixture
def site(federation):
    site = federation.add_site()
    activate_model(site.home, Bundle.load(federation.study.model))
    return site


def copy_without_description(source, destination):
    """Without `dataset_description.json`, only an option says that the scans are preprocessed."""
    return shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.json", ".*"))


@pytest.mark.usefixtures("accept_all_models")
def test_predict_prepares_scans_as_in_adaptation(federation, tmp_path):
    data = copy_without_description(federation.study.north, tmp_path / "data")
    new_scans = copy_without_description(federation.study.south, tmp_path / "new")
    site = federation.add_site(data=data, preprocessed=True)
    deliver_model(federation, site)
    update_site_config(site.home, preprocessed=False)
    for name, options in (("default.csv", []), ("explicit.csv", ["--preprocessed"])):
        result = run_site_command(site.home, "predict", new_scans, "--out", tmp_path / name, *options)
        assert result.exit_code == 0, result.exception
    assert (tmp_path / "default.csv").read_text() == (tmp_path / "explicit.csv").read_text()
    assert pd.read_csv(tmp_path / "default.csv").filter(regex="^p_").notna().to_numpy().sum() == 32 * 2


def test_version_1_model_takes_scan_options_from_config(site, tmp_path):
    update_site_config(site.home, preprocessed=True, series="MPRAGE", table="own.csv")
    index = ModelRegistry(site.home).load_index()
    (site.home.models_directory / "index.json").write_text(
        index.model_dump_json(exclude={"models": {0: {"scan_options"}}})
    )
    options = resolve_data_options(
        site.home, load_site_config(site.home), index.active, tmp_path, DataOptions()
    )
    assert options == DataOptions(preprocessed=True, series="MPRAGE")


@pytest.mark.parametrize("command", ["predict", "explain", "evaluate"])
def test_device_option_overrides_config(site, study, tmp_path, command):
    arguments = [command, study.source, *([] if command == "evaluate" else ["--out", tmp_path / "out"])]
    update_site_config(site.home, device="cuda:98")
    for options, device in (([], "cuda:98"), (["--device", "cuda:99"], "cuda:99")):
        error = run_site_command(site.home, *arguments, *options).exception
        assert isinstance(error, DeviceError)
        assert device in str(error)


def test_predict_does_not_overwrite_other_files(site, study, tmp_path):
    data = shutil.copytree(study.south, tmp_path / "data")
    for path in (
        data / "participants.tsv",
        site.home.keys_file,
        *site.home.models_directory.glob("*.attune"),
    ):
        content = path.read_bytes()
        assert isinstance(
            run_site_command(site.home, "predict", data, "--out", path).exception, ArgumentError
        )
        assert path.read_bytes() == content


def test_predict_writes_private_file_despite_damaged_drift_state(site, study, tmp_path):
    (site.home.root / "drift.json").write_text("{")
    assert site.get_status().drift is None
    assert run_site_command(site.home, "predict", study.south, "--out", tmp_path / "out.csv").exit_code == 0
    assert stat.S_IMODE((tmp_path / "out.csv").stat().st_mode) == 0o600
    assert site.get_status().drift is not None
