"""The shipped and delivered models, with their provenance. Field names are the keys of `--json`."""

from datetime import datetime
from pathlib import Path

from attune.bundle.serialization import Bundle, deserialize_weights
from attune.errors import ArgumentError, StorageError
from attune.federation.protocol.messages import SharedAcceptance, SharedSummary, UpdateProtection
from attune.federation.protocol.model_names import ModelTask
from attune.federation.protocol.site_messages import Evaluation
from attune.schema.record import Record
from attune.schema.results import RefitSummary
from attune.schema.settings import AdaptSettings
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file
from attune_server.context import CoordinatorContext
from attune_server.rounds.job_updates import reload_job
from attune_server.storage import model_files
from attune_server.storage.entities import Round, SiteJob, State


class ModelEntry(Record):
    id: str
    # "base", or the state of the job that produced the model.
    kind: str
    site: str | None
    time: datetime
    round: int
    base: str
    name: str | None
    task: ModelTask | None


class SoftwareVersions(Record):
    coordinator: str
    site: str | None


class SiteModelEntry(ModelEntry):
    """`id` is the id that the model has at its site."""

    site: str
    job: str
    settings: AdaptSettings
    encoder: str | None
    software: SoftwareVersions
    summary: SharedSummary | None
    refit: RefitSummary | None
    acceptance: SharedAcceptance | None
    evaluation: Evaluation | None
    protection: UpdateProtection | None
    # The ids of the exported copies, which lack what the site fitted and so are other models.
    copies: tuple[str, ...]


def list_models(context: CoordinatorContext) -> list[ModelEntry]:
    """Return each base model once, and each site's models, oldest round first."""
    entries: list[ModelEntry] = []
    for round_ in context.repository.list_rounds():
        if all(entry.id != round_.base for entry in entries):
            entries.append(
                ModelEntry(
                    id=round_.base,
                    kind="base",
                    site=None,
                    time=round_.started,
                    round=round_.id,
                    base=round_.base,
                    name=round_.model_name,
                    task=round_.task,
                )
            )
        jobs = context.repository.list_jobs(round_.id)
        entries += [_describe_site_model(job.model, round_, job) for job in jobs if job.model]
    return entries


def _describe_site_model(model_id: str, round_: Round, job: SiteJob) -> SiteModelEntry:
    return SiteModelEntry(
        id=model_id,
        kind=job.state,
        site=job.site,
        time=job.timeline[-1].time,
        round=round_.id,
        base=round_.base,
        name=round_.model_name,
        task=round_.task,
        job=job.nonce,
        settings=round_.settings,
        encoder=job.encoder,
        software=SoftwareVersions(coordinator=round_.software, site=job.software),
        summary=job.summary,
        refit=job.refit,
        acceptance=job.acceptance,
        evaluation=job.evaluation,
        protection=job.protection,
        copies=job.copies,
    )


def get_model(context: CoordinatorContext, name: str) -> ModelEntry:
    """Return the model with the id `name` or with a copy of that id, or the latest one of the site `name`.

    Raises:
        ArgumentError: There is no such model.
    """
    for entry in reversed(list_models(context)):
        copies = entry.copies if isinstance(entry, SiteModelEntry) else ()
        is_site_match = entry.kind == State.DELIVERED and str(entry.site).lower() == name.lower()
        if is_site_match or name in (entry.id, *copies):
            return entry
    if (site := context.repository.find_site(name)) and site.is_erased:
        raise ArgumentError(f"{site.name} was erased, and so were its models.")
    raise ArgumentError(
        f"{name!r} is neither a model id nor a site with a delivered model. See `attune model list`."
    )


def export_model(context: CoordinatorContext, name: str, output_file: Path) -> tuple[ModelEntry, str]:
    """Write the model that `get_model` finds as a bundle. Return its entry and the bundle's id.

    A site's scanner corrections and calibration stay at the site, so the bundle of a site's model is a copy
    with an id of its own, which is added to the entry's `copies`.

    Raises:
        ArgumentError: There is no such model, or `output_file` is a stored model or a file of another kind.
        StorageError: A file of the model is missing or corrupt.
    """
    repository, directory = context.repository, context.directory
    with context.lock_stored_files():
        entry = get_model(context, name)
        stored_models = directory.get_base_model_file(entry.base).parent.glob("*")
        check_output_file(output_file, FileKind.MODEL, stored_models)
        if entry.site and (job := repository.find_job(entry.round, entry.site)):
            bundle = _build_copy(context, job)
            with repository.transaction():
                job = reload_job(context, job) or job
                repository.save(job.replace(copies=tuple(dict.fromkeys((*job.copies, bundle.id)))))
        else:
            bundle = model_files.load_base_model(directory, entry.base)
        context.audit_log.append("model exported", model=entry.id, site=entry.site, to=output_file)
        bundle.save(output_file)
    return entry, bundle.id


def _build_copy(context: CoordinatorContext, job: SiteJob) -> Bundle:
    if job.is_pruned:
        raise StorageError(
            f"The files of model {job.model} were removed, because they exceeded `retention_days`."
        )
    if job.refit is None:
        raise StorageError(
            f"Model {job.model} was made after the backup from which this coordinator was restored. Only "
            f"{job.site} has its weights."
        )
    from attune.workflows.adapt import RefitResult, build_coordinator_model

    directory, round_ = context.directory, context.repository.get_round(job.round)
    base = model_files.load_base_model(directory, round_.base)
    update = deserialize_weights(model_files.get_encoder(directory, job).read_verified())
    head = deserialize_weights(model_files.get_head(directory, job).read_verified())
    return build_coordinator_model(base, round_.settings, update, RefitResult(head, job.refit))
