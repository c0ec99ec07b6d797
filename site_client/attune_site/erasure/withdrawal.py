"""Leaves the federation, and stores the coordinator's signed receipt for its erasure."""

import shutil
from pathlib import Path

from attune.errors import StateError
from attune.federation.protocol.envelope import SignedEnvelope, verify_message
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.site_messages import WITHDRAWAL_PATH, ErasureReceipt
from attune.federation.security.keys import derive_public_key
from attune.utils.atomic_io import write_atomically
from attune_site.config import load_site_config
from attune_site.connection import enrollment, gateway_client
from attune_site.privacy.egress import Egress
from attune_site.state_directory import SiteDirectory

WITHDRAWAL_EVENT = "left"


def get_receipt_file(home: SiteDirectory) -> Path:
    """Return the path of the receipt for the current keys. A site that joins again has new keys."""
    return home.receipts_directory / f"{derive_public_key(home.load_keys().signing)[:16]}.receipt"


def has_left(home: SiteDirectory) -> bool:
    return home.receipts_directory.exists() and get_receipt_file(home).exists()


def check_membership(home: SiteDirectory) -> None:
    if has_left(home):
        raise StateError(
            "This site has left the federation. Its models still work. To join again, run `attune-site join` "
            "with a new invite."
        )


def _verify_receipt(home: SiteDirectory, content: bytes) -> ErasureReceipt:
    membership = enrollment.load_membership(home)
    receipt = verify_message(ErasureReceipt, SignedEnvelope(content), membership.federation)
    expected = membership.federation, membership.site, derive_public_key(home.load_keys().signing)
    if (receipt.federation, receipt.site, receipt.signing_key) != expected:
        raise JobError(ErrorCode.REPLAYED, "The coordinator's receipt is for another site or key.")
    return receipt


def leave_federation(home: SiteDirectory) -> ErasureReceipt:
    """Have the coordinator erase all that came from this site. Calling it again returns the stored receipt.

    The site keeps its models, its audit log and its privacy ledger.

    Raises:
        GatewayUnreachableError: The coordinator cannot be reached. Call it again.
        RequestRefusedError: The coordinator does not accept the site's key.
        JobError: The receipt is not authentic.
    """
    if not has_left(home):
        config = load_site_config(home)
        enrollment.rotate_keys(home, config, only_unfinished=True)
        _, membership = enrollment.refresh_membership(home, config)
        request = Egress(home, membership).release_withdrawal()
        content = gateway_client.send_message(membership, config, WITHDRAWAL_PATH, request)
        receipt = _verify_receipt(home, content)
        home.open_audit_log().append(
            WITHDRAWAL_EVENT, erasure=receipt, receipt=SignedEnvelope(content).message_digest
        )
        write_atomically(get_receipt_file(home), content, private=True)
    shutil.rmtree(home.jobs_directory, ignore_errors=True)
    home.round_request_file.unlink(missing_ok=True)
    return _verify_receipt(home, get_receipt_file(home).read_bytes())
