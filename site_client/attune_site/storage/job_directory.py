"""The files of one job. Their checksums are in the job state."""

from pathlib import Path
from typing import Literal

from attune.errors import StorageError
from attune.federation.protocol.messages import Job
from attune.utils.atomic_io import write_atomically
from attune.utils.hashing import compute_sha256
from attune_site.state_directory import SiteDirectory

WeightsName = Literal["encoder", "auxiliary", "head"]


def write_job_file(path: Path, content: bytes) -> str:
    """Write a private file and return its SHA-256."""
    write_atomically(path, content, private=True)
    return compute_sha256(content)


def read_job_file(path: Path, checksum: str | None) -> bytes:
    """Read a file and verify its SHA-256. `checksum` is None for a file that version 0.1.0 wrote.

    Raises:
        StorageError: The file is missing or does not match `checksum`.
    """
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise StorageError(f"{path} is missing. Request a new round.") from None
    if checksum is not None and compute_sha256(content) != checksum:
        raise StorageError(f"{path} does not match its checksum. Check the disk, and request a new round.")
    return content


class JobDirectory:
    def __init__(self, home: SiteDirectory, job: Job) -> None:
        self.root = home.jobs_directory / job.nonce
        self.checkpoint_file = self.root / "checkpoint.safetensors"
        self.snapshot_directory = self.root / "cohort"

    def get_weights_file(self, name: WeightsName) -> Path:
        return self.root / f"{name}.safetensors"

    def write_weights(self, name: WeightsName, content: bytes) -> str:
        return write_job_file(self.get_weights_file(name), content)

    def read_weights(self, name: WeightsName, checksum: str | None) -> bytes:
        return read_job_file(self.get_weights_file(name), checksum)
