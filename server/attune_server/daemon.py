"""`attune serve`: the gateway and the control socket, with the transport and the refits in child processes."""

import logging
import threading
from contextlib import closing
from functools import partial
from typing import NoReturn

from attune.errors import StateError
from attune.federation.transport.flower.fleet_proxy import FleetCallParser
from attune.federation.transport.flower.server import FlowerServerTransport
from attune.service.control_rpc import serve_control
from attune.service.lifecycle import acquire_daemon_lock, exit_process, start_retry_thread
from attune.service.logging_setup import LogFormat, configure_logging
from attune.service.prometheus import serve_metrics
from attune.service.worker_process import WorkerProcess
from attune.utils.gc_tuning import restore_gc_frequency
from attune_server.certificates import load_or_renew_credentials
from attune_server.context import CoordinatorContext
from attune_server.control.service import CoordinatorControlService
from attune_server.erasure.service import complete_erasures
from attune_server.gateway.app import Gateway
from attune_server.gateway.https_server import bind_listener, serve_https
from attune_server.metrics import collect_gauges
from attune_server.rounds.dispatcher import RequestDispatcher
from attune_server.rounds.refit_worker import RefitWorker
from attune_server.rounds.retention import apply_retention
from attune_server.rounds.service import expire_overdue_jobs
from attune_server.state_directory import CoordinatorDirectory

log = logging.getLogger(__name__)


class Coordinator:
    """Owns the gateway and the daemon's background threads."""

    def __init__(self, context: CoordinatorContext) -> None:
        self._context = context
        self._transport: FlowerServerTransport | None = None
        credentials = load_or_renew_credentials(context.directory, context.load_config())
        self.gateway = Gateway(context, credentials, FleetCallParser())

    def start_threads(self, stop: threading.Event) -> None:
        start_retry_thread("SuperLink", self._run_transport, stop, 0.1)
        start_retry_thread("Refit", RefitWorker(self._context, WorkerProcess()).run_next_refit, stop, 0.1)
        start_retry_thread("Deadlines", partial(expire_overdue_jobs, self._context), stop, 1)
        start_retry_thread("Erasure", partial(complete_erasures, self._context), stop, 10)
        start_retry_thread("Retention", partial(apply_retention, self._context), stop, 3600)
        start_retry_thread("Certificate", self._refresh_certificate, stop, 5)

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def _run_transport(self) -> None:
        with closing(FlowerServerTransport(self._context.directory.run)) as self._transport:
            try:
                self._transport.start_run()
                self.gateway.dispatcher = RequestDispatcher(self._context, self._transport)
                log.info("Ready for sites")
                self._transport.wait_until_stopped()
            finally:
                self.gateway.dispatcher = None
        raise StateError("the process has stopped")

    def _refresh_certificate(self) -> None:
        """Load a replaced certificate. If it is invalid, the current one stays in use."""
        credentials = load_or_renew_credentials(self._context.directory, self._context.load_config())
        if credentials.certificate != self.gateway.credentials.certificate:
            expiry_date = credentials.certificate.not_valid_after_utc.date()
            log.info("Serving a new certificate, valid until %s", expiry_date)
        self.gateway.credentials = credentials


def run_daemon(directory: CoordinatorDirectory, log_format: LogFormat | None) -> NoReturn:
    """Serve until SIGINT or SIGTERM. `log_format` overrides the config file."""
    context = CoordinatorContext(directory)
    config = context.load_config()
    with acquire_daemon_lock(directory.root) as stop, bind_listener(config) as listener:
        with closing(Coordinator(context)) as coordinator:
            gateway = coordinator.gateway
            configure_logging(log_format or config.log_format)
            restore_gc_frequency()
            coordinator.start_threads(stop)
            serve_metrics(config.metrics, directory.root, partial(collect_gauges, context, gateway), stop)
            https_thread = serve_https(gateway, listener)
            handlers = CoordinatorControlService(context, gateway).get_handlers()
            with serve_control(directory.root, handlers) as set_healthy:
                log.info("Listening for sites at %s", config.address)
                while not stop.wait(0.25):
                    set_healthy(https_thread.is_alive() and gateway.is_ready)
        exit_process()
