"""Output of the commands that both programs have. Response models are imported lazily to keep `--help` fast."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from attune.cli.output import print_json, print_stdout, print_table
from attune.service.state_directory import StateDirectory

if TYPE_CHECKING:
    from attune.service.diagnostics import CheckResult


def format_timestamp(timestamp: object) -> str | None:
    """Format a UTC datetime or ISO 8601 string as `YYYY-MM-DD HH:MM:SS`."""
    return None if timestamp is None else str(timestamp)[:19].replace("T", " ")


def print_check_results(results: "Sequence[CheckResult]", *, as_json: bool) -> None:
    """Print the results of `doctor`, and exit with code 1 if a check failed."""
    from attune.cli.daemon_responses import DoctorResponse

    response = DoctorResponse(ok=all(item.result != "failed" for item in results), findings=tuple(results))
    if as_json:
        print_json(response)
    else:
        print_table(["Check", "Result", ""], [(item.check, item.result, item.message) for item in results])
    if not response.ok:
        raise typer.Exit(1)


def print_audit_log(home: StateDirectory, *, only: str | None, as_json: bool) -> None:
    """Print the verified audit entries. If `only` is given, print only the entries with that event name."""
    from attune.cli.daemon_responses import AuditShowResponse

    entries = (entry for entry in home.open_audit_log().read_entries() if only in (None, entry.event))
    if as_json:
        print_json(AuditShowResponse(list(entries)))
        return
    for entry in entries:
        details = " ".join(f"{key}={json.dumps(value)}" for key, value in entry.details.items())
        print_stdout(f"{entry.number:>5}  {format_timestamp(entry.time)}  {entry.event}  {details}")


def print_audit_verification(home: StateDirectory, *, as_json: bool) -> None:
    from attune.cli.daemon_responses import AuditVerifyResponse

    entry_count = home.open_audit_log().verify()
    if as_json:
        print_json(AuditVerifyResponse(entries=entry_count))
    else:
        print_stdout(
            f"The audit log is intact: {entry_count} entries, each signed and chained to the previous one."
        )
