"""Disease-informed training: regularize class-wise attention toward a baseline's mean SHAP maps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attune.attribution.deep_shap import DeepShap
from attune.errors import ModelError
from attune.methods.input_pipeline import build_initial_input_pipeline
from attune.methods.losses import compute_joint_auxiliary_loss, make_diagnosis_loss
from attune.models.attention import AttentionHead, PositionalAttentionHead
from attune.models.network import Network
from attune.ops.spatial import apply_matrix_along_axis, make_gaussian_matrix
from attune.training.dataset import LABEL_KEY, Batch, Samples
from attune.training.inference import iterate_batches
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.training.trainer import fit_module

_SMOOTHING_MM = 12.0
# About a fifth of a brain. On the tuning seeds, focal diseases gave up to 285 and diffuse ones 545 or more.
_MAX_FOCAL_VOLUME_ML = 400


class NoPriorError(ModelError):
    """The baseline classifies no training scan of some class correctly."""


@dataclass(frozen=True)
class ClassPriors:
    # (classes, x, y, z): mean SHAP values at the feature map's resolution.
    maps: Tensor
    # (classes,): the number of scans in each mean.
    scans: Tensor


def compute_class_priors(
    baseline: Network, source: Samples, classes: Sequence[str], runtime: Runtime
) -> ClassPriors:
    """Return each class's mean SHAP map over its correctly predicted scans, in constant memory."""
    mean_brain = torch.zeros(baseline.recipe.shape, device=runtime.device)
    if baseline.encoder.needs_mean_brain:
        for batch in iterate_batches(source, runtime):
            mean_brain += batch.inputs[:, 0].sum(0) / len(source)
    explainer = DeepShap(baseline, mean_brain)
    sums = mean_brain.new_zeros(len(classes), *explainer.background.shape[2:])
    counts = mean_brain.new_zeros(len(classes))
    for batch in iterate_batches(source, runtime, "priors"):
        activations, labels = explainer.compute_activations(batch.inputs), batch.targets[LABEL_KEY].long()
        is_correct = explainer.compute_logits(activations).argmax(1) == labels
        if is_correct.any():
            sums.index_add_(
                0, labels[is_correct], explainer.compute_predicted_values(activations[is_correct])
            )
            counts += labels[is_correct].bincount(minlength=len(classes))
    if missing_classes := [repr(name) for name, count in zip(classes, counts, strict=True) if not count]:
        raise NoPriorError(
            f"The baseline predicts no training scan of {' or '.join(missing_classes)} correctly, so that class has no "
            "prior. Add epochs or scans, merge the class with another, or train with --no-priors."
        )
    sums = explainer.cell_grid.aggregate_maps(sums, baseline.encoder.stride, baseline.feature_shape[1:])
    return ClassPriors(sums / counts.view(-1, 1, 1, 1), counts)


def compute_attention_targets(maps: Tensor, cell_mm: float) -> Tensor:
    """Scale prior `maps` to attention targets in [0, ½], so that two classes can attend to the same cell.

    Smoothing includes the tissue around a lesion, which cancels a scanner's shading. Squaring suppresses
    the diffuse background that overfitting leaves in the baseline's maps.
    """
    for axis in (1, 2, 3):
        maps = apply_matrix_along_axis(
            maps, make_gaussian_matrix(maps.shape[axis], _SMOOTHING_MM / cell_mm, maps.device), axis
        )
    return (maps.clamp_min(0) / maps.max().clamp_min(1e-12)).square() / 2


def is_focal(maps: Tensor, cell_mm: float) -> bool:
    """Return whether the priors are localized. The priors of a diffuse disease are mostly noise."""
    attention = compute_attention_targets(maps, cell_mm).sum(0)
    effective_cell_count = attention.sum().square() / attention.square().sum()
    return float(effective_cell_count) * cell_mm**3 / 1000 <= _MAX_FOCAL_VOLUME_ML


def compute_similarity_loss(attention: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    """Return the mean over scans of ‖M_k − prior_k‖₂ / √cells, which does not depend on the map's size."""
    difference = (attention[torch.arange(len(labels)), labels] - targets[labels]).flatten(1)
    distance: Tensor = torch.linalg.vector_norm(difference, dim=1).mean() / difference.shape[1] ** 0.5
    return distance


def train_with_priors(
    network: Network, source: Samples, schedule: Schedule, runtime: Runtime, *, priors: Tensor, weight: float
) -> list[float]:
    """Minimize the objective of step 1 + `weight`·similarity loss of each scan's true class."""
    head = network.diagnosis
    targets = compute_attention_targets(priors.to(runtime.device), network.cell_mm)
    if not isinstance(head, AttentionHead):
        raise TypeError(f"network.diagnosis must be an AttentionHead, got {type(head).__name__}.")
    if isinstance(head, PositionalAttentionHead):
        head.initialize_attention(targets)
    source, encode = build_initial_input_pipeline(network, source, runtime)
    cross_entropy = make_diagnosis_loss(network, source)

    def compute_loss(batch: Batch) -> Tensor:
        features = encode(batch.inputs)
        attention, evidence = head.compute_maps(features)
        return (
            cross_entropy(head.compute_logits(attention, evidence), batch)
            + weight * compute_similarity_loss(attention, targets, batch.targets[LABEL_KEY].long())
            + compute_joint_auxiliary_loss(network, network.auxiliary(features), batch.targets)
        )

    return fit_module(
        network,
        network.parameters(),
        compute_loss,
        source,
        schedule,
        runtime,
        stage="train",
        objective={"prior_weight": weight, "attention_targets": targets},
        train_mode_modules=[network],
    )
