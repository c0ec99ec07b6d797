"""Removes a participant from the cache of prepared scans.

A cache entry has no participant id, and the participant's source files may be gone. An erasure therefore keeps
the entries of the other participants in the site's own data, and deletes the rest, which can be recomputed.
"""

import json
from contextlib import suppress
from pathlib import Path

from attune.cohort.loader import load_cohort
from attune.cohort.participant_filter import exclude_participants
from attune.errors import AttuneError
from attune.imaging.dataset.cache import compute_file_stamp
from attune_site.config import SiteConfig
from attune_site.privacy.tombstones import Tombstones


def _list_kept_stamps(config: SiteConfig, tombstones: Tombstones) -> set[str | None]:
    with suppress(AttuneError, OSError), exclude_participants(tombstones.contains):
        return set(map(compute_file_stamp, load_cohort(config.data, config.data_options, labels=False).scans))
    return set()


def _read_volume_name(entry_file: Path) -> str | None:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(entry_file.read_bytes())["volume"])
    return None


def erase_from_cache(cache_directory: Path, config: SiteConfig, tombstones: Tombstones) -> int:
    """Delete all but the entries of the remaining participants of `config.data`. Returns the number of files."""
    stamps = _list_kept_stamps(config, tombstones)
    files = [path for path in cache_directory.rglob("*") if path.is_file()]
    kept_entries = {path for path in files if path.suffix == ".json" and path.stem in stamps}
    kept_volumes = {(path.parent, _read_volume_name(path)) for path in kept_entries}
    deleted_files = [
        path for path in files if path not in kept_entries and (path.parent, path.stem) not in kept_volumes
    ]
    for path in deleted_files:
        path.unlink(missing_ok=True)
    return len(deleted_files)
