"""Reads the base models, updates and heads in the state directory, and verifies their checksums."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from attune.bundle.serialization import Bundle
from attune.errors import StorageError
from attune.utils.hashing import compute_sha256
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage.entities import SiteJob


class CorruptFileError(StorageError):
    """A stored model file is missing, or does not match the checksum in the database."""

    code = "corrupt_file"


@dataclass(frozen=True)
class StoredFile:
    path: Path
    # A SHA-256 digest or its prefix. None if the file was missing when its database was migrated.
    checksum: str | None

    def read_verified(self) -> bytes:
        """Return the content. Raises `CorruptFileError`."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            raise CorruptFileError(
                f"{self.path} is missing. If `retention_days` did not remove it, copy it from a backup."
            ) from None
        if not compute_sha256(content).startswith(self.checksum or ""):
            raise CorruptFileError(
                f"{self.path} is corrupt: it does not match its checksum. Replace it with a copy from an "
                "earlier backup, or delete it."
            )
        return content


def get_base_model(directory: CoordinatorDirectory, model_id: str) -> StoredFile:
    """A model's id is a prefix of the SHA-256 of its file."""
    return StoredFile(directory.get_base_model_file(model_id), model_id)


def get_encoder(directory: CoordinatorDirectory, job: SiteJob) -> StoredFile:
    return StoredFile(directory.get_encoder_file(job.round, job.site), job.encoder)


def get_head(directory: CoordinatorDirectory, job: SiteJob) -> StoredFile:
    return StoredFile(directory.get_head_file(job.round, job.site), job.head)


def iterate_job_files(directory: CoordinatorDirectory, job: SiteJob) -> Iterator[StoredFile]:
    if job.encoder:
        yield get_encoder(directory, job)
    if job.refit:
        yield get_head(directory, job)


def load_base_model(directory: CoordinatorDirectory, model_id: str) -> Bundle:
    return Bundle.from_bytes(
        get_base_model(directory, model_id).read_verified(), f"The base model {model_id}"
    )
