"""The models that a site stores. Each file is named by its model id; an index records which are active."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, AttuneError, StateError, StorageError
from attune.federation.protocol.enrollment import get_software_version
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.federation.protocol.messages import Job
from attune.federation.protocol.model_names import ModelTask
from attune.schema.json_store import load_record, save_record
from attune.schema.manifest import Manifest
from attune.utils.atomic_io import write_atomically
from attune.utils.clock import get_utc_now
from attune_site.model_index import ModelIndex, ModelRecord, ScannerRecord, ScanOptions
from attune_site.model_index_migration import migrate_index
from attune_site.state_directory import SiteDirectory

_LIST_HINT = "See `attune-site models`."


def get_model_name(job: Job, manifest: Manifest) -> str:
    return job.name or ModelTask.from_manifest(manifest).default_name


class ModelRegistry:
    """Stores base models and assembled models. Several processes can use it at once.

    A `reference` is a model id or a model name. None is the default name.
    """

    def __init__(self, home: SiteDirectory) -> None:
        self._home = home
        self._index_file = home.models_directory / "index.json"
        self._lock = FileLock(home.root / "models.lock", mode=0o600)

    def load_index(self) -> ModelIndex:
        """Return the index. One of release 0.1.0 is migrated in memory."""

        def migrate(document: dict[str, Any]) -> dict[str, Any]:
            return migrate_index(document, self._home.open_audit_log(), self.find_model)

        if not self._index_file.exists():
            return ModelIndex()
        return load_record(ModelIndex, self._index_file, [migrate])

    def upgrade_index(self) -> None:
        """Save the index in the current format, so that later reads need not load every model."""
        with self._lock, suppress(StorageError, OSError):  # The next read reports a damaged index.
            if self._index_file.exists():
                save_record(self.load_index(), self._index_file)

    def _get_model_file(self, model_id: str) -> Path:
        return self._home.models_directory / f"{model_id}.attune"

    def _has_model_file(self, model_id: str) -> bool:
        return len(model_id) == 16 and model_id.isalnum() and self._get_model_file(model_id).is_file()

    def load_model(self, model_id: str) -> Bundle:
        """Load a model and verify it against its id, which is a hash of its content.

        Raises:
            ArgumentError: No such model is stored.
            StorageError: The file is damaged.
        """
        if not self._has_model_file(model_id):
            raise ArgumentError(f"This site has no model {model_id!r}. {_LIST_HINT}")
        path = self._get_model_file(model_id)
        with suppress(AttuneError):
            if (model := Bundle.load(path)).id == model_id:
                return model
        raise StorageError(f"{path} is damaged. Restore it, roll back, or request a new round.")

    def find_model(self, model_id: str) -> Bundle | None:
        """Return None if the model is missing or damaged."""
        try:
            return self.load_model(model_id)
        except AttuneError:
            return None

    def resolve_model_id(self, reference: str | None) -> str:
        """Return the id of the active model of a name, or else `reference` itself.

        Raises:
            StateError: The name has no active model.
        """
        index = self.load_index()
        if reference is not None and (self._has_model_file(reference) or reference not in index.histories):
            return reference
        if model_id := index.get_history(reference or index.default_name).active:
            return model_id
        if any(history.pending for history in index.histories.values()):
            raise StateError(f"No model is active yet: one awaits `attune-site activate`. {_LIST_HINT}")
        raise StateError(
            "No model is active at this site yet. A round delivers one: see `attune-site status`."
        )

    def load_active_model(self, reference: str | None = None) -> Bundle:
        return self.load_model(self.resolve_model_id(reference))

    def find_previous_model(self, job: Job, base: Manifest) -> Bundle | None:
        """Return the model that `job`'s will replace, also if a crash interrupted the replacement."""
        index = self.load_index()
        records = map(index.find_record, reversed(index.get_history(get_model_name(job, base)).activations))
        record = next((record for record in records if record and record.job.nonce != job.nonce), None)
        return self.find_model(record.id) if record else None

    def check_task(self, job: Job, manifest: Manifest) -> None:
        """Raise `JobError` if the name of `job` belongs to a model with other classes or another target."""
        name, task = get_model_name(job, manifest), ModelTask.from_manifest(manifest)
        for record in self.load_index().models:
            if record.name == name and record.accepted and not record.task.matches(task):
                detail = (
                    f"The model {name!r} predicts {record.task.description}, but the job's predicts "
                    f"{task.description}. Ask the coordinator for a round with another --name."
                )
                raise JobError(ErrorCode.NAME_CONFLICT, detail)

    def store_base_model(self, job: Job, content: bytes) -> Bundle:
        """Store `content` and return it as a model.

        Raises:
            JobError: `content` is not the model that `job` names.
        """
        try:
            base = Bundle.from_bytes(content)
        except AttuneError as error:
            raise JobError(ErrorCode.MALFORMED, str(error)) from None
        if (base.id, len(content)) != (job.base, job.base_bytes):
            raise JobError(ErrorCode.WRONG_MODEL)
        write_atomically(self._get_model_file(base.id), content, private=True)
        return base

    def add_model(
        self,
        model: Bundle,
        job: Job,
        scan_options: ScanOptions,
        *,
        accepted: bool,
        needs_approval: bool = False,
    ) -> None:
        """Store an assembled model under the name of `job`. If `accepted`, it becomes active or pending.

        Raises:
            JobError: The name belongs to a model for another task.
        """
        manifest = model.manifest
        record = ModelRecord(
            id=model.id,
            name=get_model_name(job, manifest),
            task=ModelTask.from_manifest(manifest),
            accepted=accepted,
            time=get_utc_now(),
            job=job,
            software=get_software_version(),
            scan_options=scan_options,
            estimated_accuracy=manifest.acceptance.estimated_accuracy if manifest.acceptance else None,
            scanners=tuple(
                ScannerRecord(name=fit.name, participants=fit.participants, acceptance=fit.acceptance)
                for fit in manifest.scanners
            ),
        )
        with self._lock:
            self.check_task(job, manifest)
            write_atomically(self._get_model_file(model.id), model.to_bytes(), private=True)
            index, event = self.load_index(), "model rejected"
            if accepted:
                history = index.get_history(record.name).replace(pending=record.id)
                index = index.replace_history(
                    record.name, history if needs_approval else history.push_model(record.id)
                )
                event = "model pending" if needs_approval else "model activated"
            records = (*(other for other in index.models if other.id != record.id), record)
            self._audit_model(event, record)
            save_record(index.replace(models=records), self._index_file)

    def activate_model(self, reference: str, *, as_default: bool = False) -> ModelRecord:
        """Activate an accepted model by its id, or the pending model of a name.

        With `as_default`, its name becomes the default, and a name selects its active model if it has one.

        Raises:
            StateError: No model of the name is pending.
            ArgumentError: This site has not accepted the model.
            StorageError: The model's file is damaged.
        """
        with self._lock:
            index, model_id = self.load_index(), reference
            if not index.find_record(reference) and (history := index.histories.get(reference)):
                if not (selected_id := (history.active if as_default else None) or history.pending):
                    raise StateError(f"No model of {reference!r} awaits approval. {_LIST_HINT}")
                model_id = selected_id
            record = self._get_usable_record(index, model_id)
            index = index.replace_history(record.name, index.get_history(record.name).push_model(model_id))
            self._audit_model("model activated", record)
            save_record(index.replace(default_name=record.name) if as_default else index, self._index_file)
        return record

    def roll_back(self, reference: str | None) -> str:
        """Activate a model by its id, or the model that a name's active one replaced.

        Returns:
            The id of the model that is now active.

        Raises:
            StateError: The active model replaced none.
            ArgumentError: This site has not accepted the model.
            StorageError: The model's file is damaged.
        """
        with self._lock:
            index = self.load_index()
            if reference is None or (reference in index.histories and not index.find_record(reference)):
                stack = index.get_history(reference or index.default_name).activations
                if len(stack) < 2:
                    raise StateError(f"There is no earlier model to roll back to. {_LIST_HINT}")
                reference = stack[-2]
            record = self._get_usable_record(index, reference)
            history = index.get_history(record.name)
            self._home.open_audit_log().append("rolled back", model=record.id, was=history.active)
            history = history.pop_to_model(record.id).replace(
                rollback_count=history.rollback_count + 1, last_rollback=get_utc_now()
            )
            save_record(index.replace_history(record.name, history), self._index_file)
        return record.id

    def _get_usable_record(self, index: ModelIndex, model_id: str) -> ModelRecord:
        record = index.find_record(model_id)
        if not (record and record.accepted):
            raise ArgumentError(f"No model {model_id!r} was accepted at this site. {_LIST_HINT}")
        self.load_model(model_id)
        return record

    def _audit_model(self, event: str, record: ModelRecord) -> None:
        """Scanner names can identify a device, and the audit log is shown to outsiders."""
        self._home.open_audit_log().append(event, model=record.model_dump(mode="json", exclude={"scanners"}))
