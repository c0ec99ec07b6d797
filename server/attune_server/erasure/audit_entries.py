"""What the audit log holds about a site: the entries to redact, and the copies outside the state directory."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from attune.federation.security.audit_log import AuditEntry, AuditLog

# The events whose details can hold a value from the site, or one that was computed from its update.
_REDACTED_EVENTS = {"sent", "received", "part moved", "report refused", "model exported"}
# `receipt` is the digest of a signed message, which links the entry to the site's own audit log.
_RETAINED_KEYS = ("site", "round", "receipt", "to")
_MESSAGE_KEYS = ("order", "report", "evaluation")


@dataclass
class SiteAuditEntries:
    redactable: list[AuditEntry] = field(default_factory=list)
    backups: list[AuditEntry] = field(default_factory=list)
    exports: list[AuditEntry] = field(default_factory=list)


def find_site_entries(audit_log: AuditLog, site_name: str, model_ids: Collection[str]) -> SiteAuditEntries:
    """Search the verified log. Release 0.1.0 recorded an export by the model's id alone.

    Raises:
        StorageError: The log was modified.
    """
    found, has_joined = SiteAuditEntries(), False
    for entry in audit_log.read_entries():
        details = entry.details
        is_own = _get_site_name(details) == site_name
        has_joined = has_joined or (is_own and entry.event == "site joined")
        if entry.event == "model exported":
            is_own = is_own or details.get("model") in model_ids
        if entry.event == "backed up" and has_joined:
            found.backups.append(entry)
        if (entry.event == "model exported" and is_own) or (
            entry.event == "page written" and site_name in details["sites"]
        ):
            found.exports.append(entry)
        if is_own and entry.event in _REDACTED_EVENTS and details.keys() - set(_RETAINED_KEYS):
            found.redactable.append(entry)
    return found


def redact_entries(audit_log: AuditLog, site_name: str, entry_numbers: Collection[int]) -> None:
    """Reduce the given entries to the site's name, the round and the digest. Repeating it changes nothing."""
    numbers = set(entry_numbers)

    def redact_details(entry: AuditEntry) -> dict[str, Any] | None:
        if entry.number not in numbers:
            return None
        details = {key: entry.details[key] for key in _RETAINED_KEYS if key in entry.details}
        details["site"] = site_name
        return None if details == entry.details else details

    audit_log.redact(redact_details)


def _get_site_name(details: dict[str, Any]) -> str | None:
    message = next((details[key] for key in _MESSAGE_KEYS if key in details), details)
    return message.get("site")
