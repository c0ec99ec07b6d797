"""Wrap the weights of a classifier that was trained outside Attune as a model bundle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, DataError, ModelError
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.ridge.auxiliary_fit import fit_auxiliary_head
from attune.methods.target_encoding import find_classes, find_target
from attune.models.network import Network
from attune.models.weight_files import load_external_weights
from attune.presets.classifier import ClassifierPreset
from attune.presets.registry import get_preset
from attune.progress import ProgressCallback, ignore_progress
from attune.schema.names import normalize_name
from attune.schema.settings import Objective, TrainSettings
from attune.training.dataset import Samples
from attune.training.inference import run_inference
from attune.training.rng import seed_rng
from attune.training.runtime import Runtime, create_runtime
from attune.utils.device import translate_out_of_memory
from attune.workflows.train_network import train_network

_VERIFIED_SCAN_COUNT = 4
# Relative to the largest output. It allows for another order of summation.
_OUTPUT_TOLERANCE = 1e-3


def load_classifier(
    preset: str, weights: Path, classes: Sequence[str], objective: Objective, key: str | None = None
) -> tuple[ClassifierPreset, nn.Module]:
    """Check the arguments of `import_model` that need no scan, and return the preset and the loaded module."""
    selected = get_preset(preset)
    if not isinstance(selected, ClassifierPreset):
        raise ArgumentError(
            f"--preset must name a preset from `attune.wrap_classifier`, got {preset!r}. See docs/own-network.md."
        )
    if objective == "regression" and classes:
        raise ArgumentError("--class requires --objective classification.")
    if objective != "regression" and not 2 <= len(classes) == len(set(map(normalize_name, classes))):
        raise ArgumentError(
            "--class must name each of at least 2 classes once, in the order of the network's outputs, "
            f"as in --class CN --class AD, got {list(classes)}."
        )
    with seed_rng(0):
        try:
            classifier = selected.adapter.build(len(classes) or 1)
        except Exception as error:  # the user's code can raise anything
            raise ModelError(f"The preset {preset!r} cannot build its network: {error!r:.300}") from error
    load_external_weights(classifier, weights, key)
    return selected, classifier.eval()


def _match_classes(cohort: PreparedCohort, classes: Sequence[str]) -> tuple[str, ...]:
    """Return `classes` as the cohort spells them."""
    labels = {normalize_name(label): label for label in find_classes(cohort)}
    if labels.keys() != set(map(normalize_name, classes)):
        raise DataError(
            f"The source's diagnoses must be the network's classes ({', '.join(classes)}), got "
            f"{', '.join(labels.values())}. Name the classes as the table does, and clear any other diagnosis."
        )
    return tuple(labels[normalize_name(name)] for name in classes)


def _verify_outputs(network: Network, reference: nn.Module, samples: Samples) -> None:
    """Raise `ModelError` unless the blocks and the head compute what the user's module does."""
    runtime = Runtime(torch.device("cpu"))
    failure = f"The blocks and the head of preset {network.preset_name!r} must reproduce its network"
    try:
        actual = run_inference(network.cpu().eval(), samples, runtime)
        expected = run_inference(reference, samples, runtime)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"{failure}, but one of them fails: {error!r:.300}") from error
    if not actual.shape == expected.shape == (len(samples), network.class_count):
        raise ModelError(f"{failure} with {network.class_count} outputs, got the shape {actual.shape}.")
    if not (difference := abs(actual - expected).max()) <= _OUTPUT_TOLERANCE * abs(expected).max():
        raise ModelError(
            f"{failure}, but their outputs differ by {difference:.3g}. Each step of its `forward` must be in a "
            "block or in the head, including an activation function or a normalization of the input."
        )


@translate_out_of_memory()
def import_model(
    weights: Path | str,
    cohort: PreparedCohort,
    preset: str,
    classes: Sequence[str] = (),
    *,
    objective: Objective = "classification",
    control_class: str | None = None,
    tasks: Sequence[str] | None = None,
    key: str | None = None,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
) -> Bundle:
    """Wrap existing weights as a model. Only the auxiliary head, the calibration and the profile are fitted.

    Args:
        weights: A safetensors file, or a PyTorch file with a state dict. No code in it is executed.
        cohort: Labeled scans from the scanner that trained the weights, prepared with the preset's recipe.
        preset: The name of a preset from `wrap_classifier`.
        classes: The diagnoses, in the order of the network's outputs. Empty for regression.
        objective: With `regression`, the network's one output is in the unit of the cohort's label.
        control_class: The healthy class. None selects the class with a conventional name, if there is one.
        tasks: The auxiliary columns. None selects age and sex, where the cohort has them.
        key: The start of the tensor names to use, if the file has several sets of weights.
        seed: The seed of the split.
        progress: Called with each `ProgressEvent`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The model, whose logits are the network's. Its metrics are too high if `cohort` trained the weights.

    Raises:
        AttuneError: The preset is not installed, the weights or `classes` do not fit it or `cohort`, or
            `device` is unavailable.
    """
    selected, classifier = load_classifier(preset, Path(weights), classes, objective, key)
    cohort.check_recipe(selected.recipe)
    cohort = cohort.select_labeled()
    target = None if classes else find_target(cohort)
    runtime = create_runtime(device, progress)

    def copy_weights(network: Network, source: Samples, *_: object) -> None:
        scaling = (target.mean, target.scale) if target else ()
        with seed_rng(0):
            output_layer = selected.adapter.build_output_layer(network.class_count, *scaling)
        blocks, head = selected.adapter.split_classifier(classifier)
        network.encoder.blocks.load_state_dict(nn.ModuleList(blocks).state_dict())
        network.diagnosis.load_state_dict(nn.Sequential(head, output_layer).state_dict())
        verified = source[np.arange(len(source)) < _VERIFIED_SCAN_COUNT]
        _verify_outputs(network, nn.Sequential(classifier, output_layer), verified)
        fit_auxiliary_head(runtime.move_to_device(network), source, runtime)

    settings = TrainSettings(
        preset=preset, objective=objective, control_class=control_class, tasks=tasks, seed=seed
    )
    ordered_classes = _match_classes(cohort, classes) if classes else ()
    model = train_network(cohort, settings, runtime, copy_weights, classes=ordered_classes)
    manifest = model.manifest
    return model.with_manifest(
        lineage=(manifest.lineage[0].replace(imported=True),),
        trained_on_validation=True,
        # The attack compares the two splits, both of which may have trained the weights.
        metrics={name: value for name, value in manifest.metrics.items() if name != "membership_auc"},
    )
