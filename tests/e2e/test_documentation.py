"""Checks the documentation against the code, and runs its commands."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import cli_reference
from tests.support.process_cluster import REPOSITORY_ROOT, make_environment


def read_code_blocks(page, language):
    code_blocks = re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)
    assert code_blocks
    return "".join(code_blocks)


def test_command_reference_matches_help():
    assert cli_reference.PAGE.read_text() == cli_reference.render_page(), "run python -m docs.cli_reference"


def test_command_examples_use_existing_options():
    for name, command in cli_reference.iterate_commands():
        example = command.help.partition("Example:")[2].split()
        assert name.split()[-1] in example
        known_options = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in example if word.startswith("--")} <= known_options, name


@pytest.mark.parametrize(
    "page",
    [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))],
    ids=lambda page: page.name,
)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.slow
def test_tutorial_commands_succeed(tmp_path):
    variables = make_environment()
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    subprocess.run(
        ["bash", "-ec", read_code_blocks("docs/tutorial.md", "sh")], cwd=tmp_path, env=variables, check=True
    )
    script = [sys.executable, "-c", read_code_blocks("docs/tutorial.md", "python")]
    assert float(subprocess.check_output(script, cwd=tmp_path, env=variables)) > 0.75


@pytest.mark.slow
def test_readme_commands_succeed_in_fresh_clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", REPOSITORY_ROOT, tmp_path], check=True)
    # The README runs `make test`, which is limited to one file here to avoid recursion.
    variables = make_environment() | {"PYTEST_ADDOPTS": "tests/cohort/test_splits.py"}
    output = subprocess.check_output(
        ["bash", "-ec", read_code_blocks("README.md", "sh")], cwd=tmp_path, env=variables, text=True
    )
    assert "Mean gain: +" in output
    assert " passed" in output
