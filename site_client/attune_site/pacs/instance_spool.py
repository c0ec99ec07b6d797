"""Streams each incoming instance to a file, and applies the size limits to every fragment.

pynetdicom's own streaming has no limit, writes to the system's temporary directory, and drops the association
when the disk is full.
"""

import io
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from pydicom.filewriter import write_file_meta_info
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.dsutils import create_file_meta
from pynetdicom.pdu_primitives import P_DATA

from attune_site.pacs_settings import PacsSettings

_MAX_COMMAND_BYTES = 2**16
# Asynchronous operations are not negotiated, so a conforming caller has one outstanding request.
_MAX_OUTSTANDING_REQUESTS = 8


class SpooledInstance(io.BytesIO):
    """A DICOM file that is being received. It is a `BytesIO` only because pynetdicom requires one.

    Attributes:
        path: The file. `close` deletes it, unless it has been moved.
        refusal: `too_large` or `disk_full` once the content is being discarded.
    """

    def __init__(self, directory: Path, settings: PacsSettings, association: Association) -> None:
        self.path = directory / uuid.uuid4().hex
        self.refusal: str | None = None
        self._settings, self._association, self._byte_count = settings, association, 0

    def write(self, fragment: bytes) -> int:  # type: ignore[override]
        is_first = self._byte_count == 0
        self._byte_count += len(fragment)
        if self._byte_count > self._settings.pacs_max_instance_bytes:
            self._refuse("too_large")
        if self.refusal is None and fragment:
            try:
                self._append(self._encode_preamble() + fragment if is_first else fragment)
            except OSError:
                self._refuse("disk_full")
        return len(fragment)

    def _append(self, content: bytes) -> None:
        if shutil.disk_usage(self.path.parent).free - len(content) < self._settings.pacs_min_free_bytes:
            raise OSError("The free space is below pacs_min_free_bytes.")
        with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.write(content)

    def _encode_preamble(self) -> bytes:
        message, stream = self._association.dimse.message, io.BytesIO(bytes(128) + b"DICM")
        assert message
        stream.seek(0, io.SEEK_END)
        # A malformed request yields a file without meta information, which the handler cannot read.
        with suppress(AttributeError, StopIteration, TypeError, ValueError):
            contexts = self._association.accepted_contexts
            context = next(context for context in contexts if context.context_id == message.context_id)
            file_meta = create_file_meta(
                sop_class_uid=message.command_set.AffectedSOPClassUID,
                sop_instance_uid=message.command_set.AffectedSOPInstanceUID,
                transfer_syntax=context.transfer_syntax[0],
            )
            write_file_meta_info(stream, file_meta)  # type: ignore[arg-type]
            return stream.getvalue()
        return b""

    def _refuse(self, refusal: str) -> None:
        self.refusal = self.refusal or refusal
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        super().close()


class SpoolingProvider(DIMSEServiceProvider):
    """Gives each incoming message a `SpooledInstance` in `directory` as its data set."""

    def __init__(self, association: Association, directory: Path, settings: PacsSettings) -> None:
        super().__init__(association)
        self._directory, self._settings = directory, settings

    def receive_primitive(self, primitive: P_DATA) -> None:
        if self.message is None:
            self.message = DIMSEMessage()
            self.message.data_set = SpooledInstance(self._directory, self._settings, self.assoc)
        try:
            is_valid = (
                self.message.encoded_command_set.tell() <= _MAX_COMMAND_BYTES
                and self.msg_queue.qsize() <= _MAX_OUTSTANDING_REQUESTS
            )
            if is_valid:
                super().receive_primitive(primitive)
        except Exception:  # pydicom has no common exception type for a corrupt command.
            is_valid = False
        if not is_valid:
            self.dul.event_queue.put("Evt19")  # "invalid PDU", which aborts the association

    def discard_partial_instance(self) -> None:
        if self.message and self.message.data_set:
            self.message.data_set.close()
