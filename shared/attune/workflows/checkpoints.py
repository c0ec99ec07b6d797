"""The location and lifetime of a job's checkpoint files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def get_checkpoint_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.checkpoint")


def get_priors_checkpoint_path(checkpoint: Path) -> Path:
    """Return the file that holds finished priors, so that a resumed run skips the baseline."""
    return checkpoint.with_name(f"{checkpoint.name}.priors")


@contextmanager
def delete_checkpoint_on_success(checkpoint: Path | None) -> Iterator[None]:
    """Delete the checkpoint files when the block completes. After an exception, they remain for resuming."""
    yield
    if checkpoint:
        for path in (checkpoint, get_priors_checkpoint_path(checkpoint)):
            path.unlink(missing_ok=True)
