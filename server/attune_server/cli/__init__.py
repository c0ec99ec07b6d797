"""The `attune` command."""

from attune.collector import collect_rarely


def main() -> None:
    collect_rarely()
    from attune.cli.console import run
    from attune_server.cli.app import app

    run(app)
