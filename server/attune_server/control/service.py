"""The daemon's implementation of the control methods."""

import os
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from attune.errors import StateError
from attune.federation.protocol.enrollment import get_software_version
from attune.progress import ProgressEvent
from attune.service.control_rpc import EmptyRequest, RpcHandler
from attune.service.worker_process import WorkerProcess
from attune.utils.clock import get_utc_now
from attune_server.context import CoordinatorContext
from attune_server.control import api
from attune_server.control.site_overview import describe_site_overview
from attune_server.gateway.app import Gateway
from attune_server.rounds import service as round_service
from attune_server.rounds.spec import RoundSpec
from attune_server.rounds.worker_tasks import preload_imaging
from attune_server.storage.entities import Round, Site

# A stream sends a response at least this often, so that each side notices when the other is gone.
_HEARTBEAT_SECONDS = 5
_FOLLOW_INTERVAL_SECONDS = 0.25


class CoordinatorControlService:
    def __init__(self, context: CoordinatorContext, gateway: Gateway) -> None:
        self._context, self._repository, self._gateway = context, context.repository, gateway

    def get_handlers(self) -> list[RpcHandler]:
        return [
            api.GET_STATUS.bind(self.get_status),
            api.LIST_SITES.bind(self.list_sites),
            api.GET_ROUND.bind(self.get_round),
            api.LIST_ROUNDS.bind(self.list_rounds),
            api.CANCEL_ROUND.bind(self.cancel_round),
            api.START_ROUND.bind(self.start_round),
            api.FOLLOW_ROUND.bind(self.stream_round_updates),
        ]

    def get_status(self, request: EmptyRequest) -> api.StatusResponse:
        sites = self._repository.list_enrolled_sites()
        return api.StatusResponse(
            pid=os.getpid(),
            software=get_software_version(),
            federation=self._context.federation_id,
            ready=self._gateway.is_ready,
            certificate_expires=self._gateway.credentials.certificate.not_valid_after_utc,
            sites_online=sum(self._gateway.is_online(site.name) for site in sites),
            sites_enrolled=len(sites),
            open_rounds=[round_.id for round_ in self._repository.list_open_rounds()],
            sites_needing_upgrade=[site.name for site in sites if site.needs_upgrade],
            sites=[
                describe_site_overview(self._repository, site, is_online=self._gateway.is_online(site.name))
                for site in sites
            ],
        )

    def list_sites(self, request: EmptyRequest) -> api.SiteList:
        return api.SiteList([self._describe_site(site) for site in self._repository.list_sites()])

    def get_round(self, request: api.RoundRequest) -> api.RoundResponse:
        return self._describe_round(self._repository.get_round(request.round_id))

    def list_rounds(self, request: EmptyRequest) -> api.RoundList:
        return api.RoundList([self._describe_round(round_) for round_ in self._repository.list_rounds()])

    def cancel_round(self, request: api.CancelRoundRequest) -> api.RoundResponse:
        round_id = round_service.cancel_round(self._context, request.round_id, request.site_name)
        return self.get_round(api.RoundRequest(round_id=round_id))

    def stream_round_updates(self, request: api.RoundRequest) -> Iterator[api.RoundResponse]:
        """Yield the round after each change, until it ends."""
        round_, previous, sent_time = self._repository.get_round(request.round_id), None, 0.0
        while True:
            response = self._describe_round(round_)
            if response != previous or time.monotonic() > sent_time + _HEARTBEAT_SECONDS:
                previous, sent_time = response, time.monotonic()
                yield response
            if not response.open:
                return
            time.sleep(_FOLLOW_INTERVAL_SECONDS)

    def start_round(self, spec: RoundSpec) -> Iterator[api.StartRoundUpdate]:
        """Yield the progress of the preparation, then the new round. A disconnect cancels the preparation."""
        events: queue.SimpleQueue[ProgressEvent | None] = queue.SimpleQueue()
        disconnected = threading.Event()

        def check_connected() -> None:
            if disconnected.is_set():
                raise StateError("The caller disconnected.")

        # Not the refit worker: preparing raw scans can take hours, and must not delay other rounds.
        worker = WorkerProcess(preload_imaging)
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(
                round_service.start_round, self._context, spec, worker, events.put, check_connected
            )
            future.add_done_callback(lambda _: events.put(None))
            executor.submit(worker.stop)
            try:
                while not (future.done() and events.empty()):
                    try:
                        yield api.StartRoundUpdate(progress=events.get(timeout=1))
                    except queue.Empty:
                        yield api.StartRoundUpdate()
            finally:
                disconnected.set()
            yield api.StartRoundUpdate(round=self._describe_round(future.result()))

    def _describe_site(self, site: Site) -> api.SiteResponse:
        status: api.SiteStatus
        if site.enrollment_status == "enrolled":
            status = "online" if self._gateway.is_online(site.name) else "offline"
        elif site.enrollment_status == "invited" and site.invite_expires < get_utc_now():
            status = "invite_expired"
        else:
            status = site.enrollment_status
        return api.SiteResponse(
            name=site.name,
            status=status,
            key=site.signing_key,
            last_seen=get_utc_now() if status == "online" else site.last_seen,
            software=site.software,
            protocol_version=site.protocol_version,
            needs_upgrade=site.needs_upgrade,
        )

    def _describe_round(self, round_: Round) -> api.RoundResponse:
        outdated_sites = {site.name for site in self._repository.list_sites() if site.needs_upgrade}
        jobs = tuple(
            api.JobResponse.model_validate(job, from_attributes=True).replace(
                online=self._gateway.is_online(job.site),
                needs_upgrade=job.site in outdated_sites,
                reason=round_.describe_outcome(job),
            )
            for job in self._repository.list_jobs(round_.id)
        )
        response = api.RoundResponse.model_validate(round_, from_attributes=True)
        return response.replace(
            name=round_.model_name, open=any(job.state.is_open for job in jobs), sites=jobs
        )
