"""A site's models with their state and drift, for `models`, `status`, the metrics and the site report."""

from attune_site.inference.drift_monitor import DriftMonitor
from attune_site.model_index import ModelIndex, ModelRecord, ModelResponse, ModelState, ModelSummary
from attune_site.model_registry import ModelRegistry
from attune_site.state_directory import SiteDirectory


def _get_state(index: ModelIndex, record: ModelRecord) -> ModelState:
    history = index.get_history(record.name)
    if record.id == history.active:
        return "active"
    if record.id == history.pending:
        return "pending"
    return "kept" if record.accepted else "rejected"


def list_models(home: SiteDirectory) -> list[ModelResponse]:
    """Return the assembled models, oldest first."""
    index, monitor, models = ModelRegistry(home).load_index(), DriftMonitor(home), []
    for record in index.models:
        state = _get_state(index, record)
        models.append(
            ModelResponse(
                **record.model_dump(include=set(ModelSummary.model_fields)),
                classes=record.task.classes,
                state=state,
                active=state == "active",
                default=record.id == index.active,
                scanner_drift=monitor.get_scanner_results(record.id) if state == "active" else {},
            )
        )
    return models
