"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DataArgument = Annotated[
    Path, typer.Argument(help="A BIDS directory, a directory of scans with a table, or a table of paths.")
]
ModelArgument = Annotated[Path, typer.Argument(help="A model bundle.")]
SourceOption = Annotated[Path, typer.Option("--source", help="The labeled cohort that trained the model.")]
OutputFileOption = Annotated[Path, typer.Option("--out", help="The file to write.")]
OutputDirectoryOption = Annotated[Path, typer.Option("--out", help="A new or empty directory to write.")]
AnatomyOption = Annotated[
    Path | None, typer.Option(help="Aligned real brains to start from, instead of the MNI template.")
]
TasksOption = Annotated[
    list[str] | None,
    typer.Option("--task", help="An auxiliary column; repeat for more (default: age and sex)."),
]
VoxelSizeOption = Annotated[float | None, typer.Option(help="Voxel size in mm (default: the preset's).")]
PageOption = Annotated[
    Path | None, typer.Option("--out", help="An HTML page to write, with the metrics and their plots.")
]
LabelMapOption = Annotated[
    list[str] | None,
    typer.Option("--map-label", metavar="OLD=NEW", help="Rename a label before scoring; repeat for more."),
]
OnlyLabelsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--only-label", help="Score only the scans with this label, after renaming; repeat for more."
    ),
]
DeviceOption = Annotated[
    str,
    typer.Option("--device", help="Compute device: auto (a usable GPU, else the CPU), cpu, cuda or cuda:N."),
]
