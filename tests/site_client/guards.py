"""The site's security checks, for tests/e2e/test_security_mutations.py."""

from tests.support.guard import Guard

# For each module: a name, the source fragment, its replacement, and the test as FILE::FUNCTION without `test_`.
_MUTATIONS = {
    "policy": [
        (
            "unmatched-ids",
            "count_participants(item.scan for item in cohort.scans)",
            "len(cohort)",
            "policy::visits_with_unmatched_ids_do_not_satisfy_min_participants",
        ),
        ("min-participants", "< self.min_participants", "< 0", "policy::job_violating_policy_is_refused"),
        (
            "allowed-columns",
            "column not in self.allowed_columns",
            "False",
            "policy::job_violating_policy_is_refused",
        ),
        ("max-epochs", "> self.max_epochs", "< 0", "policy::job_violating_policy_is_refused"),
        (
            "model-size",
            "job.base_bytes > self.max_model_bytes",
            "False",
            "policy::large_model_is_refused_before_transfer",
        ),
        ("job-rate", ">= self.max_rounds_per_day", "< 0", "policy::rate_limit_persists_across_restart"),
        ("min-count", "0 < count < self.min_count", "False", "policy::policy_counts_participants_not_scans"),
        (
            "sharing",
            "if not self.share_evaluations",
            "if False",
            "evaluation::share_requires_policy",
        ),
        (
            "unbounded",
            "if not (is_bounded or self.allow_unbounded)",
            "if False",
            "policy::job_violating_policy_is_refused",
        ),
        (
            "allowed-presets",
            "preset not in self.allowed_presets",
            "False",
            "policy::plugin_preset_must_be_installed_and_allowed",
        ),
    ],
    "jobs.request_handler": [
        (
            "recipient",
            "if (request.federation, request.site) !=",
            "if False and (request.federation, request.site) !=",
            "request_handler::foreign_request_starts_no_job",
        ),
        ("job-approval", "policy.approve_jobs and", "False and", "policy::job_and_result_wait_for_approval"),
        (
            "result-approval",
            "policy.approve_results and",
            "False and",
            "policy::job_and_result_wait_for_approval",
        ),
        (
            "head-encoder",
            "delivery.encoder != state.encoder",
            "False",
            "request_handler::invalid_head_is_not_activated",
        ),
    ],
    "jobs.state_store": [
        (
            "sequence",
            "sequence <= self._state.last_sequence",
            "False",
            "request_handler::replayed_request_is_refused_after_restart",
        ),
    ],
    "storage.job_state": [
        (
            "superseded",
            "or job.round > self.latest_round",
            "or True",
            "coordinator_restore::restored_cancelled_round_does_not_replace_newer_model",
        ),
    ],
    "storage.job_directory": [
        (
            "job-checksums",
            "compute_sha256(content) != checksum",
            "False",
            "job_recovery::damaged_job_file_is_not_used",
        ),
    ],
    "control.service": [
        (
            "shown-approval",
            "request.approval_id != _get_approval_id(state)",
            "False",
            "approve_command::approve_without_round_requires_shown_job",
        ),
    ],
    "privacy.egress": [
        (
            "encoder-content",
            "serialize_weights(validate_weights(stored, like=empty_update))",
            "stored",
            "egress::egress_excludes_extra_tensors_and_metadata",
        ),
        (
            "small-groups",
            "error.participants >= policy.min_count and",
            "",
            "egress::filter_summary_rounds_counts_and_omits_small_groups",
        ),
        (
            "audit",
            "self._audit_response(response, envelope)",
            "pass",
            "egress::audit_log_lists_every_response",
        ),
    ],
    "privacy.ledger": [
        (
            "charge",
            "compute_sha256(content) not in",
            "False and content not in",
            "egress::update_without_charge_is_not_sent",
        ),
        ("budget", "<= policy.epsilon_budget", "<= 1000", "privacy_ledger::budget_covers_six_rounds"),
        (
            "charge-once",
            "charge.key == key\n",
            "False\n",
            "privacy_ledger::repeated_release_returns_first_bytes",
        ),
        (
            "audited-charges",
            " | self._read_audited_charges()",
            "",
            "privacy_ledger::damaged_ledger_does_not_reset_budget",
        ),
    ],
    "privacy.tombstones": [
        (
            "tombstone",
            "return bool(self.state.hashes) and",
            "return False and",
            "erasure::erased_participant_is_not_read_again",
        ),
    ],
    "erasure.withdrawal": [
        (
            "receipt",
            "receipt.signing_key) != expected",
            "expected[2]) != expected",
            "withdrawal::invalid_receipt_is_not_stored",
        ),
    ],
    "model_registry": [
        (
            "task",
            "not record.task.matches(task)",
            "False",
            "model_registry::round_for_other_task_fails_before_it_is_charged",
        ),
        (
            "activation",
            "if accepted:",
            "if True:",
            "model_registry::rejected_model_is_not_activated",
        ),
        (
            "base-model",
            "(base.id, len(content)) != (job.base, job.base_bytes)",
            "False",
            "request_handler::base_model_must_match_signature_and_job",
        ),
    ],
}

GUARDS = tuple(
    Guard(
        f"site-{name}",
        module=f"attune_site.{module}",
        original=original,
        replacement=replacement,
        tests=(f"tests/site_client/test_{test.replace('::', '.py::test_')}",),
    )
    for module, mutations in _MUTATIONS.items()
    for name, original, replacement, test in mutations
)
