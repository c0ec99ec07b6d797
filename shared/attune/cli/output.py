"""Terminal output of both programs: results go to stdout, and everything else to stderr."""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from attune.errors import format_error, is_user_error
from attune.progress import ProgressCallback, ProgressEvent
from attune.utils.staging import remove_staging_on_termination
from attune.utils.text import escape_control_characters

if TYPE_CHECKING:  # rich is imported lazily, to keep `status` fast
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _create_console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def print_stdout(text: str) -> None:
    typer.echo(escape_control_characters(text))


def print_stderr(text: str) -> None:
    typer.echo(escape_control_characters(text), err=True)


def print_json(result: object) -> None:
    """Print a response model, or a container of them, as JSON. Fields are written under their aliases."""
    typer.echo(json.dumps(result, indent=2, default=_to_json_value, allow_nan=False))


def _to_json_value(value: object) -> object:
    from pydantic import BaseModel

    return value.model_dump(mode="json", by_alias=True) if isinstance(value, BaseModel) else str(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.table import Table

    table = Table(*map(escape_control_characters, header), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else escape_control_characters(cell) for cell in row))
    _create_console().print(table)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws one bar for each stage."""
    from rich import progress as bars

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[loss]}"),
        console=_create_console(stderr=True),
        redirect_stdout=False,
    )
    task_ids: dict[str, bars.TaskID] = {}

    def update_display(event: ProgressEvent) -> None:
        if event.stage not in task_ids:
            display.start()
            task_ids[event.stage] = display.add_task(escape_control_characters(event.stage), loss="")
        loss = f"loss {event.metrics['loss']:.3f}" if "loss" in event.metrics else ""
        display.update(task_ids[event.stage], completed=event.done, total=event.total, loss=loss)

    try:
        yield update_display
    finally:
        if task_ids:
            display.stop()


def run_cli(app: typer.Typer) -> None:
    """Run `app`. An error that the user can fix is printed without a traceback, and the exit code is 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the encoding lacks
    try:
        with remove_staging_on_termination():
            app()
    except Exception as error:
        if not is_user_error(error):
            raise
        print_stderr(f"Error: {format_error(error)}")
        sys.exit(1)
