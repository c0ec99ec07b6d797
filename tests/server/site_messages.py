"""Signed messages of a site, passed to the gateway's handlers."""

from attune.federation.protocol import site_messages
from attune.federation.protocol.envelope import sign_message, verify_message
from attune.federation.protocol.messages import BudgetState
from attune.federation.security.keys import PrivateKeys
from attune.metrics.estimate import Estimate
from attune.metrics.paired_result import PairedResult
from attune.utils.clock import get_utc_now
from attune_server.gateway.app import SIGNED_MESSAGE_HANDLERS

BUDGET = BudgetState(epsilon_spent=2.82, epsilon_budget=8, delta=1e-5)
RESULT = PairedResult(
    metric="balanced_accuracy",
    base=Estimate(value=0.6123, low=0.5, high=0.7),
    adapted=Estimate(value=0.8765, low=0.8, high=0.95),
    difference=Estimate(value=0.2642, low=0.1, high=0.4),
    participants=61,
    private=True,
)


class SiteSigner:
    """Stands in for a site whose key is replaced in the coordinator's database."""

    def __init__(self, context, name):
        self.context, self.name, self.keys = context, name, PrivateKeys()
        site = context.repository.find_site(name)
        context.repository.save(site.replace(signing_key=self.keys.derive_public_keys().signing))

    def post(self, path, message_class, response_class=None, key=None, **fields):
        identity = {"federation": self.context.federation_id, "site": self.name, "time": get_utc_now()}
        envelope = sign_message(message_class(**identity | fields), key or self.keys.signing)
        response = SIGNED_MESSAGE_HANDLERS[path](self.context, envelope)
        return response and verify_message(response_class, response, self.context.federation_id)

    def send_report(self, **fields):
        classes = site_messages.SiteReport, site_messages.SiteReportResponse
        fields = {"software": "0.2.0", "privacy": BUDGET} | fields
        return self.post(site_messages.SITE_REPORT_PATH, *classes, **fields)

    def send_evaluation(self, round_id, **fields):
        job = self.context.repository.find_job(round_id, self.name)
        fields = {"round": round_id, "model": job.model} | fields
        self.post(site_messages.EVALUATION_PATH, site_messages.Evaluation, **fields)

    def withdraw(self, **fields):
        classes = site_messages.WithdrawalRequest, site_messages.ErasureReceipt
        return self.post(site_messages.WITHDRAWAL_PATH, *classes, **fields)
