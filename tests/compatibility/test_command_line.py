"""The options of release 0.1.0, and the --json fields of its commands that need no home, still exist."""

import pytest

from tests.compatibility import scenarios
from tests.compatibility.support import find_differences, invoke_command, read_fixture

EXPECTED_OPTIONS = read_fixture("options.json")
EXPECTED_JSON = read_fixture("local_commands.json")["json"]
USAGE_ERROR = 2


@pytest.fixture(scope="module")
def local_outputs(root):
    return scenarios.run_local_commands(root)["json"]


@pytest.mark.parametrize("command", EXPECTED_OPTIONS)
def test_command_accepts_stored_options(command):
    """The parser rejects an unknown option before --help takes effect, and converts no value."""
    arguments = [*command.split(), "--help"]
    for option, value_count in EXPECTED_OPTIONS[command].items():
        arguments += [option, *["1"] * value_count]

    result = invoke_command(*arguments)
    assert result.exit_code == 0, result.stderr
    assert invoke_command(*arguments, "--unknown-option").exit_code == USAGE_ERROR


@pytest.mark.parametrize("command", EXPECTED_JSON)
def test_local_command_keeps_json_fields(local_outputs, command):
    assert find_differences(EXPECTED_JSON[command], local_outputs[command], compare_values=False) == []


@pytest.mark.slow
def test_demo_keeps_json_fields(root):
    assert find_differences(read_fixture("demo.json"), scenarios.run_demo(root), compare_values=False) == []


@pytest.mark.parametrize(
    ("expected", "actual", "compare_values", "differences"),
    [
        ({"a": [{"b": 1.5}], "c": None}, {"a": [{}, {"b": 2, "new": 0}], "c": "x"}, False, []),
        ({"a": [{"b": 1}]}, {"a": [{"renamed": 1}]}, False, ["$.a[0].b: missing"]),
        ({"a": [1]}, {"a": []}, False, ["$.a[0]: missing"]),
        ({"a": None}, {}, False, ["$.a: missing"]),
        ({"a": 1}, {"a": True}, False, ["$.a: expected int, got bool"]),
        ({"a": "x"}, {"a": None}, False, ["$.a: expected str, got null"]),
        ([{"a": 1}], [{"a": 2, "new": 0}], True, ["$[0].a: expected 1, got 2"]),
        ([1], [1, 1], True, ["$: expected 1 items, got 2"]),
    ],
)
def test_find_differences_reports_incompatible_changes(expected, actual, compare_values, differences):
    assert find_differences(expected, actual, compare_values=compare_values) == differences
