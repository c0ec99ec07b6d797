"""Removes cached scans, unused models and the files of a failed job after `retention_days`."""

import logging
import shutil
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from attune.imaging.dataset.cache import prune_cache
from attune.utils.clock import get_utc_now
from attune_site.config import load_site_config
from attune_site.jobs.state_machine import OPEN_PHASES
from attune_site.jobs.state_store import JobStateStore
from attune_site.model_index import ModelIndex
from attune_site.model_registry import ModelRegistry
from attune_site.privacy.tombstones import lock_scan_data
from attune_site.state_directory import SiteDirectory

log = logging.getLogger(__name__)


def _get_required_model_ids(index: ModelIndex) -> set[str]:
    """Any accepted model can be activated again. Evaluations need the base models of those in a history."""
    current_ids = {
        model_id
        for history in index.histories.values()
        for model_id in (*history.activations, history.pending)
    }
    base_ids = {record.job.base for record in index.models if record.id in current_ids}
    return base_ids | {record.id for record in index.models if record.accepted}


def apply_retention(home: SiteDirectory, store: JobStateStore) -> None:
    """Apply the limit, unless scans are being processed."""
    retention_days = load_site_config(home).retention_days
    cutoff = (get_utc_now() - timedelta(days=retention_days)).timestamp()

    def is_expired(path: Path) -> bool:
        return path.stat().st_mtime < cutoff

    with suppress(BlockingIOError), lock_scan_data(home, exclusive=True, blocking=False):
        file_count = prune_cache(home.cache_directory, retention_days)
        required_ids = _get_required_model_ids(ModelRegistry(home).load_index())
        for path in home.models_directory.glob("*.attune"):
            is_job_base = (state := store.job_state) is not None and state.job.base == path.stem
            if path.stem not in required_ids and not is_job_base and is_expired(path):
                path.unlink()
                file_count += 1
        if not ((state := store.job_state) and state.phase in OPEN_PHASES):
            for directory in filter(is_expired, home.jobs_directory.glob("*")):
                shutil.rmtree(directory)
        if file_count:
            log.info("Removed %d files that were older than %d days", file_count, retention_days)
