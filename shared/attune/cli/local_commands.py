"""Registration of the commands that run on one machine, without a daemon."""

import typer

from attune.cli.commands.adapt import adapt
from attune.cli.commands.check import check
from attune.cli.commands.compare import compare
from attune.cli.commands.explain import explain, priors
from attune.cli.commands.finetune import finetune
from attune.cli.commands.harmonize import harmonize
from attune.cli.commands.pathology import pathology
from attune.cli.commands.predict import evaluate, predict
from attune.cli.commands.preprocess import preprocess
from attune.cli.commands.simulate import simulate
from attune.cli.commands.train import train
from attune.cli.commands.tsne import tsne


def register_commands(app: typer.Typer) -> None:
    for command in (
        simulate,
        check,
        preprocess,
        harmonize,
        train,
        adapt,
        finetune,
        compare,
        predict,
        evaluate,
        explain,
        priors,
        pathology,
        tsne,
    ):
        app.command(rich_help_panel="On one machine")(command)
