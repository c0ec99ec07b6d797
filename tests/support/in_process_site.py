"""A site's request handler, executor and control service in the test's process, stepped manually."""

import threading
from dataclasses import dataclass

import httpx
from typer.testing import CliRunner

from attune.errors import AttuneError
from attune.federation.protocol.enrollment import HELLO_PATH, HelloResponse, Membership, get_software_version
from attune.federation.protocol.envelope import SignedEnvelope, sign_message
from attune.federation.protocol.messages import Job
from attune.schema.json_store import save_record
from attune.schema.settings import AdaptSettings
from attune.service.control_rpc import EmptyRequest
from attune.service.worker_process import InlineWorker
from attune.utils.clock import get_utc_now
from attune_server.certificates import load_or_renew_credentials
from attune_server.config import CoordinatorConfig
from attune_server.gateway.app import SIGNED_MESSAGE_HANDLERS
from attune_site.cli.app import app
from attune_site.config import SiteConfig
from attune_site.connection import gateway_client
from attune_site.control.api import ApprovalRequest
from attune_site.control.service import SiteControlService
from attune_site.jobs.executor import JobExecutor
from attune_site.jobs.request_handler import JobRequestHandler
from attune_site.jobs.state_store import JobStateStore
from attune_site.model_index import ScanOptions
from attune_site.model_registry import ModelRegistry
from attune_site.state_directory import SiteDirectory


def update_site_config(home, **settings):
    SiteConfig(**SiteConfig.load(home.config_file).model_dump() | settings).save(home.config_file)


@dataclass
class InProcessSite:
    home: SiteDirectory
    membership: Membership

    @classmethod
    def create(cls, directory, invite, keys, **settings):
        """Write the home directory of a site that the coordinator has enrolled with `keys`."""
        home = SiteDirectory(directory)
        membership = Membership(**invite.model_dump(include=set(Membership.model_fields)))
        keys.save(home.keys_file)
        home.open_audit_log().initialize()
        save_record(membership, home.membership_file)
        SiteConfig(**settings).save(home.config_file)
        return cls(home, membership)

    def __post_init__(self):
        self.name = self.membership.site
        self.restart()

    def restart(self):
        self.store = JobStateStore(self.home)
        self.handler = JobRequestHandler(self.home, self.membership, self.store)
        self.executor = JobExecutor(self.home, self.store, InlineWorker(), threading.Event())
        self.control = SiteControlService(self.home, self.store, lambda: self.handler.version_error)
        self.needs_base_model = False

    @property
    def job_state(self):
        return self.store.job_state

    def handle_request(self, envelope):
        return self.handler.handle_request(envelope)

    def run_pending_step(self):
        self.executor.run_next_step(timeout_seconds=0)

    def get_status(self):
        return self.control.get_status(EmptyRequest())

    def approve(self, round_number, approve=True):
        return self.control.decide_approval(ApprovalRequest(round=round_number, approve=approve))


def deliver_model(federation, site, **settings):
    """Run a whole round, and return the id of the site's model."""
    federation.start_round(**settings)
    federation.run_job(site)
    return federation.get_job(site).model


def set_acceptance(monkeypatch, acceptance):
    """Replace the result of the acceptance checks, for the model and for each of its scanners."""
    from attune.workflows import adapt

    def assemble_with_acceptance(*arguments, **keywords):
        model = assemble(*arguments, **keywords)
        scanners = tuple(fit.replace(acceptance=acceptance) for fit in model.manifest.scanners)
        return model.with_manifest(acceptance=acceptance, scanners=scanners)

    assemble = adapt.assemble_site_model
    monkeypatch.setattr(adapt, "assemble_site_model", assemble_with_acceptance)


def run_site_command(home, *arguments):
    """Run `attune-site` in this process, and return the result. A user error is its `exception`."""
    return CliRunner().invoke(app, [*map(str, arguments), "--home", str(home.root)])


def mock_gateway(monkeypatch, handle_request):
    """Route the site's HTTPS calls to `handle_request`, which returns an `httpx.Response`."""

    def stream_response(request):
        response = handle_request(request)
        return httpx.Response(
            response.status_code, headers=response.headers, content=iter([response.content])
        )

    def create_client(address, **_):
        return httpx.Client(base_url=f"https://{address}", transport=httpx.MockTransport(stream_response))

    monkeypatch.setattr(gateway_client, "create_http_client", create_client)


def connect_gateway(monkeypatch, federation):
    """Route the site's HTTPS calls to the coordinator's handlers. Returns the list of (path, body) sent."""
    requests = []

    def handle_request(request):
        context, path = federation.context, request.url.path
        requests.append((path, request.content))
        if path == HELLO_PATH:
            hello = HelloResponse(
                nonce=request.content.decode(),
                time=get_utc_now(),
                software=get_software_version(),
                authority=load_or_renew_credentials(
                    context.directory, CoordinatorConfig.load(context.directory.config_file)
                ).authority,
            )
            return httpx.Response(200, content=sign_message(hello, context.signing_key).signed_body)
        try:
            response = SIGNED_MESSAGE_HANDLERS[path](context, SignedEnvelope(request.content))
        except AttuneError as error:
            return httpx.Response(403, text=str(error))
        return httpx.Response(200, content=response.signed_body if response else b"")

    mock_gateway(monkeypatch, handle_request)
    return requests


def get_sent_update(exchanges):
    """Return the only attachment that the site sent in `exchanges`, however often it did."""
    (content,) = {response.attachment for _, response in exchanges if response.attachment}
    return content


def activate_model(home, model, *, preprocessed=True, name=None):
    """Register `model` as if a round had delivered it."""
    job = Job(
        round=1,
        nonce="0" * 64,
        base=model.id,
        base_bytes=1,
        settings=AdaptSettings(),
        deadline=get_utc_now(),
        name=name,
    )
    ModelRegistry(home).add_model(
        model, job, ScanOptions(preprocessed=preprocessed, series=None), accepted=True
    )
