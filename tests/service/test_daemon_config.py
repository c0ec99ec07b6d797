import re
from pathlib import Path

import pytest
from pydantic_settings import SettingsConfigDict

from attune.errors import ConfigError
from attune.service.config import DaemonConfig


class ExampleConfig(DaemonConfig):
    model_config = SettingsConfigDict(env_prefix="EXAMPLE_")

    data: Path | None = None
    min_participants: int = 30
    approve_jobs: bool = False


def load_config(directory, text):
    (directory / "config.toml").write_bytes(text.encode())
    return ExampleConfig.load(directory / "config.toml")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_load_reads_file_saved_by_any_editor(tmp_path, newline):
    lines = ["\ufeffdata = 'Köln/scans'", '\tmin_participants = "50"  # policy', 'approve_jobs = "yes"']
    config = load_config(tmp_path, newline.join(lines))
    assert (config.data, config.min_participants, config.approve_jobs) == (tmp_path / "Köln/scans", 50, True)


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("min_participants = 1.000", "min_participants"),
        ('min_participants = "1.000"', "min_participants"),
        ("min_participants = true", "min_participants"),
        ('data = ""', "non-empty path"),
        ('data = "scans\\new"', "control characters"),
        ('data = "~no-such-user/scans"', "does not exist"),
        ("data = “scans”", "“scans”"),
        ('device = "gpu"', "auto, cpu, cuda or cuda:N, got 'gpu'"),
        ("[policy]", "unknown key 'policy'"),
    ],
)
def test_load_rejects_ambiguous_value(tmp_path, line, expected_text):
    with pytest.raises(ConfigError, match=re.escape(expected_text)):
        load_config(tmp_path, line)


def test_device_defaults_to_auto_and_survives_saving(tmp_path):
    assert load_config(tmp_path, "version = 1").device == "auto"
    ExampleConfig(device="cuda:1").save(tmp_path / "config.toml")
    assert ExampleConfig.load(tmp_path / "config.toml").device == "cuda:1"


def test_load_rejects_misspelled_environment_override(tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_HOME", "/srv/attune")
    monkeypatch.setenv("EXAMPLE_MIN_PARTICIPANTS", "50")
    assert load_config(tmp_path, "min_participants = 40").min_participants == 50
    monkeypatch.setenv("EXAMPLE_APPROVE_JOB", "true")
    with pytest.raises(ConfigError, match="Did you mean EXAMPLE_APPROVE_JOBS"):
        load_config(tmp_path, "")
