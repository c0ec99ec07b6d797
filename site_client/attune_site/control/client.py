"""The CLI's calls to the site daemon."""

from contextlib import suppress

from attune.service.control_rpc import EmptyRequest
from attune.utils.atomic_io import write_atomically
from attune_site.control import api
from attune_site.state_directory import SiteDirectory


def fetch_status(home: SiteDirectory) -> api.SiteStatusResponse:
    return home.get_control_client().call(api.GET_STATUS, EmptyRequest())


def record_shown_job(home: SiteDirectory, job: api.JobStatus) -> None:
    """Record that the operator has seen `job`, so that `submit_decision` accepts it without a round number."""
    if job.approval_id:
        with suppress(OSError):  # `status` must work on a full disk
            write_atomically(home.shown_approval_file, job.approval_id, private=True)


def submit_decision(home: SiteDirectory, round_number: int | None, *, approve: bool) -> api.ApprovalResponse:
    """Approve or decline what waits in `round_number`, or what the operator was last shown if it is None."""
    shown_id = (
        home.shown_approval_file.read_text(errors="replace") if home.shown_approval_file.exists() else None
    )
    request = api.ApprovalRequest(round=round_number, approval_id=shown_id, approve=approve)
    return home.get_control_client().call(api.DECIDE_APPROVAL, request)
