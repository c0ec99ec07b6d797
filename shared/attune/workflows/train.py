"""Step 1 of a round: train a baseline and, if class priors apply, a second network that they regularize."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError
from attune.explain.atlas import Atlas, attach_atlas
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.prior_training import (
    ClassPriors,
    NoPriorError,
    compute_class_priors,
    is_focal,
    train_with_priors,
)
from attune.methods.target_encoding import make_samples
from attune.presets.network_factory import restore_network
from attune.presets.registry import get_preset
from attune.progress import ProgressCallback, ProgressEvent
from attune.schema.manifest import Priors
from attune.schema.settings import TrainSettings
from attune.training import distributed
from attune.training.runtime import Runtime, create_runtime
from attune.utils.device import translate_out_of_memory
from attune.workflows.prior_store import PriorStore
from attune.workflows.source_split import split_source
from attune.workflows.train_network import train_network


@translate_out_of_memory()
def train(
    cohort: PreparedCohort,
    settings: TrainSettings | None = None,
    runtime: Runtime | None = None,
    *,
    genesis: Path | None = None,
    atlas: Atlas | None = None,
) -> Bundle:
    """Train on the scans that have a diagnosis. `attune.api.train` documents the arguments."""
    settings, runtime = settings or TrainSettings(), runtime or create_runtime()
    if settings.priors and settings.attention is False:
        raise ArgumentError("--priors requires attention. Omit --no-attention or --priors.")
    if settings.prior_weight is not None and not settings.priors:
        raise ArgumentError("--prior-weight requires --priors.")
    with distributed.join_process_group(runtime.device):
        model = _train_with_optional_priors(cohort.select_labeled(), settings, runtime, genesis)
    return attach_atlas(model, atlas) if atlas else model


def _train_with_optional_priors(
    cohort: PreparedCohort, settings: TrainSettings, runtime: Runtime, genesis: Path | None
) -> Bundle:
    preset = get_preset(settings.preset)
    use_priors_if_focal = (
        preset.use_priors_if_focal and settings.priors is None and settings.attention is None
    )
    if settings.objective == "regression" or not (settings.priors or use_priors_if_focal):
        return train_network(cohort, settings, runtime, genesis=genesis)
    store = PriorStore(runtime.checkpoint, cohort, settings, genesis)
    priors = store.load()
    if priors is None:
        baseline = train_network(
            cohort,
            settings.replace(attention=False, priors=False, prior_weight=None),
            replace(runtime, progress=partial(_report_baseline_progress, runtime.progress)),
            genesis=genesis,
        )
        try:
            priors, cell_mm = _compute_baseline_priors(baseline, cohort, runtime)
        except NoPriorError:
            if use_priors_if_focal:
                return baseline
            raise
        if use_priors_if_focal and not is_focal(priors.maps, cell_mm):
            return baseline
        store.save(priors)
    weight = preset.prior_weight if settings.prior_weight is None else settings.prior_weight
    trainer = partial(train_with_priors, priors=priors.maps, weight=weight)
    model = train_network(
        cohort, settings.replace(attention=True, priors=True), runtime, trainer, genesis=genesis
    )
    manifest = model.manifest.replace(priors=Priors(scans=priors.scans.int().tolist(), weight=weight))
    return Bundle(manifest, model.tensors | {"priors.maps": priors.maps.cpu().numpy()})


def _report_baseline_progress(progress: ProgressCallback, event: ProgressEvent) -> None:
    progress(replace(event, stage="baseline") if event.stage == "train" else event)


def _compute_baseline_priors(
    baseline: Bundle, cohort: PreparedCohort, runtime: Runtime
) -> tuple[ClassPriors, float]:
    """Return the priors over the training split, and their cell size in mm."""
    manifest = baseline.manifest
    network = runtime.move_to_device(restore_network(manifest, baseline.tensors))
    distributed.broadcast_tensors(network.buffers())  # Each process has its own BatchNorm statistics.
    training, _ = split_source(
        cohort,
        make_samples(cohort, classes=manifest.classes, preset_name=manifest.architecture.preset),
        manifest.split,
    )
    priors = compute_class_priors(network, training, manifest.classes, runtime)
    distributed.broadcast_tensors([priors.maps])
    return priors, network.cell_mm
