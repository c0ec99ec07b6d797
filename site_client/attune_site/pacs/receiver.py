"""The C-STORE and C-ECHO server."""

import ipaddress
import logging
import re
import socket
import ssl
import threading
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from socketserver import BaseServer
from typing import Any

from pydicom import Dataset, uid
from pydicom.filereader import read_partial
from pydicom.tag import Tag
from pynetdicom import AllStoragePresentationContexts, build_context, evt, register_uid
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from attune.errors import AttuneError
from attune.federation.protocol.enrollment import split_address
from attune.utils.atomic_io import sync_to_disk
from attune.utils.clock import get_utc_now
from attune.utils.permissions import create_directory
from attune.utils.staging import create_staging_directory, remove_stale_staging
from attune_site.pacs import metrics, network
from attune_site.pacs.attribute_text import get_text
from attune_site.pacs.instance_spool import SpooledInstance, SpoolingProvider
from attune_site.pacs.result_identity import MANUFACTURER
from attune_site.pacs.study_store import StudyRecord, StudyStore
from attune_site.pacs_settings import PacsSettings, Peer
from attune_site.privacy.tombstones import Tombstones, load_tombstones, lock_scan_data
from attune_site.state_directory import SiteDirectory

# In order of preference. Deflate is absent because it would bypass the size limit.
_TRANSFER_SYNTAXES: list[str] = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.RLELossless,
    uid.ExplicitVRBigEndian,
    uid.JPEG2000,
    uid.JPEGBaseline8Bit,
]
# Siemens and Philips add such objects to MR studies. Refusing them would fail the transfer of the whole study.
_PRIVATE_CLASSES = ["1.3.12.2.1107.5.9.1", *(f"1.3.46.670589.11.0.0.12.{number}" for number in (1, 2, 4))]
_STORAGE_CLASSES = {
    *(context.abstract_syntax for context in AllStoragePresentationContexts),
    *_PRIVATE_CLASSES,
}
_UID_KEYWORDS = ("SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID")
_HEADER_TAGS = list(map(Tag, [*_UID_KEYWORDS, "StudyDate", "AccessionNumber", "Manufacturer", "PatientID"]))
_LAST_HEADER_TAG = int(max(_HEADER_TAGS))
_MAX_TEXT_LENGTH = 64
# Connections that may be negotiating in addition to the established associations.
_MAX_PENDING_CONNECTIONS = 32

# The C-STORE status and error comment of each refusal (DICOM PS3.4 B.2.3 and PS3.7 C.5).
_REFUSALS = {
    "too_large": (0xA700, "The instance exceeds pacs_max_instance_bytes."),
    "disk_full": (0xA700, "Disk full, unwritable, or below pacs_min_free_bytes."),
    "invalid_uid": (0xA900, "The study, series or instance UID is missing or invalid."),
    "unreadable": (0xC000, "The data set cannot be parsed."),
    "failed": (0x0110, "The site's state is damaged. See its log."),
    "erased": (0x0124, "This patient has been erased at this site."),
}
# The result, source and reason of each A-ASSOCIATE-RJ (DICOM PS3.8 9.3.4).
_REJECTIONS = {"unlisted_caller": (1, 1, 3), "wrong_ae_title": (1, 1, 7), "too_many_associations": (2, 3, 2)}

log = logging.getLogger(__name__)

for _index, _sop_class in enumerate(_PRIVATE_CLASSES):
    register_uid(_sop_class, f"PrivateStorage{_index}", StorageServiceClass)


def _matches_address(caller: Peer, address: str) -> bool:
    peer = ipaddress.ip_address(address)
    peer = getattr(peer, "ipv4_mapped", None) or peer
    with suppress(ValueError):
        return peer in ipaddress.ip_network(caller.host, strict=False)
    with suppress(OSError, UnicodeError):
        return any(peer == ipaddress.ip_address(item[4][0]) for item in socket.getaddrinfo(caller.host, None))
    return False


def _list_supported_contexts(association: Association) -> list[PresentationContext]:
    """Return only the requested classes, because pynetdicom copies the server's list for each connection."""
    requested = {context.abstract_syntax for context in association.requestor.requested_contexts}
    supported = requested & (_STORAGE_CLASSES | {Verification})
    return [build_context(sop_class, _TRANSFER_SYNTAXES) for sop_class in supported if sop_class]


def _read_header(path: Path) -> dict[str, str]:
    with path.open("rb") as stream:
        dataset = read_partial(
            stream, lambda tag, *_: int.__gt__(tag, _LAST_HEADER_TAG), specific_tags=[*_HEADER_TAGS]
        )
    return {element.keyword: get_text(dataset, element.keyword) for element in dataset}


class _Server(ThreadedAssociationServer):
    """Limits the connections, and keeps the TLS handshake out of the thread that accepts them."""

    daemon_threads = True
    request_queue_size = 64
    max_connections = 0

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        assert self.socket
        return self.socket.accept()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        handshake_count = sum("process_request_thread" in thread.name for thread in threading.enumerate())
        return handshake_count + len(self.active_associations) < self.max_connections

    def finish_request(self, request: Any, client_address: Any) -> None:
        if self.ssl_context:
            request.settimeout(network.NEGOTIATION_TIMEOUT_SECONDS)
            try:
                request = self.ssl_context.wrap_socket(request, server_side=True)
            except OSError as error:
                metrics.REJECTED_ASSOCIATIONS.labels("tls").inc()
                reason = error.reason if isinstance(error, ssl.SSLError) else error
                log.warning("DICOM TLS handshake with %s failed: %s", client_address[0], reason)
                return
        super().finish_request(request, client_address)


class Receiver:
    """Listens on `pacs_listen` from construction until `close`, and stores instances in the `StudyStore`.

    Raises:
        OSError: The address cannot be bound.
        ConfigError: The TLS files are unusable.
    """

    def __init__(self, home: SiteDirectory, settings: PacsSettings) -> None:
        self._home, self._settings, self._store = home, settings, StudyStore(home)
        self._admitted: list[Association] = []
        self._admission_lock = threading.Lock()
        self._recent_warnings = deque[tuple[object, ...]](maxlen=4)
        self._tombstones: tuple[bytes, Tombstones] | None = None
        entity = network.create_application_entity(settings)
        max_connections = settings.pacs_max_associations + _MAX_PENDING_CONNECTIONS
        # pynetdicom's count includes connections that have not identified themselves.
        entity.maximum_associations = max_connections
        create_directory(self._store.root, private=True)
        remove_stale_staging(self._store.root)
        with ExitStack() as stack:
            self._spool_directory = stack.enter_context(create_staging_directory(self._store.root))
            server: Any = entity.make_server(
                split_address(settings.pacs_listen),
                contexts=[build_context(Verification)],
                ssl_context=network.create_tls_context(settings, server_side=True),
                evt_handlers=[
                    (evt.EVT_CONN_OPEN, self._handle_connection),
                    (evt.EVT_CONN_CLOSE, lambda event: event.assoc.dimse.discard_partial_instance()),
                    (evt.EVT_REQUESTED, self._handle_association_request),
                    (evt.EVT_C_STORE, self._handle_store),
                ],
                server_class=_Server,
            )
            server.max_connections = max_connections
            threading.Thread(target=server.serve_forever, args=[0.1], name="DICOM", daemon=True).start()
            stack.callback(entity.shutdown)
            stack.callback(server.server_close)
            stack.callback(BaseServer.shutdown, server)
            self.close = stack.pop_all().close

    def _log_warning(self, *arguments: Any) -> None:
        """A recent warning is not logged again, because senders repeat refused requests."""
        if arguments not in tuple(self._recent_warnings):
            self._recent_warnings.append(arguments)
            log.warning(*arguments)

    def _handle_connection(self, event: evt.Event) -> None:
        network.configure_connection(event)
        event.assoc.dimse = SpoolingProvider(event.assoc, self._spool_directory, self._settings)

    def _handle_association_request(self, event: evt.Event) -> None:
        association = event.assoc
        request: Any = association.requestor.primitive
        # pynetdicom accepts the association if this handler raises.
        reason: str | None = "unlisted_caller"
        try:
            reason = self._admit_association(association, request.calling_ae_title, request.called_ae_title)
        finally:
            if reason:
                association.acse.send_reject(*_REJECTIONS[reason])
                association.kill()
                metrics.REJECTED_ASSOCIATIONS.labels(reason).inc()
                caller = f"{request.calling_ae_title}@{association.requestor.address}"
                self._log_warning("Rejected a DICOM association from %r: %s", caller, reason)

    def _admit_association(
        self, association: Association, calling_title: str, called_title: str
    ) -> str | None:
        """Return a key of `_REJECTIONS`, or None if the association may proceed."""
        callers = (caller for caller in self._settings.list_callers() if caller.ae_title == calling_title)
        if not any(_matches_address(caller, str(association.requestor.address)) for caller in callers):
            return "unlisted_caller"
        if called_title != self._settings.pacs_ae_title:
            return "wrong_ae_title"
        with self._admission_lock:
            self._admitted = [
                other
                for other in self._admitted
                if other.is_alive() and not (other.is_released or other.is_aborted)
            ]
            if len(self._admitted) >= self._settings.pacs_max_associations:
                return "too_many_associations"
            self._admitted.append(association)
        association.acceptor.supported_contexts = _list_supported_contexts(association)
        return None

    def _handle_store(self, event: evt.Event) -> Dataset:
        request: Any = event.request
        with request.DataSet as instance:
            try:
                outcome = instance.refusal or self._store_instance(instance, request)
            except OSError:
                outcome = "disk_full"
            except AttuneError as error:
                outcome = "failed"
                self._log_warning("Cannot store DICOM instances: %s", str(error))
        metrics.INSTANCES.labels(outcome).inc()
        response = Dataset()
        response.Status = 0
        if outcome in _REFUSALS:
            response.Status, response.ErrorComment = _REFUSALS[outcome]
            caller = event.assoc.requestor.ae_title
            self._log_warning("Refused a DICOM instance from %r: %s", caller, response.ErrorComment)
        return response

    def _get_tombstones(self) -> Tombstones:
        """Loading them reads the audit log, which is too slow for every instance."""
        file = self._home.tombstones_file
        stamp = file.read_bytes() if file.exists() else b""
        if self._tombstones is None or self._tombstones[0] != stamp:
            self._tombstones = stamp, load_tombstones(self._home)
        return self._tombstones[1]

    def _store_instance(self, instance: SpooledInstance, request: Any) -> str:
        """Return `stored`, `ignored` or a key of `_REFUSALS`."""
        try:
            header = _read_header(instance.path)
        except Exception:  # pydicom has no common exception type for a corrupt file.
            return "unreadable"
        if not all(re.fullmatch(r"[0-9.]{1,64}", header.get(keyword, "")) for keyword in _UID_KEYWORDS):
            return "invalid_uid"
        # Reports can contain a diagnosis, and Attune's own results must not be scored again.
        is_image = "Image Storage" in request.AffectedSOPClassUID.name
        if not is_image or header.get("Manufacturer") == MANUFACTURER:
            return "ignored"
        study = StudyRecord(
            study_uid=header["StudyInstanceUID"],
            patient_id=header.get("PatientID", "")[:_MAX_TEXT_LENGTH],
            accession_number=header.get("AccessionNumber", "")[:_MAX_TEXT_LENGTH],
            study_date=header.get("StudyDate", "")[:_MAX_TEXT_LENGTH],
            received=get_utc_now(),
        )
        sync_to_disk(instance.path)
        # The move originator is optional in DICOM.
        is_requested = request.MoveOriginatorApplicationEntityTitle == self._settings.pacs_ae_title
        with lock_scan_data(self._home, exclusive=False):
            if self._get_tombstones().contains(study.patient_id):
                return "erased"
            if is_requested or self._store.is_retrieving(study.study_uid):
                self._store.add_retrieved_instance(study.study_uid, header["SOPInstanceUID"], instance.path)
            else:
                self._store.add_instance(study, header["SOPInstanceUID"], instance.path)
        return "stored"
