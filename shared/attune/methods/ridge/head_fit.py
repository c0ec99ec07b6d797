"""The fit of both linear heads of a `morphometry` network to a labeled cohort."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import linalg
from torch import Tensor

from attune.cohort.splits import assign_folds
from attune.methods.calibration import fit_score_model
from attune.methods.harmonization.reference_model import encode_covariates
from attune.methods.ridge.scanner_randomization import randomize_scanner
from attune.methods.ridge.solver import Penalties, solve_ridge
from attune.methods.target_encoding import encode_design
from attune.models.backbones.morphometry import (
    BALANCED_WEIGHTS,
    GEOMETRIC_WEIGHTS,
    MorphometryEncoder,
    compute_feature_gains,
)
from attune.models.heads import LinearHead
from attune.models.network import Network
from attune.ops.spatial import gather_values
from attune.training.dataset import RowIndices, Samples
from attune.training.inference import map_batches
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule

RANDOMIZED_SCAN_COUNT = 200
_MAX_RANDOMIZATIONS_PER_SCAN = 4
# Larger cohorts are fitted in shards whose weights are averaged, so time is linear and memory constant.
_MAX_SHARD_SCANS = 1000
# Left-right differences get half the weight of left-right means: (1 − 2 · 0.25) against 1.
_MIRROR_WEIGHT = 0.25
# A site can remove the offset of a classifier's scores without labels, but not that of a regression model. So
# regression gives up some precision for a smaller offset.
_CLASSIFICATION_SETTINGS = BALANCED_WEIGHTS, Penalties(ridge=0.4, nuisance=10)
_REGRESSION_SETTINGS = GEOMETRIC_WEIGHTS, Penalties(ridge=0.1, nuisance=30)


@dataclass(frozen=True)
class HeadFit:
    """The (outputs, features) weights and the biases of the diagnosis logits, then of the auxiliary outputs.

    `held_out_outputs` has each scan's outputs from a fit without its participant.
    """

    weight: Tensor
    bias: Tensor
    held_out_outputs: NDArray[np.float32]


class _FeatureSpace:
    """The encoder's nonzero features, mixed with their mirror image."""

    def __init__(self, encoder: MorphometryEncoder) -> None:
        self.encoder = encoder
        self._mask = encoder.feature_scale > 0
        self._indices = self._mask.flatten().nonzero()[:, 0]
        self.dimension = len(self._indices)

    def _mix_sides(self, maps: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
        return select(maps).lerp(select(self.encoder.mirror_features(maps)), _MIRROR_WEIGHT)

    def encode_cells(self, cells: Tensor) -> Tensor:
        maps = self.encoder.forward_blocks(self.encoder.compute_features(cells))
        return self._mix_sides(maps, lambda side: gather_values(side.flatten(1), self._indices))

    def encode_volumes(self, volumes: Tensor, indices: RowIndices) -> Tensor:
        return self.encode_cells(self.encoder.pool_volumes(volumes))

    def expand_weight(self, weight: Tensor) -> Tensor:
        """Return the weights on the encoder's output that equal `weight` here. The mixing is symmetric."""
        maps = weight.new_zeros(len(weight), *self._mask.shape)
        maps[:, self._mask] = weight
        return self._mix_sides(maps, self._mask.mul).flatten(1)


def _stack_outputs(
    function: Callable[[Tensor, RowIndices], Tensor],
    samples: Samples,
    outputs: Tensor,
    runtime: Runtime,
    stage: str,
) -> Tensor:
    """Fill `outputs` with the rows that `function` returns for each batch of `samples`."""
    with map_batches(function, samples, runtime, stage, parallel=True) as results:
        for index, row in enumerate(chain.from_iterable(results)):
            outputs[index] = row
    return outputs


def _compute_scanner_effects(space: _FeatureSpace, samples: Samples, count: int, runtime: Runtime) -> Tensor:
    """Return (count, features): how the features of scans change under random changes of scanner."""
    rows, repeats = np.unique(
        np.linspace(0, len(samples), count, endpoint=False).astype(np.intp), return_counts=True
    )

    def compute_effects(volumes: Tensor, indices: RowIndices) -> Tensor:
        cells, variants = space.encoder.pool_volumes(volumes), []
        for original, volume, repeat_count in zip(cells, volumes, repeats[indices], strict=True):
            # Seeding by content gives a scan the same changes in every fit, so its registrations are cached.
            seed = zlib.crc32(volume.numpy(force=True).tobytes())
            variants += [
                randomize_scanner(original, space.encoder.cell_mm, seed + k) for k in range(repeat_count)
            ]
        originals = np.repeat(range(len(cells)), repeats[indices]).tolist()
        return space.encode_cells(torch.stack(variants)) - space.encode_cells(cells)[originals]

    effects = torch.empty(count, space.dimension, device=runtime.device)
    return _stack_outputs(compute_effects, samples[rows], effects, runtime, "randomize scanners")


def _fit_discriminant(scores: NDArray[np.float32], labels: NDArray[np.intp]) -> tuple[Tensor, Tensor]:
    """Return the affine map from held-out class scores to the logits of linear discriminant analysis.

    Regression on class indicators alone rarely predicts a class that lies between two others.
    """
    model, contrasts = fit_score_model(scores, labels), linalg.helmert(scores.shape[1])
    center = np.mean(model.means, axis=0)
    # Without signal, leaving a participant out moves its score away from its class. Keeping only the
    # positive part of the response to the class stops the map from inverting that artifact.
    response = contrasts @ (model.means - center)
    eigenvalues, vectors = np.linalg.eigh((response + response.T) / 2)
    means = contrasts.T @ (vectors * eigenvalues.clip(min=1e-3)) @ vectors.T
    directions = np.linalg.solve(model.covariance, means.T).T
    bias = -(directions * (center + means / 2)).sum(1)
    return torch.tensor(directions @ contrasts).float(), torch.tensor(bias - bias.mean()).float()


def _fit_line(scores: NDArray[np.float32], values: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
    """Return the affine map from held-out regression outputs to `values`, which undoes the ridge's shrinkage."""
    slope = np.polyfit(scores[:, 0], values[:, 0], 1)[0].clip(min=1e-3)
    return torch.tensor([[slope]]).float(), torch.tensor(values.mean(0) - slope * scores.mean(0)).float()


@torch.no_grad()
def fit_linear_heads(
    network: Network,
    samples: Samples,
    runtime: Runtime,
    *,
    stage: str,
    randomized_scan_count: int = RANDOMIZED_SCAN_COUNT,
) -> HeadFit:
    """Fit both heads to labeled `samples` by ridge regression. `network` does not change."""
    assert isinstance(network.encoder, MorphometryEncoder)
    space, class_count, labels = _FeatureSpace(network.encoder), network.class_count, samples.labels
    covariates = encode_covariates(samples, network.tasks)
    known_means = np.nansum(covariates, 0) / np.isfinite(covariates).sum(0).clip(min=1)
    design = encode_design(samples, class_count)[:, -class_count:]
    targets = np.hstack([design, np.where(np.isnan(covariates), known_means, covariates)])
    class_weights = len(labels) / class_count / np.bincount(labels, minlength=class_count).clip(min=1)

    channel_weights, penalties = _CLASSIFICATION_SETTINGS if class_count > 1 else _REGRESSION_SETTINGS
    effect_count = min(randomized_scan_count, _MAX_RANDOMIZATIONS_PER_SCAN * len(samples))
    effects = _compute_scanner_effects(space, samples, effect_count, runtime)
    shard_count = math.ceil(len(samples) / _MAX_SHARD_SCANS)
    shards = assign_folds(list(map(str, samples.groups)), labels.tolist(), shard_count, seed=0)
    weight, bias = torch.zeros(targets.shape[1], space.dimension), torch.zeros(targets.shape[1])
    held_out = torch.empty(targets.shape)
    shard_buffer = torch.empty(np.bincount(shards).max(), space.dimension, device=runtime.device)
    for shard in range(shard_count):
        rows = np.flatnonzero(shards == shard)
        features = _stack_outputs(
            space.encode_volumes, samples[rows], shard_buffer[: len(rows)], runtime, stage
        )
        shard_targets = torch.tensor(targets[rows], device=runtime.device)
        sample_weights = torch.tensor(class_weights[labels[rows]], device=runtime.device)
        gains = compute_feature_gains(features, channel_weights)
        fit = solve_ridge(
            features.mul_(gains),
            shard_targets,
            sample_weights,
            samples.groups[rows],
            effects * gains,
            penalties,
        )
        weight += (fit.weight * gains).cpu() / shard_count
        bias += fit.bias.cpu() / shard_count
        held_out[rows] = fit.held_out_outputs.cpu()

    scores = held_out[:, :class_count].numpy()
    transform, offset = _fit_discriminant(scores, labels) if class_count > 1 else _fit_line(scores, design)
    weight[:class_count] = transform @ weight[:class_count]
    bias[:class_count] = transform @ bias[:class_count] + offset
    held_out[:, :class_count] = held_out[:, :class_count] @ transform.T + offset
    return HeadFit(space.expand_weight(weight.to(runtime.device)).cpu(), bias, held_out.numpy())


def load_diagnosis_head(network: Network, fit: HeadFit) -> None:
    assert isinstance(network.diagnosis, LinearHead)
    network.diagnosis.set_coefficients(fit.weight[: network.class_count], fit.bias[: network.class_count])


def train_by_ridge(
    network: Network,
    source: Samples,
    schedule: Schedule,
    runtime: Runtime,
    *,
    randomized_scan_count: int = RANDOMIZED_SCAN_COUNT,
) -> None:
    """Step 1 for the `morphometry` preset. The fit has a closed form, so `schedule` is not used."""
    with torch.no_grad():
        network.encoder.fit_input_statistics(())
    fit = fit_linear_heads(
        network, source, runtime, stage="train", randomized_scan_count=randomized_scan_count
    )
    load_diagnosis_head(network, fit)
    if network.tasks:
        assert isinstance(network.auxiliary, LinearHead)
        network.auxiliary.set_coefficients(fit.weight[network.class_count :], fit.bias[network.class_count :])
