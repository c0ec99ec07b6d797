"""The security checks in the shared protocol and audit code. See tests/e2e/test_security_mutations.py."""

from tests.support.guard import Guard

_ENVELOPE_TESTS = "tests/federation/test_envelope.py"
_AUDIT_TESTS = "tests/federation/test_audit_log.py"

GUARDS = (
    Guard(
        "message-signature",
        module="attune.federation.protocol.envelope",
        original="if not verify_signature(",
        replacement="if False and verify_signature(",
        tests=(f"{_ENVELOPE_TESTS}::test_verify_message_rejects_other_key_or_message_type",),
    ),
    Guard(
        "message-type",
        module="attune.federation.protocol.envelope",
        original="{message_class.MESSAGE_TYPE}",
        replacement="",
        tests=(f"{_ENVELOPE_TESTS}::test_verify_message_rejects_other_key_or_message_type",),
    ),
    Guard(
        "attachment-digest",
        module="attune.federation.protocol.envelope",
        original="{compute_sha256(attachment)}",
        replacement="",
        tests=(f"{_ENVELOPE_TESTS}::test_verify_message_rejects_replaced_attachment",),
    ),
    Guard(
        "weight-layout",
        module="attune.federation.protocol.weight_validation",
        original="_get_tensor_specs(weights) != _get_tensor_specs(like)",
        replacement="False",
        tests=(f"{_ENVELOPE_TESTS}::test_validate_weights_rejects_mismatch",),
    ),
    Guard(
        "weight-finiteness",
        module="attune.federation.protocol.weight_validation",
        original="np.isfinite(tensor).all()",
        replacement="True",
        tests=(f"{_ENVELOPE_TESTS}::test_validate_weights_rejects_mismatch",),
    ),
    Guard(
        "audit-chain",
        module="attune.federation.security.audit_log",
        original="(entry.number, entry.previous) != (number, previous)",
        replacement="False",
        tests=(f"{_AUDIT_TESTS}::test_verify_detects_removed_entries_even_after_append",),
    ),
    Guard(
        "audit-head",
        module="attune.federation.security.audit_log",
        original="if not reached_head",
        replacement="if False",
        tests=(f"{_AUDIT_TESTS}::test_verify_detects_removed_entries_even_after_append",),
    ),
    Guard(
        "audit-signature",
        module="attune.federation.security.audit_log",
        original="if verify_signature(",
        replacement="if True or verify_signature(",
        tests=(f"{_AUDIT_TESTS}::test_verify_rejects_log_signed_with_another_key",),
    ),
)
