"""Estimation of a cohort's class fractions from its mean image, independently of the scanner.

A classifier's mean score also shifts with the scanner. The estimator is therefore a ridge regression that
is penalized to be invariant, to first order, to every transform that the scanner correction can apply.
"""

import numpy as np
import torch
from torch import Tensor

from attune.models.scanner_correction import KNOTS, ScannerCorrection, get_prior_deviations
from attune.ops.spatial import apply_matrix_along_axis, evaluate_cosine_field
from attune.training.dataset import RowIndices

_RIDGE = 0.05
# The weight of each scanner effect in the regression, relative to one scan.
_NUISANCE_PENALTY = 50.0
# Shrinkage is optimal for a site of this size whose class fractions deviate from the source's by this much.
_TYPICAL_SITE_PARTICIPANTS = 40
_CLASS_FRACTION_STD = 0.4


def compute_scanner_effects(scanner: ScannerCorrection, mean: Tensor, brain_mask: Tensor) -> Tensor:
    """Return (effects, voxels): the change in `mean` for one prior standard deviation of each parameter."""
    prior_stds = get_prior_deviations(mean.device)
    is_free = prior_stds["shading"].flatten() > 0
    unit_vectors = torch.eye(len(is_free), device=mean.device)[is_free].view(-1, *prior_stds["shading"].shape)
    cosines = evaluate_cosine_field(unit_vectors, mean.shape)[:, brain_mask]
    gradients = torch.gradient(
        mean, spacing=[mm / size for mm, size in zip(scanner.extent_mm, mean.shape, strict=True)]
    )
    fields = [(prior_stds["shading"], mean), *((prior_stds["distortion"], image) for image in gradients)]
    effects = [cosines * std.flatten()[is_free, None] * image[brain_mask] for std, image in fields]
    hinges = [(mean - knot * mean[brain_mask].mean()).relu() for knot in KNOTS]
    effects += [prior_stds["contrast"] * hinge[None, brain_mask] for hinge in hinges]
    details = [
        apply_matrix_along_axis(mean, scanner.make_high_pass_matrix(size, axis), axis)
        for axis, size in enumerate(mean.shape)
    ]
    effects += [prior_stds["sharpening"] * detail[None, brain_mask] for detail in details]
    return torch.cat(effects)


def fit_prevalence_weights(scans: Tensor, one_hot: Tensor, effects: Tensor, folds: RowIndices) -> Tensor:
    """Return (classes, voxels) weights that map a change in the mean scan to a change in class fractions.

    `scans` (n, voxels) and `one_hot` (n, classes) are centered. `folds` assigns whole participants to folds.
    """
    gram, cross = (scans @ scans.T).double(), (effects @ scans.T).double()
    ridge = _RIDGE * gram.diagonal().mean() + 1e-9
    nuisance_gram = _add_ridge((effects @ effects.T).double(), ridge / _NUISANCE_PENALTY)
    nuisance_coefficients = torch.linalg.solve(nuisance_gram, cross)
    kernel, targets = _add_ridge(gram - cross.T @ nuisance_coefficients, ridge), one_hot.double()

    # Cross-validation measures the ridge's shrinkage, which is then inverted.
    predictions = torch.zeros_like(targets)
    for fold in np.unique(folds):
        test = torch.tensor(folds == fold, device=targets.device)
        coefficients = torch.linalg.solve(kernel[~test][:, ~test], targets[~test])
        predictions[test] = kernel[test][:, ~test] @ coefficients
    response = torch.linalg.pinv(targets, rtol=1e-5) @ predictions
    residual = predictions - targets @ response
    noise = residual.T @ residual / len(targets) / (_TYPICAL_SITE_PARTICIPANTS * _CLASS_FRACTION_STD**2)
    inverse_response = torch.linalg.pinv(response.T @ response + noise, rtol=1e-6) @ response.T

    dual = torch.linalg.solve(kernel, targets) @ inverse_response
    return torch.sub(dual.T.float() @ scans, (nuisance_coefficients @ dual).T.float() @ effects)


def _add_ridge(matrix: Tensor, ridge: Tensor) -> Tensor:
    return matrix + ridge * torch.eye(len(matrix), device=matrix.device)
