"""Sends queued results to the PACS."""

import logging
from pathlib import Path

from pydicom.uid import EnhancedSRStorage, SecondaryCaptureImageStorage
from pynetdicom.association import Association
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from attune.errors import AttuneError, StateError
from attune_site.pacs.network import PacsError, open_association
from attune_site.pacs.retry_schedule import RetrySchedule
from attune_site.pacs.study_store import StudyStore
from attune_site.pacs_settings import PacsSettings

_DUPLICATE_INSTANCE_STATUS = 0x0111

log = logging.getLogger(__name__)


def _send_instance(association: Association, file: Path) -> None:
    try:
        status = association.send_c_store(file).get("Status")
    except ValueError:
        raise StateError("The PACS must accept Enhanced SR and Secondary Capture Image Storage.") from None
    except RuntimeError:  # the association has ended
        status = None
    if status is None:
        raise PacsError("The PACS ended the association before it acknowledged a result.")
    if status != _DUPLICATE_INSTANCE_STATUS and code_to_category(status) not in (
        STATUS_SUCCESS,
        STATUS_WARNING,
    ):
        raise StateError(f"The PACS refused a result with status 0x{status:04X}.")


class ResultSender:
    """Retries until the PACS has acknowledged every instance. A refused study does not delay the others."""

    def __init__(self, store: StudyStore) -> None:
        self._store, self._schedule = store, RetrySchedule()

    def send_results(self, settings: PacsSettings) -> None:
        """Send the studies that are due over one association. Raises `PacsError` if the PACS is unreachable."""
        if not (due := self._schedule.select_due(self._store.list_queue("delivery"))):
            return
        with open_association(settings, [EnhancedSRStorage, SecondaryCaptureImageStorage]) as association:
            for key, change_time in due.items():
                try:
                    self._send_study(association, key)
                    self._store.dequeue("delivery", key, change_time)
                except Exception as error:
                    is_expected = isinstance(error, AttuneError | OSError)
                    log.warning("Study %s: %s (trying again)", key, error, exc_info=not is_expected)
                    self._schedule.record_failure(key, change_time)
                    if isinstance(error, PacsError):
                        break

    def _send_study(self, association: Association, key: str) -> None:
        for result in self._store.list_undelivered_results(key):
            for file in sorted(self._store.get_outbox_directory(key, result).glob("*.dcm")):
                _send_instance(association, file)
                file.unlink()
            self._store.mark_delivered(key, result)
            log.info("Study %s: delivered the result of model %s", key, result.model_name)
