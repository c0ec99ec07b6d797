"""Reports the site's models and budget to the coordinator, which replies with its evaluation requests."""

from attune.federation.protocol.envelope import SignedEnvelope, verify_message
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.site_messages import SITE_REPORT_PATH, EvaluationRequest, SiteReportResponse
from attune_site.config import load_site_config
from attune_site.connection import gateway_client
from attune_site.connection.enrollment import load_membership
from attune_site.model_overview import list_models
from attune_site.model_registry import ModelRegistry
from attune_site.privacy.egress import Egress
from attune_site.state_directory import SiteDirectory
from attune_site.storage.round_request import load_round_request


class SiteReporter:
    """Posts one `SiteReport` at a time, and holds the evaluation requests for another thread."""

    def __init__(self, home: SiteDirectory) -> None:
        self._home, self._egress = home, Egress(home, load_membership(home))
        self._evaluation_requests: tuple[EvaluationRequest, ...] = ()

    def take_evaluation_requests(self) -> tuple[EvaluationRequest, ...]:
        """Return the latest response's requests once. The next response repeats any that is still open."""
        requests, self._evaluation_requests = self._evaluation_requests, ()
        return requests

    def send_report(self) -> float:
        """Send a report, and return the number of seconds until the next is due."""
        home = self._home
        config, membership = load_site_config(home), load_membership(home)
        drift_by_name = {model.name: drift.detected for model in list_models(home) if (drift := model.drift)}
        envelope = self._egress.release_site_report(
            ModelRegistry(home).load_index(), drift_by_name, load_round_request(home), config
        )
        content = gateway_client.send_message(membership, config, SITE_REPORT_PATH, envelope)
        response = verify_message(SiteReportResponse, SignedEnvelope(content), membership.federation)
        if response.request_digest != envelope.message_digest:
            raise JobError(ErrorCode.REPLAYED)
        self._evaluation_requests = response.evaluation_requests
        return response.interval_seconds
