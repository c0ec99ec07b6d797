"""Backup and restore of the state directory as one zip file."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from attune.errors import ArgumentError, StorageError
from attune.utils.atomic_io import create_directory_atomically, create_file_atomically
from attune.utils.output_paths import check_writable
from attune.utils.staging import create_staging_directory
from attune_server.context import CoordinatorContext
from attune_server.erasure.receipt_files import read_receipts
from attune_server.erasure.service import complete_erasures, repeat_erasures
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage import model_files
from attune_server.storage.database import Database
from attune_server.storage.model_files import CorruptFileError, StoredFile
from attune_server.storage.repository import Repository


def create_backup(context: CoordinatorContext, output_file: Path) -> None:
    """Write the database, audit log, keys, config, certificate and models. The daemon may be running.

    Raises:
        ArgumentError: `output_file` exists.
        StorageError: The database or a model file is corrupt. Nothing is written then.
    """
    check_writable(output_file)
    if output_file.exists():
        raise ArgumentError(f"{output_file} already exists. Choose another --out.")
    # An erasure either precedes the backup completely, or lists it in its receipt.
    with context.lock_stored_files():
        complete_erasures(context)
        context.audit_log.append("backed up", to=output_file)
        _write_archive(context, output_file)


def _write_archive(context: CoordinatorContext, output_file: Path) -> None:
    directory = context.directory
    with (
        create_file_atomically(output_file, private=True) as staged_file,
        create_staging_directory(staged_file.parent) as scratch_directory,
        ZipFile(staged_file, "w", strict_timestamps=False) as archive,
    ):
        # The database is copied first, because a file is always written before the row that refers to it.
        # It is also the first member, by which a backup is recognized.
        database_copy = scratch_directory / directory.database_file.name
        context.repository.database.copy_to(database_copy)
        stored_files = _list_stored_files(database_copy, directory)
        archive.write(database_copy, database_copy.name)
        (audit_directory := scratch_directory / "audit").mkdir()
        context.audit_log.copy_to(audit_directory)
        for path in (
            *audit_directory.iterdir(),
            directory.keys_file,
            directory.config_file,
            directory.certificate_file,
        ):
            if path.exists():
                archive.write(path, path.name)
        for path in directory.receipts_directory.glob("*.receipt"):
            archive.write(path, path.relative_to(directory.root))
        for file in stored_files:
            archive.writestr(str(file.path.relative_to(directory.root)), file.read_verified())


def restore_backup(
    backup_file: Path, directory: CoordinatorDirectory, receipt_paths: Sequence[Path] = ()
) -> CoordinatorContext:
    """Extract and verify a backup of any release into a new or empty directory. A failure leaves nothing there.

    A site is erased again if its receipt is in the backup's directory or in `receipt_paths`.

    Raises:
        ArgumentError: `backup_file` does not exist, `directory` is not empty, or a receipt is invalid.
        StorageError: The backup is incomplete or corrupt, or a newer release wrote it.
    """
    if not backup_file.is_file():
        raise ArgumentError(f"There is no backup at {backup_file}. `attune backup` writes one.")
    with create_directory_atomically(directory.root, private=True) as staged_root:
        staged = CoordinatorDirectory(staged_root)
        _extract_archive(backup_file, staged)
        for file in _list_stored_files(staged.database_file, staged):
            try:
                file.read_verified()
            except CorruptFileError:
                raise CorruptFileError(
                    f"{file.path.relative_to(staged_root)} in {backup_file} is corrupt: it does not match its "
                    "checksum. Restore an earlier backup, or delete that member with `zip -d`."
                ) from None
        context = CoordinatorContext(staged)
        with closing(context.repository.database) as database:
            receipts = read_receipts((backup_file.parent, *receipt_paths), context.federation_id)
            repeat_erasures(context, receipts)
            context.repository.mark_restored()
            context.audit_log.append("restored", backup=backup_file)
            database.enable_wal()
    return CoordinatorContext(directory)


def _extract_archive(backup_file: Path, directory: CoordinatorDirectory) -> None:
    try:
        with ZipFile(backup_file) as archive:
            archive.extractall(directory.root)
        if not (directory.is_set_up() and directory.keys_file.is_file()):
            raise BadZipFile("it has no database, config file or keys")
    except (BadZipFile, EOFError, NotImplementedError, zlib.error) as error:
        raise StorageError(f"{backup_file} is not a complete backup of a coordinator ({error}).") from None


def _list_stored_files(database_file: Path, directory: CoordinatorDirectory) -> list[StoredFile]:
    """Check a database's integrity, and return the existing files in `directory` that it refers to."""
    with closing(Database(database_file)) as database:
        database.check_integrity()
        repository, files = Repository(database), set()
        for round_ in repository.list_rounds():
            files.add(model_files.get_base_model(directory, round_.base))
            for job in repository.list_jobs(round_.id):
                files.update(model_files.iterate_job_files(directory, job))
    return sorted((file for file in files if file.path.exists()), key=lambda file: file.path)
