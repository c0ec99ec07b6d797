"""The records in `models/index.json`: a site's assembled models, and the history of each model name.

`status` imports this module, so it has no slow imports.
"""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import AwareDatetime

from attune.federation.protocol.messages import Job
from attune.federation.protocol.model_names import ModelTask
from attune.schema.record import Record
from attune.schema.results import Acceptance, AccuracyEstimate, DriftResult


class ScanOptions(Record):
    """The `DataOptions` that determine how a scan is selected and preprocessed."""

    preprocessed: bool
    series: str | None


class ScannerRecord(Record):
    """A model's fit to one scanner."""

    name: str
    participants: int
    acceptance: Acceptance


class ModelSummary(Record):
    """A model that was assembled at this site, and the job that produced it."""

    id: str
    name: str
    task: ModelTask
    accepted: bool
    time: AwareDatetime
    job: Job
    software: str
    estimated_accuracy: AccuracyEstimate | None = None
    scanners: tuple[ScannerRecord, ...] = ()


class ModelRecord(ModelSummary):
    # How the scans that it was adapted on were prepared. None for a model from version 0.1.0.
    scan_options: ScanOptions | None = None


def select_largest_drift(results: Iterable[DriftResult]) -> DriftResult | None:
    return max(results, key=lambda result: (result.detected, result.distance / result.limit), default=None)


ModelState = Literal["active", "pending", "kept", "rejected"]


class ModelResponse(ModelSummary):
    """An item of `attune-site models --json`."""

    classes: tuple[str, ...]
    state: ModelState
    active: bool
    # Whether commands use it without `--model`.
    default: bool
    # For an active model, by scanner name. The empty name has the scans that no scanner of the model covers.
    scanner_drift: dict[str, DriftResult]

    @property
    def drift(self) -> DriftResult | None:
        return select_largest_drift(self.scanner_drift.values())


class ModelHistory(Record):
    """The state of one model name."""

    # A stack of model ids with the active one on top: an activation pushes, and a rollback pops.
    activations: tuple[str, ...] = ()
    # An accepted model that awaits the operator's approval.
    pending: str | None = None
    rollback_count: int = 0
    last_rollback: AwareDatetime | None = None

    @property
    def active(self) -> str | None:
        return self.activations[-1] if self.activations else None

    def push_model(self, model_id: str) -> Self:
        return self.replace(
            activations=self.activations if self.active == model_id else (*self.activations, model_id),
            pending=None if self.pending == model_id else self.pending,
        )

    def pop_to_model(self, model_id: str) -> Self:
        """Pop until `model_id` is on top, or push it if it is not in the stack."""
        stack = self.activations
        if model_id not in stack:
            return self.push_model(model_id)
        return self.replace(activations=stack[: len(stack) - stack[::-1].index(model_id)])


class ModelIndex(Record):
    version: Literal[2] = 2
    # Oldest first.
    models: tuple[ModelRecord, ...] = ()
    # By model name.
    histories: dict[str, ModelHistory] = {}  # noqa: RUF012
    # The name that commands use without `--model`: the first that was activated, or the operator's choice.
    default_name: str | None = None

    @property
    def active(self) -> str | None:
        """The id of the default name's active model."""
        return self.get_history(self.default_name).active

    @property
    def active_records(self) -> list[ModelRecord]:
        """The active model of each name."""
        records = (self.find_record(history.active) for history in self.histories.values())
        return [record for record in records if record]

    def find_record(self, model_id: str | None) -> ModelRecord | None:
        return next((record for record in self.models if record.id == model_id), None)

    def get_history(self, name: str | None) -> ModelHistory:
        return self.histories.get(name or "", ModelHistory())

    def replace_history(self, name: str, history: ModelHistory) -> Self:
        default_name = self.default_name or (name if history.active else None)
        return self.replace(histories=self.histories | {name: history}, default_name=default_name)
