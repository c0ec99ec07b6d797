"""The parameters of a new round."""

from pathlib import Path

from attune.cohort.options import DataOptions
from attune.schema.record import Record
from attune.schema.settings import AdaptSettings


class RoundSpec(Record):
    """Paths are absolute, because the daemon's working directory is not the caller's."""

    model_file: Path
    source: Path
    settings: AdaptSettings
    options: DataOptions
    # Empty means all sites.
    site_names: tuple[str, ...]
    deadline_hours: float
    allow_unlearned: bool = False
    # None selects the task's default name.
    name: str | None = None


def make_table_absolute(options: DataOptions, source: Path) -> DataOptions:
    """Resolve `options.table` as local commands do: in the source's directory, else in the working directory."""
    if not options.table:
        return options
    table = Path(options.table).expanduser()
    table_in_source = (source if source.is_dir() else source.parent) / table
    return options.replace(table=str((table_in_source if table_in_source.is_file() else table).absolute()))
