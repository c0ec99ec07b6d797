"""The rules of a round, for `adapt` and both daemons. Importing this module does not import torch."""

from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, DataError, ModelError
from attune.imaging.dataset.records import PreparedCohort
from attune.schema.manifest import Manifest, Task
from attune.schema.names import normalize_name
from attune.schema.settings import AdaptSettings
from attune.workflows.source_identity import check_source_trained_model


class UnlearnedModelError(ModelError):
    """The base model's validation accuracy is at chance. The caller appends its option for overriding this."""


def select_tasks(manifest: Manifest, settings: AdaptSettings) -> list[Task]:
    """Return the model's tasks that `settings` selects. Raises `ArgumentError` for an unknown name."""
    tasks = {task.name: task for task in manifest.tasks}
    names = list(tasks if settings.tasks is None else map(normalize_name, settings.tasks))
    if unknown_names := [name for name in names if name not in tasks]:
        raise ArgumentError(
            f"The model has no auxiliary task {unknown_names[0]!r}. It has: {', '.join(tasks) or 'none'}."
        )
    return [tasks[name] for name in names]


def check_base_model(base: Bundle, settings: AdaptSettings, *, allow_unlearned: bool = False) -> None:
    """Run the part of `check_round_inputs` that needs no cohort."""
    if not (base.manifest.learned or allow_unlearned):
        raise UnlearnedModelError(
            f"Model {base.id} stayed at chance on validation, so it cannot be adapted. Train it again."
        )
    select_tasks(base.manifest, settings)
    base.manifest.get_control_class(settings.control_class)


def check_round_inputs(
    base: Bundle, source: PreparedCohort, settings: AdaptSettings, *, allow_unlearned: bool = False
) -> None:
    """Check, before any site trains, that step 3 can succeed.

    Args:
        base: The model to adapt.
        source: The cohort that trained `base`, opened with labels.
        settings: The settings of the round.
        allow_unlearned: Accept a model whose validation accuracy is at chance.

    Raises:
        UnlearnedModelError: `base` did not learn, and `allow_unlearned` is false.
        ArgumentError: `settings` names a task or a control class that the model lacks.
        DataError: `source` has another recipe or other classes than the model, or did not train it.
    """
    check_base_model(base, settings, allow_unlearned=allow_unlearned)
    source.check_recipe(base.manifest.recipe)
    source = source.select_labeled()
    if not base.manifest.target:
        _check_source_classes(base, source)
    check_source_trained_model(base, source)


def _check_source_classes(base: Bundle, source: PreparedCohort) -> None:
    labels = {normalize_name(str(prepared.scan.label)) for prepared in source.scans}
    if missing_classes := [name for name in base.manifest.classes if normalize_name(name) not in labels]:
        raise DataError(
            f"The source has no scan of class {missing_classes[0]!r}. Give the cohort that trained the model."
        )
    if unknown_labels := sorted(labels - set(map(normalize_name, base.manifest.classes))):
        raise DataError(
            f"The source has the class {unknown_labels[0].upper()!r}, which the model lacks. "
            "Give the cohort that trained the model."
        )


def check_prevalence(base: Bundle, settings: AdaptSettings, prevalence: tuple[float, float] | None) -> None:
    """Raise `ArgumentError` unless `prevalence` is None, or a valid range for a model with a control class.

    A regression model ignores it, because one site config serves models of both kinds.
    """
    if prevalence and not 0 <= prevalence[0] <= prevalence[1] <= 1:
        raise ArgumentError(f"prevalence must be (low, high) with 0 <= low <= high <= 1, got {prevalence}.")
    if prevalence and not base.manifest.target:
        base.manifest.require_control_class("A stated prevalence", settings.control_class)


def is_model_usable(model: Bundle) -> bool:
    """Return whether an adapted `model` passed its acceptance checks, and so may be activated or written."""
    return model.manifest.acceptance is not None and model.manifest.acceptance.accepted
