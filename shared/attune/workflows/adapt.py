"""Steps 2 to 4 of a round. A federated round and `attune adapt` run the same functions."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from attune.bundle.serialization import Bundle, Weights, add_key_prefix
from attune.cohort.splits import get_unstratified_validation_mask
from attune.errors import DataError, DivergenceError
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.acceptance import check_encoder_update, compare_task_errors
from attune.methods.head_refit import score_validation_split
from attune.methods.method import Method, SiteInputs, SourceInputs
from attune.methods.registry import get_method
from attune.methods.scoring import score_samples
from attune.methods.stages import RefitRidgeHead
from attune.methods.target_encoding import make_labeled_samples, make_samples
from attune.methods.validation import validate_outputs
from attune.models.network import export_weights
from attune.presets.network_factory import restore_network
from attune.privacy.update import make_empty_update, privatize_update
from attune.schema.manifest import LineageEntry
from attune.schema.results import AdaptSummary, RefitSummary
from attune.schema.settings import AdaptSettings
from attune.training.runtime import Runtime, create_runtime
from attune.utils.device import translate_out_of_memory
from attune.workflows.preflight import check_prevalence, check_round_inputs, select_tasks
from attune.workflows.preparation import get_preparation
from attune.workflows.scanner_fitting import ScannerFitter
from attune.workflows.scanner_merging import merge_scanners
from attune.workflows.scanner_routing import select_scanner
from attune.workflows.source_split import split_source
from attune.workflows.subgroup_routing import remove_subgroup_weights

_VALIDATION_FRACTION = 0.25
_MIN_PARTICIPANTS = 8
_INHERITED_METRICS = ("membership_auc", "validation_scans")


@dataclass(frozen=True)
class AdaptationResult:
    """The output of step 2. `auxiliary` and `summary` stay at the site, and `update` has no noise yet."""

    update: Weights
    auxiliary: Weights
    summary: AdaptSummary


@dataclass(frozen=True)
class RefitResult:
    """The output of step 3."""

    head: Weights
    summary: RefitSummary


@translate_out_of_memory()
def adapt_at_site(
    base: Bundle,
    site: PreparedCohort,
    settings: AdaptSettings,
    runtime: Runtime,
    *,
    method: Method | None = None,
) -> AdaptationResult:
    """Step 2: run the method's site stages. No diagnosis is read.

    Args:
        base: The model to adapt.
        site: The site's cohort.
        settings: The settings of the round.
        runtime: The device, progress callback and checkpoint. The caller deletes the checkpoint.
        method: Overrides the method that `settings` names, as in an ablation.

    Returns:
        The update. If the method trains the encoder, the summary has the auxiliary errors on a held-out
        quarter of the site.

    Raises:
        ArgumentError: `settings` names a task that the model lacks.
        DataError: `site` has another recipe than the model or too few participants.
        DivergenceError: The training loss is not finite.
    """
    tasks = select_tasks(base.manifest, settings)
    site.check_recipe(base.manifest.recipe)
    if site.participant_count < _MIN_PARTICIPANTS:
        raise DataError(
            f"The site has {site.participant_count} usable participants; adaptation requires {_MIN_PARTICIPANTS}."
        )
    mask = get_unstratified_validation_mask(
        site.split_groups, fraction=_VALIDATION_FRACTION, seed=settings.seed
    )
    samples = make_samples(site, tasks, preset_name=base.manifest.architecture.preset)
    inputs, method = (
        SiteInputs(base, settings, samples, mask),
        method or get_method(settings.method, base.manifest),
    )
    network = runtime.move_to_device(restore_network(base.manifest, base.tensors))
    outputs_before = score_samples(network, samples[mask], runtime) if method.trains_encoder else None
    update, losses = make_empty_update(base, settings), list[float]()
    for stage in method.site_stages:
        outputs = stage(network, inputs, runtime)
        update = {name: outputs.update.get(name, tensor) for name, tensor in update.items()}
        losses += outputs.losses
    errors = (
        compare_task_errors(samples[mask], outputs_before, score_samples(network, samples[mask], runtime))
        if outputs_before
        else ()
    )
    summary = AdaptSummary(
        participants=site.participant_count,
        scans=len(site),
        epochs=len(losses),
        losses=losses,
        auxiliary=errors,
    )
    return AdaptationResult(update, export_weights(network.auxiliary), summary)


def _apply_update(base: Bundle, update: Weights) -> Weights:
    """Return the tensors of `base`, for any scanner and subgroup, with the encoder tensors of `update`."""
    tensors = remove_subgroup_weights(select_scanner(base, None).tensors)
    return tensors | {
        name: tensor for name, tensor in add_key_prefix("encoder", update).items() if name in tensors
    }


@translate_out_of_memory()
def refit_on_source(
    base: Bundle,
    update: Weights,
    source: PreparedCohort,
    settings: AdaptSettings,
    runtime: Runtime,
    *,
    method: Method | None = None,
) -> RefitResult:
    """Step 3: run the method's source stages with a site's update.

    Args:
        base: The model to adapt.
        update: What the site sent after step 2.
        source: The cohort that trained `base`. It is split as it was then.
        settings: The settings of the round.
        runtime: The device and progress callback. This step writes no checkpoint.
        method: Overrides the method that `settings` names.

    Returns:
        The new diagnosis head, with its accuracy and calibration on held-out source scans.

    Raises:
        DataError: `source` has another recipe or other classes than the model, or an empty split.
        DivergenceError: The logits are not finite.
    """
    manifest, runtime = base.manifest, replace(runtime, checkpoint=None)
    source.check_recipe(manifest.recipe)
    source = source.select_labeled()
    network = runtime.move_to_device(restore_network(manifest, _apply_update(base, update)))
    samples = make_labeled_samples(source, manifest)
    training, validation = split_source(source, samples, manifest.split)
    fingerprint = hashlib.sha256(
        ascii([(scan.digest, scan.volume_path, scan.result.to_mni) for scan in source.scans]).encode()
        + np.vstack([samples.groups, *samples.targets.values()]).tobytes()
    ).digest()
    inputs, held_out = SourceInputs(base, settings, update, samples, training, validation, fingerprint), None
    for stage in (method or get_method(settings.method, manifest)).source_stages:
        held_out = stage(network, inputs, held_out, runtime)
    held_out = held_out or score_validation_split(network, validation, runtime)
    logits, head = held_out.logits, export_weights(network.diagnosis)
    if not all(np.isfinite(values).all() for values in (logits + held_out.shift, *head.values())):
        raise DivergenceError("The adapted encoder gives logits that are not finite. Lower --learning-rate.")
    validation_result = validate_outputs(logits, held_out.samples, manifest.target)
    offset = np.add(validation_result.calibration.offset, held_out.shift)
    metric = manifest.main_metric
    summary = RefitSummary(
        **{
            f"{metric}_before": manifest.metrics[metric],
            f"{metric}_after": validation_result.metrics[metric],
        },
        scores=validate_outputs(logits + held_out.shift, held_out.samples, manifest.target).scores,
        calibration=validation_result.calibration.replace(offset=offset.tolist()),
        cross_validated=held_out.cross_validated,
    )
    return RefitResult(head, summary)


def cache_source_fit(base: Bundle, source: PreparedCohort, runtime: Runtime) -> None:
    """Store the part of step 3 that is the same for all sites. It is cheapest directly after `train`."""
    settings = AdaptSettings()
    if any(
        isinstance(stage, RefitRidgeHead)
        for stage in get_method(settings.method, base.manifest).source_stages
    ):
        refit_on_source(base, make_empty_update(base, settings), source, settings, runtime)


def build_coordinator_model(
    base: Bundle, settings: AdaptSettings, update: Weights, refit: RefitResult
) -> Bundle:
    """Return the coordinator's copy of a site's model, which lacks everything that step 4 fits at the site."""
    tensors, summary = _apply_update(base, update) | add_key_prefix("diagnosis", refit.head), refit.summary
    entry = LineageEntry(step="adapt", parent=base.id, settings=settings.model_dump(mode="json"))
    metric = base.manifest.main_metric
    metrics = {name: value for name, value in base.manifest.metrics.items() if name in _INHERITED_METRICS}
    if summary.cross_validated and not base.manifest.trained_on_validation:
        metrics["validation_scans"] += base.manifest.lineage[0].scans or 0
    manifest = base.manifest.replace(
        lineage=(*base.manifest.lineage, entry),
        metrics=metrics | {metric: getattr(summary, f"{metric}_after")},
        calibration=summary.calibration,
        source_calibration=summary.calibration,
        scores=summary.scores,
        trained_on_validation=summary.cross_validated or base.manifest.trained_on_validation,
        profile=None,
        acceptance=None,
        subgroups=None,
        scanners=(),
        salt=None,
        control_class=base.manifest.get_control_class(settings.control_class),
        preparation=None,
    )
    return Bundle(manifest, tensors)


@translate_out_of_memory()
def assemble_site_model(
    base: Bundle,
    settings: AdaptSettings,
    adapted: AdaptationResult,
    refit: RefitResult,
    site: PreparedCohort,
    runtime: Runtime,
    *,
    prevalence: tuple[float, float] | None = None,
    previous: Bundle | None = None,
    method: Method | None = None,
) -> Bundle:
    """Step 4: correct, calibrate and check the model for each scanner, on the site's unlabeled scans.

    Args:
        base: The model to adapt.
        settings: The settings of the round.
        adapted: The result of step 2, with the update that was sent.
        refit: The result of step 3.
        site: The cohort that step 2 used.
        runtime: The device and progress callback.
        prevalence: The (low, high) fraction of patients at the site, if known.
        previous: The model that this one replaces. If it has the same network and outputs, its scanners
            for which `site` gives no accepted fit are kept.
        method: Overrides the method that `settings` names.

    Returns:
        The site's model, accepted or not: see `is_model_usable`. It is accepted if any scanner of `site`
        is.

    Raises:
        ArgumentError: `check_prevalence` refuses `prevalence`.
    """
    check_prevalence(base, settings, prevalence)
    model, method = (
        build_coordinator_model(base, settings, adapted.update, refit),
        method or get_method(settings.method, base.manifest),
    )
    manifest = model.manifest.replace(preparation=get_preparation(site))
    model = Bundle(manifest, model.tensors | add_key_prefix("auxiliary", adapted.auxiliary))
    checks = (
        check_encoder_update(adapted.summary, refit.summary, manifest.tasks) if method.trains_encoder else ()
    )
    samples = make_samples(site, select_tasks(manifest, settings), preset_name=manifest.architecture.preset)
    scanners = list(
        ScannerFitter(base, model, method, checks, prevalence, runtime).fit_scanners(site, samples)
    )
    return merge_scanners(manifest, scanners, previous)


def adapt(
    base: Bundle,
    site: PreparedCohort,
    source: PreparedCohort,
    settings: AdaptSettings | None = None,
    runtime: Runtime | None = None,
    *,
    prevalence: tuple[float, float] | None = None,
    allow_unlearned: bool = False,
    noise_multiplier: float | None = None,
    method: Method | None = None,
) -> Bundle:
    """Run the pre-flight checks and steps 2 to 4 on one machine. `attune.api.adapt` documents the arguments.

    Nothing leaves the machine, so the update gets no noise unless `noise_multiplier` asks for a round's.
    """
    settings, runtime = settings or AdaptSettings(), runtime or create_runtime()
    check_prevalence(base, settings, prevalence)
    check_round_inputs(base, source, settings, allow_unlearned=allow_unlearned)
    adapted = adapt_at_site(base, site, settings, runtime, method=method)
    if noise_multiplier:
        adapted = replace(adapted, update=privatize_update(adapted.update, noise_multiplier))
    refit = refit_on_source(base, adapted.update, source, settings, runtime, method=method)
    return assemble_site_model(
        base, settings, adapted, refit, site, runtime, prevalence=prevalence, method=method
    )
