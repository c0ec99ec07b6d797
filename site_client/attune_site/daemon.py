"""`attune-site run`: the connection, the executors, the site reports, the control socket and the metrics."""

import logging
from contextlib import closing
from functools import partial
from typing import NoReturn

from attune.federation.protocol.enrollment import Membership
from attune.federation.protocol.envelope import MAX_BODY_BYTES
from attune.federation.transport.base import ClientTransport
from attune.federation.transport.flower.client import FlowerClientTransport
from attune.service.control_rpc import serve_control
from attune.service.lifecycle import acquire_daemon_lock, exit_process, start_retry_thread
from attune.service.logging_setup import LogFormat, configure_logging
from attune.service.prometheus import serve_metrics
from attune.service.worker_process import WorkerProcess
from attune.utils.gc_tuning import restore_gc_frequency
from attune_site.config import SiteConfig, load_site_config
from attune_site.connection.enrollment import load_membership
from attune_site.connection.gateway_client import read_trusted_certificates
from attune_site.connection.manager import ConnectionManager
from attune_site.control.service import SiteControlService
from attune_site.erasure.retention import apply_retention
from attune_site.erasure.withdrawal import check_membership, has_left
from attune_site.inference.daemon_prediction import PREDICT, preload_worker, serve_prediction
from attune_site.jobs.evaluation import EvaluationExecutor
from attune_site.jobs.executor import JobExecutor
from attune_site.jobs.request_handler import JobRequestHandler
from attune_site.jobs.state_store import JobStateStore
from attune_site.metrics import collect_site_metrics
from attune_site.model_registry import ModelRegistry
from attune_site.pacs.service import start_pacs_service
from attune_site.site_reporter import SiteReporter
from attune_site.state_directory import SiteDirectory

# The policy's limit is checked for each job. The transport's is at least this, so that the policy's can be
# raised without reconnecting.
_MIN_TRANSPORT_LIMIT_BYTES = 10**9
_RETENTION_INTERVAL_SECONDS = 3600

log = logging.getLogger(__name__)


def _create_transport(home: SiteDirectory, membership: Membership, config: SiteConfig) -> ClientTransport:
    return FlowerClientTransport(
        home.run,
        address=membership.address,
        authority="\n".join(read_trusted_certificates(membership, config)),
        proxy=config.proxy,
        keys_file=home.keys_file,
        max_request_bytes=max(config.max_model_bytes, _MIN_TRANSPORT_LIMIT_BYTES) + MAX_BODY_BYTES,
    )


def run_daemon(home: SiteDirectory, log_format: LogFormat | None) -> NoReturn:
    """Run the site until SIGINT, SIGTERM or `leave`. `log_format` overrides the config file's."""
    config, membership = load_site_config(home), load_membership(home)
    check_membership(home)
    restore_gc_frequency()
    with acquire_daemon_lock(home.root) as stop:
        store = JobStateStore(home)
        ModelRegistry(home).upgrade_index()
        configure_logging(log_format or config.log_format)
        log.info("Site %s is connecting to %s", membership.site, membership.address)
        handler = JobRequestHandler(home, membership, store)
        connection = ConnectionManager(home, _create_transport, handler.handle_request, stop)

        def get_connection_error() -> str | None:
            return connection.connection_error or handler.version_error

        worker, reporter = WorkerProcess(partial(preload_worker, home)), SiteReporter(home)
        job_executor = JobExecutor(home, store, worker, stop)
        evaluation_executor = EvaluationExecutor(home, worker, stop)

        def run_next_task() -> None:
            job_executor.run_next_step()
            evaluation_executor.answer_requests(reporter.take_evaluation_requests())

        def send_report() -> None:
            stop.wait(0.2 if get_connection_error() else reporter.send_report())

        with closing(connection):
            start_retry_thread("Connection", connection.serve_connection, stop, 0.2)
            start_retry_thread("Worker", run_next_task, stop, 0)
            start_retry_thread("Report", send_report, stop, 0)
            start_retry_thread(
                "Retention", lambda: apply_retention(home, store), stop, _RETENTION_INTERVAL_SECONDS
            )
            start_pacs_service(home, stop)
            serve_metrics(
                config.metrics,
                home.root,
                lambda: collect_site_metrics(home, store, connected=get_connection_error() is None),
                stop,
            )
            control = SiteControlService(home, store, get_connection_error)
            methods = [*control.bind_methods(), PREDICT.bind(partial(serve_prediction, home, worker))]
            with serve_control(home.root, methods) as set_healthy:
                while not (stop.wait(0.25) or has_left(home)):
                    set_healthy(get_connection_error() is None)
        exit_process()
