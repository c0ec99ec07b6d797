"""Erases a site in two steps, so that a crash at any point loses neither the request nor the receipt.

One transaction deletes the site's rows and stores an incomplete `Erasure`. `complete_erasures` then removes
the files, redacts the audit log and rewrites the database. It is idempotent, and the daemon repeats it.
"""

import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from attune.errors import ArgumentError, AttuneError
from attune.federation.protocol.envelope import (
    SignedEnvelope,
    parse_unverified_message,
    sign_message,
    verify_message,
)
from attune.federation.protocol.error_codes import JobError
from attune.federation.protocol.site_messages import (
    MAX_LISTED_COPIES,
    ErasureReceipt,
    ExternalCopy,
    WithdrawalRequest,
)
from attune.federation.security.audit_log import AuditEntry
from attune.utils.clock import get_utc_now
from attune.utils.staging import remove_stale_staging
from attune_server.context import CoordinatorContext
from attune_server.erasure.audit_entries import SiteAuditEntries, find_site_entries, redact_entries
from attune_server.erasure.receipt_files import write_receipt
from attune_server.site_authentication import verify_site_message
from attune_server.storage.entities import Erasure, Site

log = logging.getLogger(__name__)


def erase_site(context: CoordinatorContext, name: str) -> ErasureReceipt:
    """Erase all that came from a site, and end its enrollment. For an erased site, return its last receipt.

    Raises:
        ArgumentError: There is no such site.
        StorageError: The audit log was modified, or a file cannot be written. Repeat the call after the fix.
    """
    with context.lock_stored_files():
        with context.repository.transaction():
            site = context.repository.find_site(name)
            if site is None:
                raise ArgumentError(f"There is no site {name!r}. See `attune site list`.")
            if site.is_erased:
                receipt = context.repository.list_erasures(site.name)[-1].receipt
            else:
                receipt = _begin_erasure(context, site, requested_by_site=False)
        complete_erasures(context)
    return receipt


def withdraw_site(context: CoordinatorContext, envelope: SignedEnvelope) -> SignedEnvelope:
    """Erase the site that signed a `WithdrawalRequest`, unless it is erased already, and sign its receipt.

    Raises:
        JobError: The message is malformed, or not signed by the site.
        StateError: The site is neither enrolled nor erased.
    """
    # The signature is verified before the lock is taken too, so that only a site can wait for the lock.
    if _find_earlier_receipt(context, envelope) is None:
        verify_site_message(context, WithdrawalRequest, envelope)
    with context.lock_stored_files():
        with context.repository.transaction():
            if (receipt := _find_earlier_receipt(context, envelope)) is None:
                _, site = verify_site_message(context, WithdrawalRequest, envelope)
                receipt = _begin_erasure(context, site, requested_by_site=True)
        complete_erasures(context)
    return sign_message(receipt, context.signing_key)


def repeat_erasures(context: CoordinatorContext, receipts: Iterable[ErasureReceipt]) -> None:
    """Apply to a restored state each of `receipts` that it lacks."""
    known_receipts = [erasure.receipt for erasure in context.repository.list_erasures()]
    new_receipts = [receipt for receipt in receipts if receipt not in known_receipts]
    for receipt in new_receipts:
        with context.repository.transaction():
            site = context.repository.find_site(receipt.site)
            _record_erasure(context, receipt, _find_entries(context, site) if site else SiteAuditEntries())
    complete_erasures(context)


def complete_erasures(context: CoordinatorContext) -> None:
    """Finish each erasure that has begun."""
    if all(erasure.is_complete for erasure in context.repository.list_erasures()):
        return
    directory = context.directory
    with context.lock_stored_files():
        for erasure in context.repository.list_erasures():
            if erasure.is_complete:
                continue
            for job_directory in directory.list_job_directories(erasure.site):
                shutil.rmtree(job_directory)
            # An interrupted write of the audit log leaves its content in a staging directory.
            remove_stale_staging(directory.root)
            redact_entries(context.audit_log, erasure.site, erasure.audit_entry_numbers)
            context.repository.database.purge_deleted_rows()
            write_receipt(context, erasure.receipt, directory.receipts_directory)
            _write_receipt_beside_backups(context, erasure.receipt)
            context.repository.save(erasure.replace(is_complete=True, audit_entry_numbers=()))
            log.info("Erased site %s", erasure.site, extra={"site": erasure.site})


def _find_earlier_receipt(context: CoordinatorContext, envelope: SignedEnvelope) -> ErasureReceipt | None:
    """Find the receipt by the key that signed the request: another site may have been given the name since."""
    site_name = parse_unverified_message(WithdrawalRequest, envelope).site
    for erasure in reversed(context.repository.list_erasures(site_name)):
        if signing_key := erasure.receipt.signing_key:
            with suppress(JobError):
                verify_message(WithdrawalRequest, envelope, signing_key)
                return erasure.receipt
    return None


def _find_entries(context: CoordinatorContext, site: Site) -> SiteAuditEntries:
    model_ids = {job.model for job in context.repository.list_site_jobs(site.name) if job.model}
    return find_site_entries(context.audit_log, site.name, model_ids)


def _begin_erasure(context: CoordinatorContext, site: Site, *, requested_by_site: bool) -> ErasureReceipt:
    entries, job_directories = _find_entries(context, site), context.directory.list_job_directories(site.name)
    receipt = ErasureReceipt(
        federation=context.federation_id,
        site=site.name,
        signing_key=site.signing_key,
        time=get_utc_now(),
        requested_by_site=requested_by_site,
        rounds=tuple(job.round for job in context.repository.list_site_jobs(site.name)),
        file_count=sum(path.is_file() for directory in job_directories for path in directory.iterdir()),
        redacted_audit_entry_count=len(entries.redactable),
        backups=_list_copies(entries.backups),
        exports=_list_copies(entries.exports),
        unlisted_copy_count=sum(
            max(0, len(copies) - MAX_LISTED_COPIES) for copies in (entries.backups, entries.exports)
        ),
    )
    _record_erasure(context, receipt, entries)
    return receipt


def _list_copies(entries: Sequence[AuditEntry]) -> tuple[ExternalCopy, ...]:
    """The receipt goes to the site, so it has no directory names."""
    return tuple(
        ExternalCopy(time=entry.time, file_name=Path(entry.details["to"]).name)
        for entry in entries[-MAX_LISTED_COPIES:]
    )


def _record_erasure(context: CoordinatorContext, receipt: ErasureReceipt, entries: SiteAuditEntries) -> None:
    repository, name = context.repository, receipt.site
    if site := repository.find_site(name):
        name = site.name
        repository.delete_site_jobs(name)
        repository.save(
            Site(name=name, enrollment_status="erased", token_digest="", invite_expires=receipt.time)
        )
    numbers = tuple(entry.number for entry in entries.redactable)
    repository.save(Erasure(site=name, time=receipt.time, receipt=receipt, audit_entry_numbers=numbers))
    digest = sign_message(receipt, context.signing_key).message_digest
    context.audit_log.append("site erased", site=name, receipt=digest)


def _write_receipt_beside_backups(context: CoordinatorContext, receipt: ErasureReceipt) -> None:
    """`attune restore` reads the receipts in a backup's directory."""
    directories = set()
    for backup_file in {Path(entry.details["to"]) for entry in context.audit_log.find_entries("backed up")}:
        with suppress(OSError):
            if backup_file.is_file():
                directories.add(backup_file.parent)
    for directory in directories:
        try:
            write_receipt(context, receipt, directory)
        except (OSError, AttuneError) as error:
            log.warning("Cannot put the receipt of %s beside the backups: %s", receipt.site, error)
