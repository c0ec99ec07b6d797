"""The HTML report of a round, from the coordinator's records."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from attune.federation.protocol.messages import BudgetState
from attune.reports.forest_plot import render_forest_plot
from attune.reports.model_card import build_model_card
from attune.utils.clock import get_utc_now
from attune.utils.text import format_count
from attune_server.context import CoordinatorContext
from attune_server.pages import write_audited_page
from attune_server.storage import model_files
from attune_server.storage.entities import SiteJob


@dataclass(frozen=True)
class _TimelineBar:
    """`left` and `width` are percentages of the round's duration."""

    state: str
    seconds: float
    left: float
    width: float


def _compute_timeline_bars(job: SiteJob, round_start: datetime, round_seconds: float) -> list[_TimelineBar]:
    bars = []
    for state, start, end in job.iterate_spans():
        offset, seconds = (start - round_start).total_seconds(), (end - start).total_seconds()
        bars.append(_TimelineBar(state, seconds, 100 * offset / round_seconds, 100 * seconds / round_seconds))
    return bars


def _normalize_loss_curve(losses: tuple[float, ...]) -> list[tuple[float, float]]:
    """Return points in the unit square, with y = 0 for the highest loss."""
    low, high, last_epoch = min(losses), max(losses), len(losses) - 1
    return [
        (epoch / last_epoch if last_epoch else 0.5, (high - loss) / (high - low) if high > low else 0.5)
        for epoch, loss in enumerate(losses)
    ]


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.1f} s"


def _get_latest_budget(context: CoordinatorContext, job: SiteJob) -> BudgetState | None:
    """Spent budget only grows, so the larger of the job's value and the site's report is the later one."""
    site = context.repository.find_site(job.site)
    budgets = filter(None, (site.report.privacy if site and site.report else None, job.privacy))
    return max(budgets, key=lambda budget: budget.epsilon_spent, default=None)


def write_report(context: CoordinatorContext, round_id: int | None, output_file: Path) -> int:
    """Write the report of a round (None: the latest), and return the round's id."""
    round_ = context.repository.get_round(round_id)
    jobs = context.repository.list_jobs(round_.id)
    is_open = any(job.state.is_open for job in jobs)
    end = get_utc_now() if is_open else max((job.timeline[-1].time for job in jobs), default=round_.started)
    round_seconds = max((end - round_.started).total_seconds(), 0.001)
    # The retention limit may have removed the base model.
    has_base = context.directory.get_base_model_file(round_.base).exists()
    base = model_files.load_base_model(context.directory, round_.base) if has_base else None
    results = {job.site: job.evaluation_result for job in jobs if job.evaluation_result}
    write_audited_page(
        context.directory,
        output_file,
        "round.html",
        (job.site for job in jobs),
        round=round_,
        jobs=jobs,
        is_open=is_open,
        round_seconds=round_seconds,
        bars={job.site: _compute_timeline_bars(job, round_.started, round_seconds) for job in jobs},
        budgets={job.site: _get_latest_budget(context, job) for job in jobs},
        is_learned=base is None or base.manifest.learned,
        card=build_model_card(base) if base else None,
        forest_plot=render_forest_plot(results) if results else None,
        normalize_loss_curve=_normalize_loss_curve,
        format_duration=_format_duration,
        format_count=format_count,
    )
    return round_.id
