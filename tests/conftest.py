import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
SLOW_DIRECTORIES = {"e2e", "compatibility", "deploy", "pacs"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file on one worker, and all users of `trained_study` on the same one, so that it trains once."""
    study_files = {item.path for item in items if "trained_study" in item.fixturenames}
    for item in items:
        group = "trained_study" if item.path in study_files else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
    # The longest groups start first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: (item.path not in study_files, item.path.parent.name not in SLOW_DIRECTORIES))


@pytest.fixture(scope="session", autouse=True)
def _isolated_user_directories(tmp_path_factory):
    """Redirect the cache and state directories of every test and child process to a temporary directory."""
    root = tmp_path_factory.mktemp("user")
    for name in ("ATTUNE_CACHE", "ATTUNE_HOME", "ATTUNE_SITE_HOME", "FLWR_HOME"):
        os.environ[name] = str(root / name.lower())


@pytest.fixture(scope="session")
def real_data():
    """The directory of public scans and tables. Its absence is a skip, and in CI a failure."""
    directory = Path(os.environ.get("ATTUNE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"No data in {directory}: set ATTUNE_TEST_DATA."
        )
    return directory


@pytest.fixture(scope="session")
def trained_study(tmp_path_factory, _isolated_user_directories):
    """A simulated study at 8 mm, opened, with a `compact` model trained on it."""
    import attune

    directory = tmp_path_factory.mktemp("trained-study")
    settings = attune.StudySettings(source_scans=120, site_scans=40, test_scans=60, voxel_size=8, seed=7)
    data = attune.simulate_study(directory / "study", settings)
    cohorts = {name: attune.open_cohort(path, attune.Recipe(voxel_size=8)) for name, path in data.items()}
    model = attune.train(cohorts["source"], attune.TrainSettings(preset="compact", epochs=20))
    model.save(directory / "base.attune")
    return SimpleNamespace(data=data, cohorts=cohorts, model=model, file=directory / "base.attune")


@pytest.fixture(scope="session")
def default_model(trained_study):
    """A model of the default preset, trained on the source of `trained_study`."""
    import attune

    return attune.train(trained_study.cohorts["source"])
