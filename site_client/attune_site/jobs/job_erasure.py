"""Removes a participant from the files and the state of the site's job."""

import shutil
from contextlib import suppress

from attune.errors import StorageError
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune_site.jobs.state_machine import OPEN_PHASES
from attune_site.jobs.state_store import JobStateStore
from attune_site.privacy.ledger import PrivacyLedger
from attune_site.privacy.tombstones import load_tombstones
from attune_site.privacy.update_protection import get_update_key
from attune_site.state_directory import SiteDirectory
from attune_site.storage.cohort_snapshot import read_participant_ids
from attune_site.storage.job_directory import JobDirectory
from attune_site.storage.job_state import JobState


def _may_contain_participant(home: SiteDirectory, state: JobState, pseudonym: str) -> bool:
    if state.snapshot is None:  # Its files are from version 0.1.0, or from an interrupted preparation.
        return True
    try:
        tombstones = load_tombstones(home)
        ids = read_participant_ids(JobDirectory(home, state.job).snapshot_directory, state.snapshot.checksum)
    except StorageError:
        return True
    return pseudonym in map(tombstones.hash_id, ids)


def erase_from_job(home: SiteDirectory, store: JobStateStore, pseudonym: str) -> int | None:
    """Delete each job directory that may contain the participant. The caller holds `lock_scan_data` exclusively.

    A job that has no update yet starts again without the participant. One that has an update fails, so that
    the update is not sent after the erasure.

    Returns:
        The round of the job that failed, if any.
    """
    store.remove_detail()
    state, ended_round, kept_directory = store.job_state, None, None
    if state and not _may_contain_participant(home, state, pseudonym):
        kept_directory = JobDirectory(home, state.job).root
    elif state:
        if state.encoder and state.phase in OPEN_PHASES:
            store.fail_job(state.job, JobError(ErrorCode.DECLINED, "A participant of this job was erased."))
            ended_round = state.job.round
        key = get_update_key(state.job)
        PrivacyLedger(home).discard_releases(lambda charge: charge.key == key)
    for directory in home.jobs_directory.glob("*"):
        if directory != kept_directory:
            with suppress(FileNotFoundError):  # The executor removes the files of ended jobs too.
                shutil.rmtree(directory)
    return ended_round
