"""Receipts as files: a signature followed by JSON, as the gateway sends them."""

from collections.abc import Iterable
from pathlib import Path

from attune.errors import ArgumentError
from attune.federation.protocol.envelope import MAX_BODY_BYTES, SignedEnvelope, sign_message, verify_message
from attune.federation.protocol.error_codes import JobError
from attune.federation.protocol.site_messages import ErasureReceipt
from attune.utils.atomic_io import write_atomically
from attune_server.context import CoordinatorContext

_SUFFIX = ".receipt"


def get_receipt_file(directory: Path, receipt: ErasureReceipt) -> Path:
    return directory / f"{receipt.site}-{receipt.time:%Y%m%dT%H%M%S.%f}{_SUFFIX}"


def write_receipt(context: CoordinatorContext, receipt: ErasureReceipt, directory: Path) -> None:
    content = sign_message(receipt, context.signing_key).signed_body
    write_atomically(get_receipt_file(directory, receipt), content, private=True)


def read_receipts(paths: Iterable[Path], federation_id: str) -> list[ErasureReceipt]:
    """Return the receipts in the given files and directories, oldest first.

    In a directory, a receipt of another federation is skipped.

    Raises:
        ArgumentError: A path does not exist, or is a file that this federation did not sign.
    """
    receipts = set()
    for path in paths:
        if path.is_dir():
            files = (file for file in path.glob(f"*{_SUFFIX}") if file.is_file())
            receipts |= {receipt for file in files if (receipt := _read_receipt(file, federation_id))}
        elif not path.is_file():
            raise ArgumentError(f"--receipts must be a receipt or a directory, but {path} does not exist.")
        elif receipt := _read_receipt(path, federation_id):
            receipts.add(receipt)
        else:
            raise ArgumentError(f"{path} is not an erasure receipt of this federation, or was modified.")
    return sorted(receipts, key=lambda receipt: receipt.time)


def _read_receipt(path: Path, federation_id: str) -> ErasureReceipt | None:
    with path.open("rb") as file:
        envelope = SignedEnvelope(file.read(MAX_BODY_BYTES))
    try:
        return verify_message(ErasureReceipt, envelope, federation_id)
    except JobError:
        return None
