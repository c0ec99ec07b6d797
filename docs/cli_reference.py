"""Generate docs/cli.md from the command definitions: python -m docs.cli_reference"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from attune.cli.model_options import load_command_options
from attune.cohort.options import DataOptions
from attune_server.cli.app import app as coordinator
from attune_site.cli.app import app as site

PAGE = Path(__file__).with_name("cli.md")
_SHARED_PARAMETERS = {*DataOptions.model_fields, "home", "as_json", "json"}
_INTRODUCTION = """# Command reference

Generated from `--help` by `python -m docs.cli_reference`. `--install-completion` sets up your shell.

Results go to stdout, and progress and notes to stderr. The exit code is 1 for an error, 2 for a mistyped
command and 130 after Ctrl-C.

## Output files

- Only their owner can read outputs, whatever the umask: files have mode 0600 and directories 0700. To let a group read
  them, set `ATTUNE_OUTPUT_GROUP` to its name or id. The modes are then 0640 and 0750. Keys, invites, backups and a
  daemon's state are never shared.
- `--out` may replace an earlier output of the same kind, such as a model with a model. It is refused if it names one
  of the command's inputs or any other existing file.
- An output is written in a hidden `.partial-*` directory and renamed when it is complete. Ctrl-C, SIGTERM and SIGHUP
  remove that directory. After SIGKILL or a power failure, the next command that writes beside it removes it.
- The search for scans and tables skips Attune's own outputs. It recognizes predictions by their header, and output
  directories by the hidden file `.attune-output`.

## Shared options

| Option | Meaning |
|---|---|
| `--json` | Print the result as JSON. |
| `--home` | The directory with a daemon's keys and state. Default: `ATTUNE_HOME` or `ATTUNE_SITE_HOME`. |
"""


def iterate_commands() -> Iterator[tuple[str, Any]]:
    def iterate_leaves(name: str, command: Any) -> Iterator[tuple[str, Any]]:
        if not hasattr(command, "commands"):
            yield name, load_command_options(command)
        for word, subcommand in getattr(command, "commands", {}).items():
            yield from iterate_leaves(f"{name} {word}", subcommand)

    yield from iterate_leaves("attune", get_command(coordinator))
    yield from iterate_leaves("attune-site", get_command(site))


def _render_row(parameter: Any) -> str:
    name = parameter.opts[0] if parameter.param_type_name == "option" else parameter.name.upper()
    choices = ", ".join(f"`{choice}`" for choice in getattr(parameter.type, "choices", ()))
    notes = [
        parameter.help or "",
        choices and f"One of {choices}.",
        "Required." if parameter.required else "",
    ]
    if type(parameter.default) in (int, float, str):
        notes.append(f"Default: {parameter.default}.")
    return f"| `{name}` | {' '.join(filter(None, notes))} |\n"


def render_page() -> str:
    parts = [
        _INTRODUCTION,
        "\nEvery command that reads [scans and tables](data.md) takes these:\n\n| Option | Meaning |\n|---|---|\n",
    ]
    parts += [
        f"| `--{key.replace('_', '-')}` | {field.description} |\n"
        for key, field in DataOptions.model_fields.items()
    ]
    for name, command in iterate_commands():
        description, _, example = command.help.partition("Example:")
        parts.append(f"\n## {name}\n\n{description.strip()}\n\n```sh\n{example.strip()}\n```\n")
        if rows := [
            _render_row(parameter) for parameter in command.params if parameter.name not in _SHARED_PARAMETERS
        ]:
            parts += ["\n| Parameter | Meaning |\n|---|---|\n", *rows]
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render_page())
