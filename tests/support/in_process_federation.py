"""A coordinator and its sites in one process, stepped manually, with envelopes passed directly."""

from datetime import timedelta

import pytest

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune.federation.protocol.enrollment import KeyRegistrationRequest
from attune.federation.protocol.envelope import sign_message
from attune.federation.security.keys import PrivateKeys
from attune.schema.settings import AdaptSettings
from attune_server.backup import create_backup, restore_backup
from attune_server.config import CoordinatorConfig
from attune_server.context import initialize_coordinator
from attune_server.rounds import job_updates, request_builder, response_handler
from attune_server.rounds import service as round_service
from attune_server.rounds.refit_worker import RefitWorker
from attune_server.rounds.spec import RoundSpec
from attune_server.sites import registry as site_registry
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage.entities import State
from tests.support.in_process_site import InlineWorker, InProcessSite
from tests.support.simulated_study import get_tiny_study

MAX_STEPS = 30


def sign_registration(invite, keys, /, **changes):
    fields = {
        "federation": invite.federation,
        "site": invite.site,
        "keys": keys.derive_public_keys(),
        "proof": invite.token,
    }
    return sign_message(KeyRegistrationRequest(**fields | changes), keys.signing)


class InProcessFederation:
    def __init__(self, directory, study):
        self.directory, self.study = directory, study
        config = CoordinatorConfig(address="127.0.0.1:1", device="cpu")
        self.context = initialize_coordinator(CoordinatorDirectory(directory / "home"), config)

    @property
    def repository(self):
        return self.context.repository

    def create_invite(self, name, hours=1):
        path = self.directory / f"{name}.invite"
        return site_registry.create_invite(self.context, name, path, timedelta(hours=hours))

    def add_site(self, name="north", **settings):
        invite, keys = self.create_invite(name), PrivateKeys()
        site_registry.enroll_site(self.context, sign_registration(invite, keys))
        return InProcessSite.create(
            self.directory / name, invite, keys, **{"data": self.study.north} | settings
        )

    def make_round_spec(self, *, only=(), hours=1, source=None, **settings):
        return RoundSpec(
            model_file=self.study.model,
            source=source or self.study.source,
            settings=AdaptSettings(**{"epochs": 1} | settings),
            options=DataOptions(),
            site_names=only,
            deadline_hours=hours,
        )

    def start_round(self, **options):
        """Open a round without the pre-flight checks. `options` are those of `make_round_spec`."""
        spec = self.make_round_spec(**options)
        return round_service.open_round(self.context, spec, Bundle.load(spec.model_file))

    def get_job(self, site):
        """Return the site's job in the latest round."""
        return self.repository.find_job(self.repository.get_latest_round_id(), site.name)

    def build_request(self, site):
        job = self.repository.find_active_job(site.name)
        return request_builder.build_request(
            self.context, site.name, job, include_base_model=site.needs_base_model
        )

    def handle_response(self, site, pending, envelope):
        record = self.repository.find_site(site.name)
        response = response_handler.handle_response(self.context, record, pending, envelope)
        site.needs_base_model = response is not None and response.phase == "needs_model"
        return response

    def run_exchange(self, site):
        """Return the envelopes of the request and the response."""
        request, pending = self.build_request(site)
        response = site.handle_request(request)
        self.handle_response(site, pending, response)
        return request, response

    def run_refit(self):
        RefitWorker(self.context, InlineWorker()).run_next_refit()

    def run_job(self, site, until=None):
        """Step until the job ends or reaches the state `until`. Return the exchanges."""
        exchanges = []
        for _ in range(MAX_STEPS):
            job = self.get_job(site)
            if not job.state.is_open or job.state == until:
                return exchanges
            if job.state is State.REFITTING:
                self.run_refit()
            else:
                site.run_pending_step()
                exchanges.append(self.run_exchange(site))
        raise AssertionError(f"The job is still {job.state} after {MAX_STEPS} steps: {job.reason}")

    def back_up(self):
        path = self.directory / "backup.zip"
        create_backup(self.context, path)
        return path

    def restore(self, backup_file):
        self.context = restore_backup(backup_file, CoordinatorDirectory(self.directory / "restored"))


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return get_tiny_study(tmp_path_factory.getbasetemp())


@pytest.fixture
def federation(tmp_path, study, monkeypatch):
    monkeypatch.setattr(request_builder, "_choose_long_poll_timeout", lambda *_: 0)
    monkeypatch.setattr(job_updates, "RETRY_DELAYS", (timedelta(0),) * 2)
    return InProcessFederation(tmp_path, study)
