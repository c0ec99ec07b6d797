"""Starting, cancelling and expiring rounds."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

from attune.bundle.serialization import Bundle, serialize_weights
from attune.errors import ArgumentError, ModelError, StateError
from attune.federation.protocol.enrollment import get_software_version
from attune.federation.protocol.model_names import MODEL_NAME_PATTERN, ModelTask
from attune.privacy.update import make_empty_update
from attune.progress import ProgressCallback, ignore_progress
from attune.service.worker_process import Worker
from attune.utils.atomic_io import write_atomically
from attune.utils.clock import get_utc_now
from attune.utils.text import format_count
from attune.workflows.preflight import UnlearnedModelError, check_base_model
from attune_server.context import CoordinatorContext
from attune_server.rounds.job_updates import apply_event, create_job
from attune_server.rounds.spec import RoundSpec
from attune_server.rounds.state_machine import Event
from attune_server.rounds.worker_tasks import prepare_source
from attune_server.storage.entities import Round

# The first round after a restore waits this long for the sites to report their highest round numbers.
RESTORE_SYNC_TIMEOUT_SECONDS = 20
# If a site has not reported by then, this many numbers are skipped.
RESTORE_ROUND_ID_GAP = 100

log = logging.getLogger(__name__)


def start_round(
    context: CoordinatorContext,
    spec: RoundSpec,
    worker: Worker,
    progress: ProgressCallback = ignore_progress,
    check_cancelled: Callable[[], None] = lambda: None,
) -> Round:
    """Run the pre-flight checks of `attune adapt`, prepare the source cohort, and open a round.

    Args:
        context: The coordinator.
        spec: The round's parameters.
        worker: Prepares the source cohort.
        progress: Receives the progress of the preparation.
        check_cancelled: Raises to cancel the preparation. No round is opened then.

    Returns:
        The round, which has a waiting job for each selected site.

    Raises:
        ArgumentError: A site or an auxiliary task is unknown, or the name is invalid or has another task.
        StateError: No site is enrolled.
        ModelError: The model is invalid, or has not learned.
        DataError: The source cohort is unusable, or did not train the model.
    """
    _select_sites(context, spec.site_names)
    base = Bundle.load(spec.model_file)
    try:
        check_base_model(base, spec.settings, allow_unlearned=spec.allow_unlearned)
    except UnlearnedModelError as error:
        raise ModelError(f"{spec.model_file}: {error} To ship it anyway, add --ship-unlearned.") from None
    _choose_model_name(context, spec, ModelTask.from_manifest(base.manifest))
    task = partial(prepare_source, base, spec, context.load_config().device)
    source_scan_count = worker.run(task, progress, check_cancelled)
    deadline = time.monotonic() + RESTORE_SYNC_TIMEOUT_SECONDS
    while _list_unsynchronized_sites(context) and time.monotonic() < deadline:
        check_cancelled()
        time.sleep(0.25)
    check_cancelled()
    return open_round(context, spec, base, source_scan_count)


def open_round(
    context: CoordinatorContext, spec: RoundSpec, base: Bundle, source_scan_count: int | None = None
) -> Round:
    """Store `base`, the round and its jobs, without the pre-flight checks of `start_round`."""
    content, task = base.to_bytes(), ModelTask.from_manifest(base.manifest)
    with context.repository.transaction():
        site_names, name = _select_sites(context, spec.site_names), _choose_model_name(context, spec, task)
        write_atomically(context.directory.get_base_model_file(base.id), content, private=True)
        round_ = Round(
            id=_allocate_round_id(context),
            base=base.id,
            base_bytes=len(content),
            encoder_bytes=len(serialize_weights(make_empty_update(base, spec.settings))),
            settings=spec.settings,
            source=spec.source,
            options=spec.options,
            started=get_utc_now(),
            deadline=get_utc_now() + timedelta(hours=spec.deadline_hours),
            software=get_software_version(),
            only=spec.site_names,
            source_scan_count=source_scan_count,
            name=name,
            task=task,
            package=base.manifest.architecture.package,
        )
        context.repository.save(round_)
        for site_name in site_names:
            create_job(context, round_, site_name)
        context.audit_log.append("round started", round=round_, sites=site_names)
    log.info(
        "Round %d started with %s",
        round_.id,
        format_count(len(site_names), "site"),
        extra={"round": round_.id},
    )
    return round_


def _choose_model_name(context: CoordinatorContext, spec: RoundSpec, task: ModelTask) -> str:
    name = task.default_name if spec.name is None else spec.name.lower()
    if not re.fullmatch(MODEL_NAME_PATTERN, name):
        raise ArgumentError(
            "--name must have up to 63 letters, digits, dots, `-` and `_`, and start with a letter or digit, "
            f"got {spec.name!r}."
        )
    for round_ in context.repository.list_rounds():
        if round_.model_name != name or round_.task is None or round_.task.matches(task):
            continue
        if any(job.state.is_open or job.model for job in context.repository.list_jobs(round_.id)):
            raise ArgumentError(
                f"The name {name!r} belongs to the model of round {round_.id}, which has another task "
                f"({round_.task.label_column or 'labels'}: {round_.task.description}). Choose another --name."
            )
    return name


def _list_unsynchronized_sites(context: CoordinatorContext) -> list[str]:
    return [site.name for site in context.repository.list_enrolled_sites() if site.latest_round is None]


def _allocate_round_id(context: CoordinatorContext) -> int:
    """Return a number above that of every round, including those that a restore has lost."""
    repository = context.repository
    highest_id = max(
        repository.get_latest_round_id(), *(site.latest_round or 0 for site in repository.list_sites())
    )
    if site_names := _list_unsynchronized_sites(context):
        log.warning(
            "Skipping %d round numbers: no response from %s since the restore",
            RESTORE_ROUND_ID_GAP,
            ", ".join(site_names),
        )
        highest_id += RESTORE_ROUND_ID_GAP
        for site_name in site_names:
            repository.update_site(site_name, latest_round=0)
    return highest_id + 1


def _select_sites(context: CoordinatorContext, site_names: Sequence[str]) -> list[str]:
    enrolled = {site.name.lower(): site.name for site in context.repository.list_enrolled_sites()}
    if unknown_names := [name for name in site_names if name.lower() not in enrolled]:
        raise ArgumentError(f"No site {unknown_names[0]!r} has joined. See `attune site list`.")
    if not enrolled:
        raise StateError("No site has joined yet. Invite one with `attune site add NAME --out INVITE`.")
    return sorted({enrolled[name.lower()] for name in site_names or enrolled})


def cancel_round(context: CoordinatorContext, round_id: int | None, site_name: str | None) -> int:
    """Cancel the open jobs of a round (None: the latest), or only one site's job. Return the round's id.

    Raises:
        ArgumentError: The round does not exist.
        StateError: No matching job is open.
    """
    with context.repository.transaction():
        round_id = context.repository.get_round(round_id).id
        jobs = [
            job
            for job in context.repository.list_jobs(round_id)
            if job.state.is_open and (site_name is None or job.site.lower() == site_name.lower())
        ]
        if not jobs:
            raise StateError(f"Round {round_id} has no open job{f' for {site_name!r}' if site_name else ''}.")
        for job in jobs:
            apply_event(context, job, Event.JOB_CANCELLED, code=None)
    return round_id


def expire_overdue_jobs(context: CoordinatorContext) -> None:
    for round_ in context.repository.list_open_rounds():
        if round_.deadline < get_utc_now():
            for job in context.repository.list_jobs(round_.id):
                apply_event(context, job, Event.DEADLINE_PASSED)
