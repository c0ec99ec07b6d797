"""Options that several site commands share."""

from pathlib import Path
from typing import Annotated

import typer

HomeOption = Annotated[
    Path, typer.Option(envvar="ATTUNE_SITE_HOME", help="Directory of this site's keys, policy and models.")
]
DEFAULT_HOME = Path("~/.attune-site")
DataArgument = Annotated[Path | None, typer.Argument(metavar="[DATA]", help="Default: this site's own data.")]
ModelOption = Annotated[
    str | None, typer.Option("--model", metavar="NAME|ID", help="Default: the default model in `models`.")
]
DeviceOption = Annotated[
    str | None,
    typer.Option(metavar="auto|cpu|cuda[:N]", help="Compute device. Default: `device` in config.toml."),
]
