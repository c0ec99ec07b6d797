"""Runs the PACS connection in the site daemon."""

import logging
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

# pydicom has circular imports: a concurrent first import in two threads leaves it partially initialized.
import pydicom  # noqa: F401

from attune.errors import ConfigError
from attune.service.lifecycle import start_retry_thread
from attune.service.worker_process import WorkerProcess
from attune_site.config import load_site_config
from attune_site.pacs import metrics, tasks
from attune_site.pacs.scheduler import StudyScheduler
from attune_site.pacs.study_store import StudyStore
from attune_site.pacs_settings import PacsSettings
from attune_site.state_directory import SiteDirectory

if TYPE_CHECKING:
    from attune_site.pacs.delivery import ResultSender
    from attune_site.pacs.receiver import Receiver

_CONFIG_POLL_SECONDS = 1
_QUEUE_POLL_SECONDS = 0.1
_RETENTION_INTERVAL_SECONDS = 3600

log = logging.getLogger(__name__)


class _PacsService:
    """Each public method is one step of its own thread. pynetdicom is imported only once `pacs` is set."""

    def __init__(self, home: SiteDirectory) -> None:
        self._home, self._store = home, StudyStore(home)
        self._worker = WorkerProcess(tasks.preload_modules)
        self._scheduler = StudyScheduler(home, self._worker)
        self._sender: ResultSender | None = None
        self._receiver: Receiver | None = None
        self._config = load_site_config(home)
        self._receiver_settings: dict[str, object] = {}
        self._listening_since: float | None = None

    def apply_config(self) -> None:
        """Open, reopen or close the DICOM port as the config file says. An invalid file changes nothing."""
        with suppress(ConfigError):  # `status` and `doctor` report it
            self._config = load_site_config(self._home)
        config = self._config
        settings = config.model_dump(include=set(PacsSettings.model_fields))
        if self._receiver and settings != self._receiver_settings:
            self._listening_since = None
            self._receiver.close()
            self._receiver = None
        metrics.record_listening(bool(self._receiver) if config.pacs else None)
        if config.pacs and not self._receiver:
            from attune_site.pacs.receiver import Receiver

            try:
                self._receiver = Receiver(self._home, config)
            except OSError as error:
                raise ConfigError(f"cannot listen on pacs_listen = {config.pacs_listen!r}: {error}") from None
            self._receiver_settings, self._listening_since = settings, time.time()
            metrics.record_listening(True)
            log.info("Receiving DICOM as %s on %s", config.pacs_ae_title, config.pacs_listen)

    def score_studies(self) -> None:
        if not self._config.pacs:
            self._worker.stop()
        while listening_since := self._listening_since:
            self._worker.start()
            if not self._scheduler.score_next_study(self._config, listening_since):
                return

    def send_results(self) -> None:
        if (config := self._config).pacs:
            from attune_site.pacs.delivery import ResultSender

            self._sender = self._sender or ResultSender(self._store)
            self._sender.send_results(config)

    def remove_expired_images(self) -> None:
        self._store.remove_expired_images(self._config.pacs_retention_days * 86400)


def start_pacs_service(home: SiteDirectory, stop: threading.Event) -> None:
    """Start the threads that receive, score and deliver studies while the config key `pacs` is set."""
    service = _PacsService(home)
    start_retry_thread("DICOM port", service.apply_config, stop, _CONFIG_POLL_SECONDS)
    start_retry_thread("PACS scoring", service.score_studies, stop, _QUEUE_POLL_SECONDS)
    start_retry_thread("PACS delivery", service.send_results, stop, _QUEUE_POLL_SECONDS)
    start_retry_thread("PACS retention", service.remove_expired_images, stop, _RETENTION_INTERVAL_SECONDS)
