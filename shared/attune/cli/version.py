"""The `--version` option of both programs."""

from typing import Annotated

import typer

from attune.cli.output import print_stdout


def _print_version(context: typer.Context, is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_stdout(f"{context.find_root().info_name} {version('attune-mri')}")
        raise typer.Exit


VersionFlag = Annotated[
    bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
]
