"""The `Runtime` of a command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from attune.cli.output import show_progress

if TYPE_CHECKING:
    from attune.training.runtime import Runtime


@contextmanager
def open_runtime(device: str, checkpoint: Path | None = None) -> Iterator["Runtime"]:
    """Tune this process for computation, and yield a runtime on `device` that draws progress bars."""
    from attune.training.runtime import Runtime
    from attune.training.tuning import tune_process
    from attune.utils.device import resolve_device

    tune_process()
    with show_progress() as progress:
        yield Runtime(resolve_device(device), progress, checkpoint)
