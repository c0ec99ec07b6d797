"""Text for the site's commands and its audit report. This module has no slow imports."""

from collections.abc import Mapping
from typing import Any

from attune.federation.protocol.messages import BudgetState, UpdateProtection
from attune.metrics.paired_result import PairedResult
from attune.utils.text import format_count

_ERASED_ITEMS = {
    "monitored_scans": ("scan record", None),
    "table_rows": ("table row", None),
    "pages": ("page", None),
    "pacs_studies": ("PACS study", "PACS studies"),
    "cache_files": ("cache file", None),
}


def format_budget(budget: BudgetState) -> str:
    return f"ε = {budget.epsilon_spent:.2f} of {budget.epsilon_budget:g} spent, at δ = {budget.delta:g}"


def format_protection(protection: UpdateProtection) -> str:
    if multiplier := protection.noise_multiplier:
        return f"sums of capped values per participant, with random noise of {multiplier:.2f} times the cap"
    if protection.is_bounded:
        return "empty, because the privacy budget is used up"
    return "trained weights WITHOUT a privacy bound"


def format_paired_result(result: PairedResult) -> str:
    return (
        f"{result.metric.replace('_', ' ')} {result.base.value:.2f} before and {result.adapted.value:.2f} after "
        f"adaptation, on about {format_count(result.participants, 'participant')}, "
        + ("with random noise" if result.private else "WITHOUT a privacy bound")
    )


def format_erasure_counts(counts: Mapping[str, Any]) -> str:
    return ", ".join(format_count(counts[key], *nouns) for key, nouns in _ERASED_ITEMS.items())
