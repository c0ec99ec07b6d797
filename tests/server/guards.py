"""The coordinator's security checks, for tests/e2e/test_security_mutations.py."""

from tests.support.guard import Guard

_REGISTRY, _REGISTRY_TESTS = "attune_server.sites.registry", "tests/server/test_site_registry.py::"
_HANDLER, _HANDLER_TESTS = "attune_server.rounds.response_handler", "tests/server/test_response_handler.py::"
_DISPATCHER, _DISPATCHER_TESTS = "attune_server.rounds.dispatcher", "tests/server/test_dispatcher.py::"
_GATEWAY, _GATEWAY_TESTS = "attune_server.gateway.app", "tests/e2e/test_gateway.py::"

GUARDS = (
    Guard(
        "invite_single_use",
        _REGISTRY,
        'site.enrollment_status != "invited"',
        "False",
        (_REGISTRY_TESTS + "test_invite_enrolls_only_one_set_of_keys",),
    ),
    Guard(
        "invite_expiry",
        _REGISTRY,
        "site.invite_expires < get_utc_now()",
        "False",
        (_REGISTRY_TESTS + "test_enroll_rejects_invalid_invite",),
    ),
    Guard(
        "invite_token",
        _REGISTRY,
        "hmac.compare_digest(token_digest, site.token_digest)",
        "True",
        (_REGISTRY_TESTS + "test_enroll_rejects_invalid_invite",),
    ),
    Guard(
        "rotation_signature",
        _REGISTRY,
        "verify_signature(keys.signing, signature, payload)",
        "True",
        (_REGISTRY_TESTS + "test_rotation_requires_signature_of_current_key",),
    ),
    Guard(
        "revoked_node_key",
        "attune_server.storage.repository",
        "if site and site.is_enrolled else",
        "if site else",
        (_REGISTRY_TESTS + "test_revocation_fails_only_that_sites_job_and_disables_its_keys",),
    ),
    Guard(
        "response_size",
        _HANDLER,
        "len(envelope) > pending.max_response_bytes",
        "False",
        (_HANDLER_TESTS + "test_invalid_response_fails_only_its_job",),
    ),
    Guard(
        "response_bound_to_request",
        _HANDLER,
        "!= expected_request",
        "is None",
        (_HANDLER_TESTS + "test_replayed_response_cannot_answer_second_request",),
    ),
    Guard(
        "response_bound_to_job",
        _HANDLER,
        "(response.round, response.job_nonce) != (job.round, job.nonce)",
        "False",
        (_HANDLER_TESTS + "test_unauthenticated_or_replayed_response_is_refused_and_job_waits",),
    ),
    Guard(
        "outcome_requires_refit_or_restore",
        _HANDLER,
        "_RECOVERY_EVENTS if job.is_restored and",
        "_RECOVERY_EVENTS if",
        (_HANDLER_TESTS + "test_invalid_response_fails_only_its_job",),
    ),
    Guard(
        "private_job_has_no_values",
        _HANDLER,
        "protection.is_bounded and has_values",
        "False",
        (_HANDLER_TESTS + "test_outcome_of_private_job_must_have_no_values",),
    ),
    Guard(
        "site_message_signature",
        "attune_server.site_authentication",
        "verify_message(message_class, envelope, site.signing_key)",
        "parse_unverified_message(message_class, envelope)",
        ("tests/server/test_erasure.py::test_withdrawal_requires_key_of_enrolled_site",),
    ),
    Guard(
        "erasure_purges_free_pages",
        "attune_server.erasure.service",
        "context.repository.database.purge_deleted_rows()",
        "pass",
        ("tests/server/test_erasure.py::test_withdrawal_leaves_no_canary_and_changes_no_other_site",),
    ),
    Guard(
        "stored_file_checksum",
        "attune_server.storage.model_files",
        'not compute_sha256(content).startswith(self.checksum or "")',
        "False",
        ("tests/server/test_stored_files.py::test_export_and_backup_reject_corrupt_file",),
    ),
    Guard(
        "upload_bound_to_request",
        _DISPATCHER,
        "call.upload.request_ids != (exchange.request_id,)",
        "False",
        (_DISPATCHER_TESTS + "test_upload_must_answer_pending_request",),
    ),
    Guard(
        "upload_quota",
        _DISPATCHER,
        "raise CallRejectedError(413)",
        "pass",
        (_DISPATCHER_TESTS + "test_upload_quota_counts_repeated_chunk_once",),
    ),
    Guard(
        "node_signature",
        _GATEWAY,
        "parser.measure_clock_skew(request.headers, node_key)",
        "0",
        (_GATEWAY_TESTS + "test_node_call_requires_enrolled_key",),
    ),
    Guard(
        "body_size",
        _GATEWAY,
        "len(body) > max_bytes",
        "False",
        (_GATEWAY_TESTS + "test_oversized_body_is_rejected",),
    ),
    Guard(
        "unauthenticated_rate_limit",
        _GATEWAY,
        "not self._unauthenticated_limiter.try_acquire(",
        "False and self._unauthenticated_limiter.try_acquire(",
        (_GATEWAY_TESTS + "test_unauthenticated_rate_limit_does_not_block_enrolled_site",),
    ),
    Guard(
        "fleet_method_allowlist",
        "attune.federation.transport.flower.fleet_proxy",
        '"get-run": CallKind.OTHER,',
        '"get-run": CallKind.OTHER, "register-node": CallKind.OTHER,',
        (_GATEWAY_TESTS + "test_only_allowed_fleet_methods_are_reachable",),
    ),
)
