"""Turns the exact update of step 2 into the update that the site may send."""

import logging

from attune.bundle.serialization import Bundle, Weights, serialize_weights
from attune.federation.protocol.messages import Job, UpdateProtection
from attune.federation.protocol.weight_validation import validate_weights
from attune.privacy.update import is_private, make_empty_update, privatize_update
from attune.utils.hashing import compute_sha256
from attune_site.policy import Policy
from attune_site.privacy.ledger import PrivacyLedger, Release

log = logging.getLogger(__name__)


def get_update_key(job: Job) -> str:
    """Return the ledger key of a job's update. It covers every field of `job` that the update depends on."""
    return compute_sha256(job.model_dump_json(include={"nonce", "base", "settings"}).encode())


def protect_update(
    ledger: PrivacyLedger, policy: Policy, job: Job, base: Bundle, update: Weights
) -> tuple[bytes, UpdateProtection]:
    """Return the serialized update to send, and how it is protected.

    A private job gets noise once: later calls return the same bytes, whatever `update` is by then. Without
    budget it gets the empty update.

    Raises:
        JobError: `update` does not have the tensors of an update, or is not finite.
    """
    exact_content, empty_update = serialize_weights(update), make_empty_update(base, job.settings)
    validate_weights(exact_content, like=empty_update)
    if not is_private(job.settings):
        return exact_content, UpdateProtection(kind="unbounded")
    key = get_update_key(job)
    release = ledger.find_release(key)
    if release is None and (multiplier := ledger.get_noise_multiplier("update", policy)):
        noised = Release(serialize_weights(privatize_update(update, multiplier)), multiplier)
        release = ledger.charge_release(key, "update", job.round, noised, policy)
    if release is None:
        log.warning("Round %d: the privacy budget is used up, so the update is empty", job.round)
        return serialize_weights(empty_update), UpdateProtection(kind="empty")
    return release.content, UpdateProtection(kind="noise", noise_multiplier=release.noise_multiplier)
