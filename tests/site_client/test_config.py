import json
import re
from pathlib import Path

import pytest

from attune.errors import AttuneError, ConfigError
from attune.federation.protocol.enrollment import Invite
from attune_server.config import CoordinatorConfig
from attune_site.config import SiteConfig
from attune_site.pacs_settings import PacsSettings

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()


def load_config_text(directory, text):
    (directory / "config.toml").write_bytes(text.encode())
    return SiteConfig.load(directory / "config.toml")


def read_documented_defaults(*section_titles):
    """Return each key in the sections' tables with its default, or None if that is not a TOML value."""
    defaults = {}
    for title in section_titles:
        section = MANUAL.split(f"\n## {title}\n")[1].split("\n## ")[0]
        for keys, default in re.findall(r"^\| (`.*?) \|(.*?)\|", section, re.MULTILINE):
            literal = re.fullmatch(r'`([\d"\[].*|true|false)`', default.strip())
            defaults |= dict.fromkeys(re.findall(r"`(\w+)`", keys), literal and json.loads(literal[1]))
    return defaults


@pytest.mark.parametrize(
    ("config_type", "section"), [(SiteConfig, "Site"), (CoordinatorConfig, "Coordinator")]
)
def test_manual_lists_every_key_with_its_default(config_type, section):
    defaults = {
        key: None if field.is_required() else json.loads(json.dumps(field.default))
        for key, field in config_type.model_fields.items()
        if key not in PacsSettings.model_fields  # documented in pacs.md
    }
    assert read_documented_defaults("Both", section) == defaults


def test_config_survives_saving(tmp_path):
    config = SiteConfig(data=tmp_path / 'a "b"\\ü', prevalence=(0.1, 0.3), sex_codes="1=M,2=F")
    config.save(tmp_path / "config.toml")
    assert SiteConfig.load(tmp_path / "config.toml") == config
    assert config.data_options.sex_codes == "1=M,2=F"


def test_config_accepts_bom_crlf_and_quoted_values(tmp_path):
    config = load_config_text(
        tmp_path, '\ufeffdata = "scans"\r\napprove_jobs = "yes"\r\nmin_participants = "40"\r\n'
    )
    assert (config.data, config.approve_jobs, config.min_participants) == (tmp_path / "scans", True, 40)


def test_environment_variable_overrides_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTUNE_SITE_MAX_EPOCHS", "7")
    assert load_config_text(tmp_path, 'data = "x"\nmax_epochs = 9').max_epochs == 7


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("min_participant = 100", "unknown key 'min_participant'"),
        ("[policy]\nmax_epochs = 3", "unknown key 'policy'"),
        ("max_epochs = 0", "max_epochs"),
        ("min_participants = true", "min_participants"),
        ("prevalence = [10, 30]", "less than or equal to 1"),
        ("prevalence = [0.5, 0.1]", r"low <= high, got \[0.5, 0.1\]"),
        ("approve_jobs = yes", "line 2"),
        ("max_epochs =\xa07", r"max_epochs =\\xa07"),
        ('metrics = "9471"', "HOST:PORT"),
        ('device = "gpu"', "device"),
        ("version = 2", "version"),
    ],
)
def test_invalid_config_is_rejected_with_its_cause(tmp_path, line, message):
    with pytest.raises(ConfigError, match=message):
        load_config_text(tmp_path, f'data = "x"\n{line}')


def test_invite_accepts_bom_and_crlf_but_not_truncation(federation):
    invite, path = federation.create_invite("north"), federation.directory / "north.invite"
    text = path.read_text()
    path.write_bytes(("\ufeff\n" + text).replace("\n", "\r\n").encode())
    assert Invite.read(path) == invite
    path.write_text(text[:200])
    with pytest.raises(AttuneError, match="again"):
        Invite.read(path)
