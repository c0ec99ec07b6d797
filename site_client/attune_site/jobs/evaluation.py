"""Scores a model and its base model on labeled scans for the coordinator, within the privacy budget."""

import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune.cohort.participant_filter import exclude_participants
from attune.errors import ArgumentError
from attune.federation.protocol.envelope import SignedEnvelope
from attune.federation.protocol.error_codes import ErrorCode, JobError, get_error_code
from attune.federation.protocol.site_messages import EVALUATION_PATH, EvaluationRequest
from attune.metrics.paired_result import PairedResult
from attune.progress import ProgressCallback
from attune.service.worker_process import InlineWorker, Worker
from attune.utils.clock import get_utc_now
from attune_site.config import SiteConfig, load_site_config
from attune_site.connection import enrollment, gateway_client
from attune_site.inference.service import resolve_data_options
from attune_site.jobs.tasks import create_task_runtime
from attune_site.model_index import ModelRecord
from attune_site.model_registry import ModelRegistry
from attune_site.privacy.egress import Egress
from attune_site.privacy.ledger import PrivacyLedger, Release
from attune_site.privacy.tombstones import Tombstones, guard_scan_access
from attune_site.state_directory import SiteDirectory

if TYPE_CHECKING:
    from attune.imaging.dataset.records import PreparedCohort

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationInputs:
    home: SiteDirectory
    config: SiteConfig
    tombstones: Tombstones
    model_id: str
    # None selects the site's `evaluation_data`.
    cohort: "PreparedCohort | None" = None

    def load_models(self) -> tuple[ModelRecord, Bundle, Bundle]:
        """Return the model's record, its base model and the model."""
        registry = ModelRegistry(self.home)
        record = registry.load_index().find_record(self.model_id)
        if (
            record
            and (base := registry.find_model(record.job.base))
            and (model := registry.find_model(record.id))
        ):
            return record, base, model
        detail = f"Model {self.model_id} was not assembled at this site, or it or its base model is missing."
        raise JobError(ErrorCode.MODEL_UNAVAILABLE, detail)


def _open_evaluation_cohort(
    inputs: EvaluationInputs, model: Bundle, progress: ProgressCallback
) -> "PreparedCohort":
    from attune.workflows.cohort_loading import open_cohort_for_model

    home, config = inputs.home, inputs.config
    data = config.evaluation_data or config.data
    options = resolve_data_options(home, config, model.id, data, DataOptions())
    with exclude_participants(inputs.tombstones.contains):
        return open_cohort_for_model(
            model,
            data,
            options,
            labels=True,
            cache=home.cache_directory,
            progress=progress,
            device=config.device,
        )


def _check_label_counts(cohort: "PreparedCohort", model: Bundle, min_count: int) -> None:
    """Require `min_count` participants in each of two classes or more, or with a value of the target."""
    groups_by_label: dict[str, set[str]] = {}
    for item in cohort.scans:
        if item.scan.label is not None:
            groups_by_label.setdefault("" if model.manifest.target else item.scan.label, set()).add(
                item.split_group
            )
    counts = sorted(map(len, groups_by_label.values()))
    if len(counts) < (1 if model.manifest.target else 2) or counts[0] < min_count:
        subject = "a value of the target" if model.manifest.target else "each of at least two diagnoses"
        detail = f"Nothing was shared: it takes `min_count` ({min_count}) participants with {subject}, got {counts}."
        raise JobError(ErrorCode.NO_LABELS, detail)


def compute_result(
    inputs: EvaluationInputs, noise_multiplier: float | None, *, progress: ProgressCallback
) -> PairedResult:
    """Score both models. It is a worker task, and each call draws new noise."""
    from attune.workflows.private_evaluation import evaluate_privately

    home, config, (_, base, model) = inputs.home, inputs.config, inputs.load_models()
    cohort = inputs.cohort or _open_evaluation_cohort(inputs, model, progress)
    _check_label_counts(cohort, model, config.min_count)
    runtime = create_task_runtime(home, config, progress)
    return evaluate_privately(base, model, cohort, noise_multiplier, runtime, prevalence=config.prevalence)


def is_evaluation_bounded(inputs: EvaluationInputs, *, progress: ProgressCallback) -> bool:
    """Return whether the model can be evaluated privately. It is a worker task, and reads no scan."""
    from attune.workflows.private_evaluation import check_private_evaluation

    _, base, model = inputs.load_models()
    inputs.config.check_preset(model.manifest.architecture)
    try:
        check_private_evaluation(base, model)
    except ArgumentError as error:
        if inputs.config.allow_unbounded:
            return False
        raise JobError(
            ErrorCode.UNBOUNDED_NOT_ALLOWED, f"{error} Exact scores require allow_unbounded."
        ) from None
    return True


def release_evaluation(
    inputs: EvaluationInputs, key: str, request: EvaluationRequest | None, worker: Worker
) -> tuple[SignedEnvelope, PairedResult]:
    """Return the message to send, and its result. A private result is computed and charged once for each `key`.

    Raises:
        JobError: The model, the labels, the budget or the policy does not allow an evaluation.
    """
    home, config, ledger = inputs.home, inputs.config, PrivacyLedger(inputs.home)
    record, egress = inputs.load_models()[0], Egress(home, enrollment.load_membership(home))
    if not worker.run(partial(is_evaluation_bounded, inputs)):
        result = worker.run(partial(compute_result, inputs, None))
        return egress.release_evaluation(record, request, result, None, config), result
    release = ledger.find_release(key)
    if release is None and (multiplier := ledger.get_noise_multiplier("evaluation", config)):
        content = worker.run(partial(compute_result, inputs, multiplier)).model_dump_json().encode()
        config = load_site_config(home)
        config.check_evaluation_sharing()
        release = ledger.charge_release(
            key, "evaluation", record.job.round, Release(content, multiplier), config
        )
    if release is None:
        raise JobError(ErrorCode.BUDGET_EXHAUSTED)
    result = PairedResult.model_validate_json(release.content)
    return egress.release_evaluation(record, request, result, release.noise_multiplier, config), result


def share_evaluation(inputs: EvaluationInputs) -> PairedResult:
    """Send the scores on `inputs.cohort`. Repeating it on the same scans and labels costs no more budget."""
    home, cohort = inputs.home, inputs.cohort
    assert cohort
    _, membership = enrollment.refresh_membership(home, inputs.config)
    scans = sorted((item.digest, str(item.scan.label)) for item in cohort.scans)
    key = home.load_keys().derive_secret(f"evaluation/{inputs.model_id}/{scans!a}")
    envelope, result = release_evaluation(inputs, key, None, InlineWorker())
    gateway_client.send_message(membership, inputs.config, EVALUATION_PATH, envelope)
    return result


class EvaluationExecutor:
    """Answers the coordinator's evaluation requests. It shares the thread and the worker of `JobExecutor`."""

    def __init__(self, home: SiteDirectory, worker: Worker, stop: threading.Event) -> None:
        self._home, self._worker, self._stop = home, worker, stop

    def answer_requests(self, requests: Iterable[EvaluationRequest]) -> None:
        """Send the result for each of `requests`, or the code of the reason why there is none."""
        for request in requests:
            if request.deadline < get_utc_now():
                continue
            config = load_site_config(self._home)
            try:
                envelope = self._evaluate_model(request, config)
            except Exception as error:
                if self._stop.is_set():
                    raise
                log.warning("The evaluation of model %s was not sent. %s", request.model, error)
                egress = Egress(self._home, enrollment.load_membership(self._home))
                envelope = egress.release_evaluation_refusal(request, get_error_code(error))
            gateway_client.send_message(
                enrollment.load_membership(self._home), config, EVALUATION_PATH, envelope
            )

    def _evaluate_model(self, request: EvaluationRequest, config: SiteConfig) -> SignedEnvelope:
        if not config.share_evaluations or config.approve_jobs or config.approve_results:
            detail = "It requires share_evaluations, without approve_jobs or approve_results. See `evaluate --share`."
            raise JobError(ErrorCode.EVALUATION_NOT_ALLOWED, detail)
        with guard_scan_access(self._home) as tombstones:
            inputs = EvaluationInputs(self._home, config, tombstones, request.model)
            return release_evaluation(inputs, f"{request.nonce}/{request.model}", request, self._worker)[0]
