"""What `attune site erase` and `attune restore` print about erasures."""

from typing import TYPE_CHECKING

from attune.cli.daemon_output import format_timestamp
from attune.cli.output import print_stdout, print_table
from attune.utils.text import format_count

if TYPE_CHECKING:
    from attune.federation.protocol.site_messages import ErasureReceipt
    from attune_server.context import CoordinatorContext


def print_receipt(context: "CoordinatorContext", receipt: "ErasureReceipt") -> None:
    from attune_server.erasure.receipt_files import get_receipt_file

    print_stdout(
        f"Erased {receipt.site} on {format_timestamp(receipt.time)} UTC: its records of "
        f"{format_count(len(receipt.rounds), 'round')}, {format_count(receipt.file_count, 'file')}, and its "
        f"values in {format_count(receipt.redacted_audit_entry_count, 'audit entry', 'audit entries')}."
    )
    print_stdout(f"Signed receipt: {get_receipt_file(context.directory.receipts_directory, receipt)}")
    rows = [
        (kind, copy.file_name, format_timestamp(copy.time))
        for kind, copies in (("backup", receipt.backups), ("export", receipt.exports))
        for copy in copies
    ]
    if rows:
        print_stdout("These files can still hold its data. Delete them, and make a new backup:")
        print_table(["Kind", "File", "Written (UTC)"], rows)
    if receipt.unlisted_copy_count:
        print_stdout(f"`attune audit show` lists {format_count(receipt.unlisted_copy_count, 'older file')}.")


def print_restored_erasures(context: "CoordinatorContext") -> None:
    names = [site.name for site in context.repository.list_sites() if site.is_erased]
    print_stdout(f"Erased: {', '.join(names) or 'no site'}.")
    print_stdout(
        "An erasure after this backup is known only from its receipt, beside the backup or in --receipts. "
        "If another site was erased since, its data is back: run `attune site erase NAME` before `attune serve`."
    )
