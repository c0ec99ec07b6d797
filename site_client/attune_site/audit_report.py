"""The audit log as a report for readers who do not know the protocol, such as an ethics board."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from attune.errors import ConfigError
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import BudgetState, UpdateProtection
from attune.federation.security.audit_log import AuditEntry
from attune.metrics.paired_result import PairedResult
from attune.utils.text import format_count
from attune_site.config import load_site_config
from attune_site.connection.enrollment import load_membership
from attune_site.formatting import (
    format_budget,
    format_erasure_counts,
    format_paired_result,
    format_protection,
)
from attune_site.privacy.ledger import CHARGE_EVENT, PrivacyLedger
from attune_site.privacy.tombstones import TOMBSTONE_EVENT
from attune_site.state_directory import SiteDirectory

Details = Mapping[str, Any]

_LINE_WIDTH = 110
_EXPLANATION = (
    "No message has a field for a scan, a participant's id or a row of the table. ε (epsilon) limits how much "
    "all the results with noise, taken together, can reveal about any one participant; lower is more private. "
    "Outside that limit are the time of each message, the outcome of each round with the names of failed checks, "
    "error codes, which models are active, and, if the policy allows, whether scans have drifted and a model's "
    "estimated accuracy."
)


def _get_protection(report: Details) -> UpdateProtection:
    """Release 0.1.0 recorded none, and had no bound."""
    return UpdateProtection(**report.get("protection") or {"kind": "unbounded"})


def _describe_code(code: str) -> str:
    return f"the code `{code}`" + (f": {ErrorCode(code).description}" if code in set(ErrorCode) else ".")


def _describe_response(details: Details) -> str | None:
    report = details["report"]
    prefix = f"Round {report['round']}: sent" if "round" in report else "Refused a request, and sent"
    if update := details["encoder"]:
        summary = " Rounded counts and errors were sent with it." if report.get("summary") else ""
        return (
            f"{prefix} an update ({format_protection(_get_protection(report))}; {update['bytes']:,} bytes, "
            f"SHA-256 {update['sha256'][:12]}).{summary}"
        )
    if acceptance := report.get("acceptance"):
        checks = acceptance["checks"]
        failed_names = ", ".join(
            check["name"].replace("_", " ") for check in checks if check.get("passed") is False
        )
        outcome = "passed its checks" if acceptance["accepted"] else f"was rejected ({failed_names})"
        values = " The checks' values were sent too." if any("value" in check for check in checks) else ""
        return f"{prefix} the outcome: model {report['model']} {outcome}.{values}"
    return f"{prefix} {_describe_code(report['code'])}" if "code" in report else None


def _describe_evaluation(evaluation: Details) -> str:
    prefix = f"Model {evaluation['model']}:"
    if code := evaluation.get("code"):
        return f"{prefix} refused an evaluation, and sent {_describe_code(code)}"
    if result := evaluation.get("result"):
        return f"{prefix} sent an evaluation ({format_paired_result(PairedResult(**result))})."
    scores = f"balanced accuracy {evaluation['balanced_accuracy']}, AUC {evaluation['auc']}"
    return f"{prefix} sent an evaluation ({scores}, WITHOUT a privacy bound)."


def _describe_site_report(report: Details) -> str | None:
    facts = ["a request for a round"] if report["round_request"] else []
    for model in report["models"]:
        if model["drift"]:
            facts.append(f"a drift warning for the model {model['name']}")
        if model["estimated_accuracy"] is not None:
            facts.append(f"an estimated accuracy of {model['estimated_accuracy']:.2f} for {model['name']}")
    return f"Sent {', and '.join(facts)}." if facts else None


def _describe_message(details: Details) -> str | None:
    """Return None for a message that has only the job's phase, or the list of models and the budget."""
    if "report" in details:
        return _describe_response(details)
    if "evaluation" in details:
        return _describe_evaluation(details["evaluation"])
    if "site_report" in details:
        return _describe_site_report(details["site_report"])
    if "withdrawal" in details:
        return "Asked the coordinator to erase all that came from this site."
    if "joined" in details:
        return f"Joined the federation at {details['joined']}, and sent the site's name and public keys."
    return "Replaced the site's keys, and sent the new public keys."


def _describe_decision(verb: str, details: Details) -> str:
    return f"Round {details['round']}: the operator {verb} the {details['what'].removesuffix('_approval')}."


_DESCRIBERS: Mapping[str, Callable[[Details], str | None]] = {
    "sent": _describe_message,
    CHARGE_EVENT: lambda details: (
        f"Round {details['charge']['round']}: charged an {details['charge']['kind']} to the privacy budget "
        f"({format_budget(BudgetState(**details['privacy']))})."
    ),
    "approved": lambda details: _describe_decision("approved", details),
    "declined": lambda details: _describe_decision("declined", details),
    "model activated": lambda details: f"Activated model {details['model']['id']}.",
    "rolled back": lambda details: f"Rolled back from model {details['was']} to {details['model']}.",
    TOMBSTONE_EVENT: lambda details: (
        None if details["added"] else "The operator readmitted an erased participant."
    ),
    "participant erased": lambda details: f"Erased a participant: {format_erasure_counts(details)}.",
    "left": lambda details: (
        "Left the federation. The coordinator signed a receipt for the erasure of "
        f"{format_count(len(details['erasure']['rounds']), 'round')}."
    ),
}


def _describe_routine_entry(entry: AuditEntry) -> str:
    details = entry.details
    if entry.event == "sent":
        phase = details.get("report", {}).get("phase")
        return f"Sent the phase `{phase}`." if phase else "Sent the list of models and the privacy budget."
    if entry.event == "job received":
        job = details["job"]
        return f"Round {job['round']}: received a job with the method `{job['settings']['method']}`."
    if entry.event == "job moved":
        return f"Round {details['round']}: entered the phase `{details['phase']}`."
    return f"{entry.event.capitalize()}."


def _format_events(entries: Iterable[AuditEntry], *, show_all: bool) -> Iterator[str]:
    """A message that is repeated, as after each reconnection, is listed once in a row unless `show_all`."""
    latest_texts: dict[str, str | None] = {}
    for entry in entries:
        text = _DESCRIBERS.get(entry.event, lambda _: None)(entry.details)
        if entry.event == "sent" and not show_all:
            kind = next(iter(entry.details))
            is_repeated, latest_texts[kind] = text == latest_texts.get(kind), text
            text = None if is_repeated else text
        if text or show_all:
            prefix = f"{entry.number:>5}  {entry.time:%Y-%m-%d %H:%M}  "
            yield textwrap.fill(
                text or _describe_routine_entry(entry),
                _LINE_WIDTH,
                initial_indent=prefix,
                subsequent_indent=" " * len(prefix),
            )


def _count_results(entries: Iterable[AuditEntry]) -> Counter[str]:
    """Return the numbers of distinct updates and evaluations that were sent, by `UpdateProtection.kind`."""
    kinds: dict[str, str] = {}
    for details in (entry.details for entry in entries if entry.event == "sent"):
        if update := details.get("encoder"):
            kinds[update["sha256"]] = _get_protection(details["report"]).kind
        elif (evaluation := details.get("evaluation")) and not evaluation.get("code"):
            kinds[str(evaluation.get("result") or evaluation)] = (
                "noise" if evaluation.get("noise_multiplier") else "unbounded"
            )
    return Counter(kinds.values())


def build_audit_report(home: SiteDirectory, *, show_all: bool) -> str:
    """Return a summary and a list of events. Raises `StorageError` if the log was modified."""
    entries, membership = list(home.open_audit_log().read_entries()), load_membership(home)
    counts = _count_results(entries)
    budget = "unknown, because config.toml has an error"
    with suppress(ConfigError):
        budget = format_budget(PrivacyLedger(home).get_budget(load_site_config(home)))
    warning = ", which the budget does not cover" if counts["unbounded"] else ""
    lines = [
        f"What site {membership.site} has sent to the coordinator at {membership.address}",
        f"From {entries[0].time:%Y-%m-%d} to {entries[-1].time:%Y-%m-%d}. "
        f"The log's {format_count(len(entries), 'entry', 'entries')} are signed, complete and unchanged.",
        "",
        f"Privacy budget: {budget}",
        f"Results sent with noise: {counts['noise']}",
        f"Results sent without a privacy bound: {counts['unbounded']}{warning}",
        f"Messages sent in all: {sum(entry.event == 'sent' for entry in entries)}, not counting identical repeats",
        "",
        textwrap.fill(_EXPLANATION, _LINE_WIDTH),
        "",
        "Entry  Time (UTC)        Event",
        *_format_events(entries, show_all=show_all),
        "",
        "--json prints every field."
        if show_all
        else "--all also lists routine messages. --json prints every field.",
    ]
    return "\n".join(lines)
