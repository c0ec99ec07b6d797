"""Help texts, shell completion and import cost of both programs."""

import os
import re
import subprocess
import sys

import pytest
import typer

from attune_server.cli.app import app as coordinator
from attune_site.cli.app import app as site


def iterate_leaf_commands(command, words):
    if not hasattr(command, "commands"):
        yield " ".join(words), command
    for name, child in getattr(command, "commands", {}).items():
        yield from iterate_leaf_commands(child, [*words, name])


@pytest.mark.parametrize("app", [coordinator, site])
def test_every_command_help_has_example(app):
    help_texts = {
        name: command.help for name, command in iterate_leaf_commands(typer.main.get_command(app), [])
    }
    assert [
        name
        for name, text in help_texts.items()
        if not re.search(f"Example: ({app.info.name} )?{name}", text)
    ] == []


@pytest.mark.parametrize(
    ("program", "prefix", "expected"), [("attune", "ser", "serve"), ("attune-site", "jo", "join")]
)
def test_bash_completion_suggests_command(program, prefix, expected):
    variable = f"_{program.upper().replace('-', '_')}_COMPLETE"
    variables = {variable: "complete_bash", "COMP_WORDS": f"{program} {prefix}", "COMP_CWORD": "1"}
    script = f"{sys.prefix}/bin/{program}"
    assert subprocess.check_output([script], env=os.environ | variables, text=True).split() == [expected]


@pytest.mark.parametrize("package", ["attune_server", "attune_site"])
@pytest.mark.parametrize("command", ["--help", "status"])
def test_help_and_status_avoid_slow_imports(tmp_path, package, command):
    for name in ("attune.db", "config.toml", "membership.json"):
        (tmp_path / name).touch()
    arguments = [sys.executable, "-X", "importtime", "-m", package, command]
    homes = dict.fromkeys(["ATTUNE_HOME", "ATTUNE_SITE_HOME"], str(tmp_path))
    log = subprocess.run(arguments, env=os.environ | homes, capture_output=True, text=True).stderr
    imported = {entry.rpartition("|")[2].strip() for entry in log.splitlines()}
    assert ("grpc" if command == "status" else "typer") in imported
    assert imported & {"torch", "numpy", "pandas", "flwr", "matplotlib", "sqlalchemy"} == set()
    assert ("rich" if command == "status" else "pydantic") not in imported


def test_mistyped_command_prints_one_suggestion():
    result = subprocess.run([sys.executable, "-m", "attune_server", "trian"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("Did you mean 'train'?")) == (2, 1)
