"""A voxel-wise linear model that predicts the source's mean image for given covariates and case mix."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from attune.bundle.serialization import Weights
from attune.cohort.splits import assign_folds
from attune.methods.harmonization.case_mix import compute_scanner_effects, fit_prevalence_weights
from attune.methods.target_encoding import encode_design
from attune.models.network import load_weights
from attune.models.scanner_correction import ScannerCorrection
from attune.ops.spatial import downsample_average
from attune.schema.manifest import Manifest, Task
from attune.schema.recipe import Recipe
from attune.training.dataset import RowIndices, Samples
from attune.training.inference import iterate_batches, run_inference
from attune.training.runtime import Runtime

# Scanners are compared at this voxel size, or the model's if that is larger.
_VOXEL_MM = 4.0
# The case-mix regression holds its scans in memory, and gains little from more.
_MAX_CASE_MIX_SCANS = 600


def get_reference_shape(recipe: Recipe) -> tuple[int, int, int]:
    return recipe.replace(voxel_size=max(_VOXEL_MM, recipe.voxel_size)).shape


def encode_covariates(samples: Samples, tasks: Sequence[Task]) -> NDArray[np.float64]:
    """Return a (scans, columns) design matrix: numbers standardized, levels one-hot, NaN where unknown."""
    columns: list[NDArray[np.floating]] = []
    for task in tasks:
        values = samples.targets.get(task.name, np.full(len(samples), np.nan))
        if task.levels:
            columns += [
                np.where(np.isnan(values), np.nan, values == level) for level in range(len(task.levels))
            ]
        else:
            columns.append((values - task.mean) / task.scale)
    return np.array(columns, dtype=np.float64).reshape(-1, len(samples)).T


class ReferenceModel(nn.Module):
    """A linear model of each source voxel. The design's columns are the classes, then the covariates.

    With a `class_count` of 0, the standardized regression target replaces the classes. The buffer names are
    tensor names in the bundle.

    Attributes:
        mean: The mean image.
        variance: The variance of each voxel.
        effects: The regression coefficients, one image for each column.
        reader: The weights from `fit_prevalence_weights`, one image for each class.
        centre: The mean of each column.
        participants: The number of source participants.
    """

    mean: Tensor
    variance: Tensor
    effects: Tensor
    reader: Tensor
    centre: Tensor
    participants: Tensor

    def __init__(self, recipe: Recipe, class_count: int, tasks: Sequence[Task]) -> None:
        super().__init__()
        self.recipe = recipe
        self.is_regression = class_count == 0
        self.class_count = class_count = class_count or 1
        self.tasks = tuple(tasks)
        shape, column_count = get_reference_shape(recipe), class_count + sum(task.width for task in tasks)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("effects", torch.zeros(column_count, *shape))
        self.register_buffer("reader", torch.zeros(class_count, *shape))
        self.register_buffer("centre", torch.zeros(column_count))
        self.register_buffer("participants", torch.ones(()))

    @property
    def brain_mask(self) -> Tensor:
        return self.mean > self.mean.max() / 10

    @property
    def precision(self) -> Tensor:
        """The inverse variance inside the brain mask, with a floor so that no voxel dominates."""
        return self.brain_mask / (self.variance + self.variance[self.brain_mask].median() + 1e-8)

    def fit(self, source: Samples, groups: Sequence[str], runtime: Runtime) -> None:
        """Fit every buffer to the labeled `source`. `groups` holds each scan's participant."""
        design = self.fit_linear_model(source, runtime)
        self.participants.fill_(len(set(groups)))
        rows = np.sort(np.random.default_rng(0).permutation(len(source))[:_MAX_CASE_MIX_SCANS])
        folds = assign_folds(groups, source.labels.tolist(), 10, seed=0)
        self._fit_case_mix_estimator(
            source[rows], torch.tensor(design[rows]).to(self.mean), folds[rows], runtime
        )

    def fit_linear_model(self, source: Samples, runtime: Runtime) -> NDArray[np.float64]:
        """Fit `mean`, `variance`, `effects` and `centre` in one pass, and return the centered design matrix."""
        labels = encode_design(source, self.class_count)[:, -self.class_count :]
        design = np.hstack([labels, encode_covariates(source, self.tasks)])
        column_means = np.nansum(design, 0) / np.maximum(1, (~np.isnan(design)).sum(0))
        design = np.nan_to_num(design - column_means)
        pseudo_inverse = np.linalg.pinv(design, rcond=1e-6)
        weights = torch.tensor(np.vstack([np.full(len(source), 1 / len(source)), pseudo_inverse])).to(
            self.mean
        )
        sums = torch.zeros(len(weights), *self.mean.shape).to(self.mean)
        squares, offset = torch.zeros_like(self.mean), 0
        for batch in iterate_batches(source, runtime):
            volumes = downsample_average(batch.inputs, self.mean.shape)[:, 0]
            sums += torch.tensordot(weights[:, offset : offset + len(volumes)], volumes, 1)
            squares += volumes.square().sum(0)
            offset += len(volumes)
        self.mean.copy_(sums[0])
        self.variance.copy_((squares / len(source) - self.mean.square()).clamp_min(0))
        self.effects.copy_(sums[1:])
        self.centre.copy_(torch.tensor(column_means))
        return np.asarray(design)

    def _fit_case_mix_estimator(
        self, source: Samples, design: Tensor, folds: RowIndices, runtime: Runtime
    ) -> None:
        mask, class_count = self.brain_mask, self.class_count
        scale = self.precision[mask].sqrt()
        voxels = run_inference(
            lambda volumes: downsample_average(volumes, mask.shape)[:, 0, mask], source, runtime
        )
        scans = torch.from_numpy(voxels).to(self.mean)
        scans -= self.mean[mask] + design[:, class_count:] @ self.effects[class_count:, mask]
        effects = compute_scanner_effects(ScannerCorrection(self.recipe), self.mean, mask)
        self.reader[:, mask] = scale * fit_prevalence_weights(
            scans * scale, design[:, :class_count], effects * scale, folds
        )

    def adjust_case_mix(self, expected_mean: Tensor, observed_mean: Tensor) -> Tensor:
        """Shift `expected_mean` to the class fractions of `observed_mean`. Both are vectors of mask voxels."""
        source_fractions, mask = self.centre[: self.class_count], self.brain_mask
        change = self.reader[:, mask] @ (observed_mean - expected_mean)
        if not self.is_regression:
            fractions = (source_fractions + change).clamp_min(1e-6)
            change = fractions / fractions.sum() - source_fractions
        return expected_mean.add(change @ self.effects[: self.class_count, mask])

    def predict_mean(self, site: Samples) -> Tensor:
        """Return the expected mean image at the covariates of `site` and the source's case mix."""
        covariates = torch.tensor(encode_covariates(site, self.tasks)).to(self.mean)
        shift = (covariates - self.centre[self.class_count :]).nan_to_num().mean(0)
        return self.mean.add(torch.tensordot(shift, self.effects[self.class_count :], 1))


def restore_reference_model(manifest: Manifest, tensors: Weights) -> ReferenceModel:
    reference = ReferenceModel(manifest.recipe, len(manifest.classes), manifest.tasks)
    load_weights(reference, tensors)
    return reference
