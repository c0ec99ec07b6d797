"""The operator's request for a round. The daemon reports it until a matching job arrives."""

from contextlib import suppress

from attune.errors import StorageError
from attune.federation.protocol.messages import Job
from attune.federation.protocol.site_messages import RoundRequest
from attune.schema.json_store import load_record, save_record
from attune.utils.clock import get_utc_now
from attune_site.state_directory import SiteDirectory


def save_round_request(home: SiteDirectory, name: str | None) -> None:
    save_record(RoundRequest(time=get_utc_now(), name=name), home.round_request_file)


def load_round_request(home: SiteDirectory) -> RoundRequest | None:
    with suppress(FileNotFoundError, StorageError):
        return load_record(RoundRequest, home.round_request_file)
    return None


def clear_round_request(home: SiteDirectory, job: Job) -> None:
    """Remove the request if `job` fulfills it."""
    if (request := load_round_request(home)) and request.name in (None, job.name):
        home.round_request_file.unlink(missing_ok=True)
