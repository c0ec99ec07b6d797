"""The public functions of the `attune` package. Each converts its arguments and calls one workflow."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from attune.bundle.serialization import Bundle
from attune.cohort.options import DEFAULT_OPTIONS, DataOptions
from attune.cohort.records import Cohort
from attune.explain.atlas import read_atlas
from attune.imaging.dataset import builder
from attune.imaging.dataset.records import PreparedCohort
from attune.metrics.evidence import Evidence
from attune.presets.registry import get_preset_recipe
from attune.progress import ProgressCallback, ignore_progress
from attune.schema.recipe import Recipe
from attune.schema.results import SubgroupResult
from attune.schema.settings import AdaptSettings, TrainSettings
from attune.simulate.settings import StudySettings
from attune.simulate.study import write_study
from attune.training.runtime import Runtime, create_runtime
from attune.utils.device import resolve_device
from attune.workflows import adapt as adapt_workflow
from attune.workflows import cross_validation
from attune.workflows import evaluate as evaluate_workflow
from attune.workflows import finetune as finetune_workflow
from attune.workflows import predict as predict_workflow
from attune.workflows import preprocess as preprocess_workflow
from attune.workflows import train as train_workflow
from attune.workflows.checkpoints import delete_checkpoint_on_success
from attune.workflows.evaluate import Evaluation
from attune.workflows.predict import Predictions

log = logging.getLogger(__name__)

_DEFAULT_RECIPE = get_preset_recipe(TrainSettings().preset)


def _to_optional_path(path: Path | str | None) -> Path | None:
    return Path(path) if path else None


def simulate_study(
    out: Path | str, settings: StudySettings | None = None, *, anatomy: Path | str | None = None
) -> dict[str, Path]:
    """Write a simulated study: a source cohort, and an adaptation and a test cohort for each site.

    Args:
        out: A new or empty directory.
        settings: The disease, cohort sizes and seed.
        anatomy: A cohort of aligned real brains to start from. None uses the MNI template.

    Returns:
        Each cohort's directory, by cohort name.

    Raises:
        AttuneError: `out` is not empty, or `anatomy` cannot be used.
    """
    return write_study(Path(out), settings, anatomy=_to_optional_path(anatomy))


def check(data: Path | str, options: DataOptions = DEFAULT_OPTIONS) -> Cohort:
    """Read a cohort's table and image headers, without preparing any scan.

    Args:
        data: A directory of scans, a table of paths or a single scan.
        options: How to read `data`.

    Returns:
        The scans that were found, and the `problems` with the rest.

    Raises:
        AttuneError: `data` cannot be read, or is ambiguous without a further option.
    """
    return preprocess_workflow.check_headers(Path(data), options)


def preprocess(
    data: Path | str,
    out: Path | str,
    recipe: Recipe = _DEFAULT_RECIPE,
    options: DataOptions = DEFAULT_OPTIONS,
    *,
    device: str = "auto",
) -> preprocess_workflow.Derivative:
    """Prepare scans and write them as a BIDS derivative.

    Args:
        data: A directory of scans, a table of paths or a single scan.
        out: A new directory, or a derivative from an earlier call.
        recipe: The grid and intensity normalization. The default is that of the default preset.
        options: How to read `data`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The prepared cohort, with the paths of its images and its quality report.

    Raises:
        AttuneError: `data` has no usable scan, `out` cannot be written or `device` is unavailable.
    """
    return preprocess_workflow.preprocess(Path(data), Path(out), recipe, options, device=device)


def open_cohort(
    data: Path | str,
    recipe: Recipe = _DEFAULT_RECIPE,
    options: DataOptions = DEFAULT_OPTIONS,
    *,
    labels: bool = True,
    device: str = "auto",
) -> PreparedCohort:
    """Read a cohort and prepare its scans. Prepared scans are cached.

    Args:
        data: A directory of scans, a table of paths or a single scan.
        recipe: The grid and intensity normalization. For an existing model, pass `model.manifest.recipe`.
        options: How to read `data`.
        labels: Whether to read diagnoses.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The scans that passed quality control. `problems` lists what was excluded.

    Raises:
        AttuneError: `data` cannot be read or has no usable scan, or `device` is unavailable.
    """
    return builder.open_cohort(Path(data), recipe, options, labels=labels, device=device)


def train(
    cohort: PreparedCohort,
    settings: TrainSettings | None = None,
    *,
    genesis: Path | str | None = None,
    atlas: Path | str | None = None,
    atlas_names: Path | str | None = None,
    checkpoint: Path | str | None = None,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> Bundle:
    """Train a model on the scans that have a label.

    Args:
        cohort: The source cohort.
        settings: The preset, objective, schedule and auxiliary tasks.
        genesis: A Models Genesis file that initializes the `unet` preset.
        atlas: A label image in MNI space, stored in the model for explanations.
        atlas_names: A table of the atlas's region names.
        checkpoint: A file from which an interrupted call resumes. It is deleted on success.
        progress: Called with each `ProgressEvent`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The model. `manifest.learned` is false if its validation accuracy is at chance.

    Raises:
        AttuneError: `cohort` has fewer than two classes, the settings conflict, training diverges or
            `device` is unavailable.
    """
    runtime = Runtime(resolve_device(device), progress, _to_optional_path(checkpoint))
    regions = read_atlas(Path(atlas), cohort.recipe, _to_optional_path(atlas_names)) if atlas else None
    with delete_checkpoint_on_success(runtime.checkpoint):
        return train_workflow.train(
            cohort, settings, runtime, genesis=_to_optional_path(genesis), atlas=regions
        )


def cross_validate(
    cohort: PreparedCohort,
    settings: TrainSettings | None = None,
    *,
    folds: int = 5,
    genesis: Path | str | None = None,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> Evidence:
    """Score each participant with a model that `train` fits to the other folds.

    Args:
        cohort: The source cohort.
        settings: The settings of `train`. Their seed also assigns the folds.
        folds: The number of folds, split by participant and stratified by class or by quintile of the target.
        genesis: A Models Genesis file that initializes the `unet` preset.
        progress: Called with each `ProgressEvent`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The metrics of the pooled predictions with 95% intervals, overall and by sex, age band and scanner.

    Raises:
        AttuneError: `folds` is out of range, or `train` fails on a fold.
    """
    return cross_validation.cross_validate(
        cohort,
        settings or TrainSettings(),
        folds,
        create_runtime(device, progress),
        genesis=_to_optional_path(genesis),
    )


def adapt(
    base: Bundle,
    site: PreparedCohort,
    source: PreparedCohort,
    settings: AdaptSettings | None = None,
    *,
    prevalence: tuple[float, float] | None = None,
    force: bool = False,
    checkpoint: Path | str | None = None,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> Bundle:
    """Adapt a model to a site's scanner, without reading the site's diagnoses.

    Args:
        base: The model to adapt.
        site: The site's cohort.
        source: The cohort that trained `base`.
        settings: The method and its schedule.
        prevalence: The lowest and highest plausible fraction of patients at the site.
        force: Adapt a model whose validation accuracy is at chance.
        checkpoint: A file from which an interrupted call resumes. It is deleted on success.
        progress: Called with each `ProgressEvent`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The adapted model, accepted or not. Check `manifest.acceptance.accepted` before using it.

    Raises:
        AttuneError: `base` did not learn, `source` did not train it, `site` is too small, an argument is
            invalid, training diverges or `device` is unavailable.
    """
    runtime = Runtime(resolve_device(device), progress, _to_optional_path(checkpoint))
    with delete_checkpoint_on_success(runtime.checkpoint):
        return adapt_workflow.adapt(
            base, site, source, settings, runtime, prevalence=prevalence, allow_unlearned=force
        )


def finetune(
    model: Bundle,
    cohort: PreparedCohort,
    by: str,
    *,
    edges: Sequence[float] = (),
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> tuple[Bundle, list[SubgroupResult]]:
    """Fine-tune one model for each subgroup of a labeled cohort.

    Args:
        model: The base model.
        cohort: Labeled scans. The model's own split is used, so no score comes from a training participant.
        by: The column that defines the subgroups.
        edges: The boundaries of the age bands, if `by` is `age`. The default is tertiles.
        seed: The seed of the batch order.
        progress: Called with each `ProgressEvent`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        A bundle with every subgroup's model, and each subgroup's validation accuracy.

    Raises:
        AttuneError: `by` defines no subgroup that is large enough, or `device` is unavailable.
    """
    runtime = create_runtime(device, progress)
    return finetune_workflow.finetune(model, cohort, by, runtime, edges=edges, seed=seed)


def predict(
    model: Bundle,
    cohort: PreparedCohort,
    *,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> Predictions:
    """Compute each scan's class probabilities or, with a regression model, its estimate and interval.

    Args:
        model: A trained, adapted or fine-tuned model.
        cohort: Scans prepared with `model.manifest.recipe`.
        progress: Called with each `ProgressEvent`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The predictions, with `warnings` about their reliability. `save` writes them as CSV.

    Raises:
        AttuneError: `cohort` has another recipe, the outputs are not finite or `device` is unavailable.
    """
    return predict_workflow.predict(model, cohort, create_runtime(device, progress))


def evaluate(
    model: Bundle,
    cohort: PreparedCohort,
    *,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> dict[str, float | None]:
    """Score a model on the scans that have a diagnosis, except those of its training participants.

    Args:
        model: A trained, adapted or fine-tuned model.
        cohort: Labeled scans prepared with `model.manifest.recipe`.
        progress: Called with each `ProgressEvent`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The metrics under the names that `attune evaluate --json` prints. An undefined metric is None.
        Conditions that make them unreliable are logged as warnings.

    Raises:
        AttuneError: `cohort` has another recipe, an unknown class or no labeled scan outside the training
            split, or `device` is unavailable.
    """
    evaluation = evaluate_with_intervals(model, cohort, progress=progress, device=device)
    for warning in evaluation.warnings:
        log.warning("%s", warning)
    return evaluation.metrics


def evaluate_with_intervals(
    model: Bundle,
    cohort: PreparedCohort,
    *,
    against: Bundle | None = None,
    label_map: Mapping[str, str] | None = None,
    only_labels: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> Evaluation:
    """Score a model as `evaluate` does, with 95% intervals and results by sex, age band and scanner.

    Args:
        model: A trained, adapted or fine-tuned model.
        cohort: Labeled scans prepared with `model.manifest.recipe`.
        against: Another model with the same task and recipe. Its training participants are left out too.
        label_map: The new name of each label to rename.
        only_labels: The labels to score, after renaming. The default is all.
        progress: Called with each `ProgressEvent`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The `metrics`, their intervals in `evidence`, and the paired differences from `against` in
        `comparison`. `save` writes them as an HTML page.

    Raises:
        AttuneError: As for `evaluate`, or `against` has another task or recipe, or no scan has a named label.
    """
    return evaluate_workflow.evaluate(
        model,
        cohort,
        create_runtime(device, progress),
        against=against,
        label_map=label_map,
        only_labels=only_labels,
    )


def explain_scans(
    model: Bundle, cohort: PreparedCohort, out: Path | str, *, device: str = "auto"
) -> Predictions:
    """Write each scan's attribution map, regional scores and HTML page.

    Args:
        model: A trained, adapted or fine-tuned model.
        cohort: Scans prepared with `model.manifest.recipe`.
        out: A new or empty directory.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The predictions that the maps explain.

    Raises:
        AttuneError: `cohort` has another recipe, `out` is not empty or `device` is unavailable.
    """
    from attune.workflows.explain import explain  # Imports matplotlib.

    return explain(model, cohort, Path(out), create_runtime(device))
