"""Parameters that several coordinator commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attune_server.state_directory import CoordinatorDirectory

if TYPE_CHECKING:
    from attune_server.context import CoordinatorContext

HomeOption = Annotated[Path, typer.Option(envvar="ATTUNE_HOME", help="The coordinator's state directory.")]
DEFAULT_HOME = Path("~/.attune")
RoundArgument = Annotated[int | None, typer.Argument(metavar="[ROUND]", help="Default: the latest.")]


def open_context(home: Path) -> "CoordinatorContext":
    """Open the database directly, which works whether or not the daemon is running."""
    from attune_server.context import CoordinatorContext

    return CoordinatorContext(CoordinatorDirectory.open(home))
