"""The `--json` output of `doctor` and `audit`."""

from pydantic import RootModel

from attune.federation.security.audit_log import AuditEntry
from attune.schema.record import Record
from attune.service.diagnostics import CheckResult


class DoctorResponse(Record):
    # False if a check failed. Warnings do not count.
    ok: bool
    findings: tuple[CheckResult, ...]


class AuditShowResponse(RootModel[list[AuditEntry]]):
    pass


class AuditVerifyResponse(Record):
    # Always true: a log that does not verify is reported as an error.
    ok: bool = True
    entries: int
