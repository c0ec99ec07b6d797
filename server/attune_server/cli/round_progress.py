"""Live progress of a round: one bar per site on a terminal, and otherwise one line per state change."""

from typing import TYPE_CHECKING

from attune.cli.output import print_stderr
from attune.errors import StateError

if TYPE_CHECKING:
    from attune.service.control_rpc import ControlClient
    from attune_server.control.api import JobResponse, RoundResponse

_STATE_LABELS = {"job_approval": "job awaits approval", "result_approval": "result awaits approval"}


def format_job_state(job: "JobResponse") -> str:
    label = _STATE_LABELS.get(job.state, str(job.state))
    if not job.state.is_open:
        return label
    if job.attempt > 1:
        label += f", attempt {job.attempt}"
    if job.needs_upgrade:
        return f"{label} (site needs upgrade)"
    if not job.online:
        return f"{label} (site offline)"
    return f"{label} ({job.code})" if job.code else label


def follow_round(client: "ControlClient", round_id: int | None) -> "RoundResponse":
    """Display a round until it ends, and return its final state."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn

    from attune.service.control_rpc import DaemonNotRunningError
    from attune_server.control.api import FOLLOW_ROUND, RoundRequest

    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[state]}")
    task_ids: dict[str, TaskID] = {}
    labels: dict[str, str] = {}
    round_ = None
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
            for round_ in client.stream(FOLLOW_ROUND, RoundRequest(round_id=round_id)):
                for job in round_.sites:
                    label = format_job_state(job)
                    if job.site not in task_ids:
                        task_ids[job.site] = display.add_task(job.site, state=label)
                    percent = job.percent if job.state.is_open else 100
                    display.update(task_ids[job.site], completed=percent, state=label)
                    if not console.is_terminal and labels.get(job.site) != label:
                        print_stderr(f"{job.site}: {label}")
                    labels[job.site] = label
    except DaemonNotRunningError:
        if round_ is None:
            raise
        raise StateError(
            f"The daemon stopped. Round {round_.id} resumes when `attune serve` runs again; "
            "follow it with `attune round status --follow`."
        ) from None
    assert round_
    return round_
