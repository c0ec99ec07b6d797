"""Converts the model index of release 0.1.0, which has one active model and no names."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from attune.bundle.serialization import Bundle
from attune.errors import AttuneError
from attune.federation.protocol.model_names import ModelTask
from attune.federation.security.audit_log import AuditLog
from attune_site.model_index import ModelIndex, ModelRecord


def migrate_index(
    document: dict[str, Any], audit_log: AuditLog, find_model: Callable[[str], Bundle | None]
) -> dict[str, Any]:
    """Name each model after its task. The active model's name becomes the default.

    Args:
        document: The content of a version 1 `index.json`.
        audit_log: Gives the order of activations, as far as it verifies.
        find_model: Returns a stored model, or None if it is missing or damaged.
    """
    active_id, tasks = document["active"], {}
    for entry in document["models"]:
        if model := find_model(entry["id"]) or find_model(entry["job"]["base"]):
            tasks[entry["id"]] = ModelTask.from_manifest(model.manifest)
    records = []
    for entry in document["models"]:
        task = tasks.get(entry["id"]) or tasks.get(active_id) or ModelTask()
        records.append(ModelRecord(**entry, name=task.default_name, task=task))
    index = _replay_activations(ModelIndex(models=tuple(records)), audit_log)
    if active := index.find_record(active_id):
        index = index.replace_history(active.name, index.get_history(active.name).pop_to_model(active.id))
    # If the active model's files are lost, the next model becomes the default.
    index = index.replace(default_name=active.name if active and active.id in tasks else None)
    return index.model_dump(mode="json")


def _replay_activations(index: ModelIndex, audit_log: AuditLog) -> ModelIndex:
    with suppress(AttuneError, OSError):
        for entry in audit_log.read_entries():
            model = entry.details.get("model")
            if entry.event == "model activated" and model and (record := index.find_record(model["id"])):
                history = index.get_history(record.name).push_model(record.id)
            elif entry.event == "rolled back" and (record := index.find_record(model)):
                history = index.get_history(record.name).pop_to_model(record.id)
                history = history.replace(rollback_count=history.rollback_count + 1, last_rollback=entry.time)
            else:
                continue
            index = index.replace_history(record.name, history)
    return index
