"""`attune round`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import attune
from attune.cli.daemon_output import format_timestamp
from attune.cli.model_options import create_command_group, expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stderr, print_stdout, print_table, show_progress
from attune.utils.text import format_count
from attune_server.cli.options import DEFAULT_HOME, HomeOption, RoundArgument
from attune_server.cli.round_evaluation import evaluate_round
from attune_server.cli.round_progress import follow_round, format_job_state
from attune_server.state_directory import CoordinatorDirectory

if TYPE_CHECKING:
    from attune_server.control.api import RoundResponse

app = create_command_group("Start, follow, evaluate and cancel rounds.")


@app.command("start")
@expand_model_options
def start_round(
    model: Annotated[Path, typer.Argument(help="The bundle to ship.")],
    source: Annotated[Path, typer.Option(metavar="DATA", help="The cohort that trained the model.")],
    settings: "attune.AdaptSettings",
    options: "attune.DataOptions",
    name: Annotated[
        str | None, typer.Option(help="The model's name at the sites (default: from its classes or target).")
    ] = None,
    task: Annotated[list[str] | None, typer.Option(help="Adapt on this column only. Repeatable.")] = None,
    site: Annotated[list[str] | None, typer.Option(help="Include this site only. Repeatable.")] = None,
    deadline_hours: Annotated[
        float, typer.Option(min=0, max=24 * 90, help="Hours until open jobs expire.")
    ] = 72,
    ship_unlearned: Annotated[
        bool, typer.Option("--ship-unlearned", help="Ship a model whose validation accuracy is at chance.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return as soon as the round is open.")] = False,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Adapt a model to each site, and follow their progress. Exits with 1 if a site's job fails.

    Example: attune round start model.attune --source data/source
    """
    from attune_server.control.api import START_ROUND
    from attune_server.rounds.spec import RoundSpec, make_table_absolute

    client = CoordinatorDirectory.open(home).get_control_client()
    spec = RoundSpec(
        model_file=model.absolute(),
        source=source.absolute(),
        settings=settings.replace(tasks=tuple(map(str.lower, task))) if task else settings,
        options=make_table_absolute(options, source),
        site_names=tuple(site or ()),
        deadline_hours=deadline_hours,
        allow_unlearned=ship_unlearned,
        name=name,
    )
    with show_progress() as progress:
        for update in client.stream(START_ROUND, spec):
            if update.progress:
                progress(update.progress)
    assert update.round
    print_stderr(f"Round {update.round.id} is open. It continues if this command is stopped.")
    round_ = update.round if detach else follow_round(client, update.round.id)
    _print_round(round_, as_json=as_json, exit_on_failure=not detach)


@app.command("status")
def show_round(
    round_id: RoundArgument = None,
    follow: Annotated[bool, typer.Option("--follow", help="Follow the round until it ends.")] = False,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Show the state of each site's job in a round.

    Example: attune round status --follow
    """
    from attune_server.control.api import GET_ROUND, RoundRequest

    client = CoordinatorDirectory.open(home).get_control_client()
    round_ = (
        follow_round(client, round_id) if follow else client.call(GET_ROUND, RoundRequest(round_id=round_id))
    )
    _print_round(round_, as_json=as_json, exit_on_failure=follow)


@app.command("cancel")
def cancel_round(
    round_id: RoundArgument = None,
    site: Annotated[str | None, typer.Option(help="Cancel this site's job only.")] = None,
    as_json: JsonFlag = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Cancel a round's open jobs. Their sites stop training, and keep their current models.

    Example: attune round cancel 3 --site st-marys
    """
    from attune_server.control.api import CANCEL_ROUND, CancelRoundRequest

    client = CoordinatorDirectory.open(home).get_control_client()
    round_ = client.call(CANCEL_ROUND, CancelRoundRequest(round_id=round_id, site_name=site))
    _print_round(round_, as_json=as_json, exit_on_failure=False)


app.command("evaluate")(evaluate_round)


@app.command("list")
def list_rounds(as_json: JsonFlag = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Show every round.

    Example: attune round list
    """
    from attune.service.control_rpc import EmptyRequest
    from attune_server.control.api import LIST_ROUNDS

    rounds = CoordinatorDirectory.open(home).get_control_client().call(LIST_ROUNDS, EmptyRequest()).root
    if as_json:
        print_json(rounds)
        return
    rows = [
        (
            item.id,
            format_timestamp(item.started),
            item.name,
            item.task and item.task.description,
            item.base,
            "open" if item.open else "ended",
            _format_deliveries(item),
        )
        for item in rounds
    ]
    print_table(["Round", "Started (UTC)", "Name", "Task", "Base", "State", "Delivered"], rows)


def _format_deliveries(round_: "RoundResponse") -> str:
    return f"{sum(job.state == 'delivered' for job in round_.sites)} of {len(round_.sites)}"


def _print_round(round_: "RoundResponse", *, as_json: bool, exit_on_failure: bool) -> None:
    if as_json:
        print_json(round_)
    else:
        _print_jobs(round_)
    # A rejection is a regular outcome of the acceptance check, not a failure.
    if exit_on_failure and any(job.state not in ("delivered", "rejected") for job in round_.sites):
        raise typer.Exit(1)


def _print_jobs(round_: "RoundResponse") -> None:
    delivered_count = sum(job.state == "delivered" for job in round_.sites)
    name = f" ({round_.name})" if round_.name else ""
    print_stdout(
        f"Round {round_.id}, base model {round_.base}{name}: delivered to {delivered_count} of "
        f"{format_count(len(round_.sites), 'site')}."
    )
    rows = [
        (
            job.site,
            format_job_state(job),
            job.model,
            job.protection and job.protection.description,
            job.privacy and job.privacy.description,
            f"{job.bytes_from_site / 1e3:,.0f}",
        )
        for job in round_.sites
    ]
    print_table(["Site", "State", "Model", "Update", "ε spent", "Sent (kB)"], rows)
    for job in round_.sites:
        if job.reason:
            print_stdout(f"{job.site}: {job.reason}")
