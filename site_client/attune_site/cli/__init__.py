"""The `attune-site` command."""

from attune.utils.gc_tuning import reduce_gc_frequency


def main() -> None:
    reduce_gc_frequency()
    from attune.cli.output import run_cli
    from attune_site.cli.app import app

    run_cli(app)
