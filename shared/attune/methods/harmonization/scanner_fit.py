"""Estimation of a site's scanner correction, independently of the site's case mix.

The site's mean image differs from the source's by its scanner, its covariates (age and sex) and its
fraction of patients. Matching statistics, as AdaBN and ComBat do, removes all three, including the disease
signal. Here the covariates are known, the case mix is estimated separately, and the correction is fitted
to the residual.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attune.methods.harmonization.reference_model import ReferenceModel
from attune.models.scanner_correction import ScannerCorrection, get_prior_deviations
from attune.ops.spatial import downsample_average
from attune.progress import ProgressEvent
from attune.training.dataset import Samples
from attune.training.inference import iterate_batches
from attune.training.runtime import Runtime

# L-BFGS iterations in each pass. The case mix is estimated again between passes.
_PASS_ITERATIONS = (12, 12, 25)
# Neighboring voxels are correlated, so this volume, in mm³, counts as one independent observation.
_OBSERVATION_MM3 = 4000.0


@dataclass(frozen=True)
class _SiteMeans:
    """The site's mean image (1, 1, ...) and mean hinge images (knots, ...), after multiplying by `gain`."""

    image: Tensor
    hinges: Tensor
    gain: Tensor


def fit_scanner_correction(
    scanner: ScannerCorrection,
    reference: ReferenceModel,
    site: Samples,
    participant_count: int,
    runtime: Runtime,
    *,
    estimate_case_mix: bool = True,
) -> None:
    """Set the parameters of `scanner` to their maximum a posteriori estimate."""
    mask = reference.brain_mask
    target = expected_mean = reference.predict_mean(site)[mask]
    scanner.unit.copy_(reference.mean[mask].mean())
    effective_participant_count = 1 / (1 / participant_count + 1 / reference.participants)
    voxel_mm3 = math.prod(scanner.extent_mm) / mask.numel()
    weight = reference.precision[mask] * effective_participant_count * min(1.0, voxel_mm3 / _OBSERVATION_MM3)
    prior_stds = get_prior_deviations(expected_mean.device)
    standardized = {name: torch.zeros_like(getattr(scanner, name), requires_grad=True) for name in prior_stds}

    def compute_corrected_mean() -> Tensor:
        """Return the site's corrected mean image at the voxels of `mask`."""
        for name, std in prior_stds.items():
            setattr(scanner, name, std * standardized[name])
        contrast_corrected = means.image + torch.tensordot(scanner.contrast, means.hinges, 1)
        shading_corrected = contrast_corrected * scanner.compute_gain(mask.shape) / means.gain
        return scanner.restore_geometry(shading_corrected, scanner.compute_sampling_grid(mask.shape)[mask])[
            0, 0
        ]

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = (weight * (compute_corrected_mean() - target).square()).sum()
        loss = loss + sum(value.square().sum() for value in standardized.values())
        loss.backward()
        return loss.detach()

    for pass_index, iterations in enumerate(_PASS_ITERATIONS):
        runtime.progress(ProgressEvent("fit scanner", pass_index, len(_PASS_ITERATIONS)))
        # The contrast curve is nonlinear, so the means are recomputed after the first shading estimate.
        if pass_index < 2:
            means = _compute_site_means(scanner, site, mask.shape, runtime)
        if pass_index and estimate_case_mix:
            target = reference.adjust_case_mix(expected_mean, compute_corrected_mean().detach())
        optimizer = torch.optim.LBFGS(
            standardized.values(), max_iter=iterations, line_search_fn="strong_wolfe"
        )
        optimizer.step(compute_loss)
        with torch.no_grad():
            # The last point of the line search need not be the optimum, so write the optimum to `scanner`.
            compute_corrected_mean()
    scanner.fitted.fill_(1)
    runtime.progress(ProgressEvent("fit scanner", len(_PASS_ITERATIONS), len(_PASS_ITERATIONS)))


def _compute_site_means(
    scanner: ScannerCorrection, site: Samples, shape: torch.Size, runtime: Runtime
) -> _SiteMeans:
    grid, knots = torch.Size(site.shape), scanner.get_knots()
    gain, sums = scanner.compute_gain(grid), torch.zeros(1 + len(knots), *grid, device=runtime.device)
    for batch in iterate_batches(site, runtime):
        for volume in batch.inputs[:, 0] * gain:
            sums[0] += volume
            for total, knot in zip(sums[1:], knots, strict=True):
                total += (volume - knot).relu_()
    means = downsample_average(sums[None], shape) / len(site)
    return _SiteMeans(means[:, :1], means[0, 1:], scanner.compute_gain(shape))
