"""Removes old model files and cached scans. The records of a round stay in the database."""

import logging
import shutil
from datetime import timedelta

from attune.utils.clock import get_utc_now
from attune.utils.text import format_count
from attune_server.context import CoordinatorContext
from attune_server.storage.entities import Round, Site, SiteJob, State

log = logging.getLogger(__name__)


def apply_retention(context: CoordinatorContext) -> None:
    """Remove the files that are older than `retention_days` and that no job or site uses."""
    retention_days = context.load_config().retention_days
    if not retention_days:
        return
    repository, directory = context.repository, context.directory
    if not repository.count_open_jobs():
        from attune.imaging.dataset.cache import prune_cache

        prune_cache(None, retention_days)
    with context.lock_stored_files():
        # A job is marked before its files are removed, so that a crash leaves no row without its file.
        with repository.transaction():
            pruned_count = _mark_expired_jobs(context, timedelta(days=retention_days))
        # The transaction excludes `open_round`, which may store one of these base models again.
        with repository.transaction():
            rounds, used_bases = repository.list_rounds(), set()
            for round_ in rounds:
                jobs = repository.list_jobs(round_.id)
                for job in jobs:
                    if job.is_pruned and (path := directory.get_job_directory(job.round, job.site)).exists():
                        shutil.rmtree(path)
                is_recent = round_.started > get_utc_now() - timedelta(days=retention_days)
                if is_recent or not all(job.is_pruned for job in jobs):
                    used_bases.add(round_.base)
            for base in {round_.base for round_ in rounds} - used_bases:
                directory.get_base_model_file(base).unlink(missing_ok=True)
    if pruned_count:
        log.info("Removed the files of %s", format_count(pruned_count, "expired job"))


def _mark_expired_jobs(context: CoordinatorContext, max_age: timedelta) -> int:
    repository, count = context.repository, 0
    rounds = {round_.id: round_ for round_ in repository.list_rounds()}
    for site in repository.list_sites():
        jobs = repository.list_site_jobs(site.name)
        used_models = _find_used_models(site, jobs, rounds)
        for job in jobs:
            is_expired = not job.state.is_open and job.timeline[-1].time < get_utc_now() - max_age
            if is_expired and not job.is_pruned and job.model not in used_models:
                repository.save(job.replace(is_pruned=True))
                count += 1
    return count


def _find_used_models(site: Site, jobs: list[SiteJob], rounds: dict[int, Round]) -> set[str | None]:
    """Return the models that the site uses or can roll back to. Without its report, that may be any of them."""
    delivered_jobs = [job for job in jobs if job.state is State.DELIVERED]
    if site.report is None:
        return {job.model for job in delivered_jobs}
    models = {
        model_id
        for status in site.report.models
        for model_id in (status.model, status.pending_model, *status.previous_models)
        if model_id
    }
    # The report may predate a delivery.
    latest_models = {rounds[job.round].model_name: job.model for job in delivered_jobs}
    later_models = (job.model for job in delivered_jobs if job.timeline[-1].time > site.report.time)
    return {*models, *latest_models.values(), *later_models}
