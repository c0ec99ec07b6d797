"""Detection of outlier scans and of cohort drift from image descriptors."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from attune.methods.calibration import FloatArray
from attune.ops.spatial import downsample_average
from attune.schema.results import DescriptorProfile, DriftResult

# Both thresholds are in standard deviations of the profile. The first is for a profile without `precision`.
_MAX_Z_SCORE = 7.0
DRIFT_THRESHOLD = 1.5
_MIN_DRIFT_SCANS = 10
# A profile with noise misses a similar scanner that shifts many descriptors a little. Their root mean square
# shift, times this weight, then counts as drift too.
_RMS_WEIGHT = 2.2
# A floor on each descriptor's standard deviation, so that rounding errors flag no scan.
_MIN_STD = 1e-3
# The outlier limit, in standard deviations of the log distance of held-out scans.
_OUTLIER_LIMIT = 3.0
_FOLD_COUNT = 10
# Tissue descriptors are computed on a grid of at most this size, which is about 4 mm.
_MAX_TISSUE_SHAPE = (49, 58, 49)
# The inner brain is the voxels at the center of a box of this size that lies inside the brain.
_INNER_BOX_SIZE = 5
# The lowest value of `measure_scanner_difference`: two populations differ on one scanner too.
_MIN_SCANNER_DIFFERENCE = 0.2


def compute_image_descriptors(volumes: Tensor) -> Tensor:
    """Return (N, 17) log features that depend on the scanner and only weakly on the diagnosis.

    They are the mean of each octant (shading), the roughness along each axis (blur, noise) and the second
    moment (contrast), each divided by the mean intensity. Five tissue descriptors follow, which a version 1
    profile lacks.
    """
    volumes = volumes.float()
    octant_means = downsample_average(volumes, (2, 2, 2)).flatten(1)
    roughness = [volumes.diff(dim=axis).abs_().mean((2, 3, 4)) for axis in (2, 3, 4)]
    mean_intensity = octant_means.mean(1, keepdim=True).clamp_min(1e-6)
    second_moment = volumes.square().mean((2, 3, 4))
    relative = torch.cat([octant_means, *roughness, second_moment], 1) / mean_intensity
    coarse = downsample_average(volumes, tuple(map(min, volumes.shape[2:], _MAX_TISSUE_SHAPE)))
    tissue = torch.stack([_describe_tissue(volume) for volume in coarse])
    return torch.cat([relative, tissue], 1).clamp_min(1e-6).log()


def _reduce_boxes(image: NDArray[Any], size: int, operator: np.ufunc) -> NDArray[Any]:
    """Reduce the cube of `size` voxels around each voxel. This is four times as fast as SciPy's filters."""
    padded = np.pad(image, size // 2, "symmetric")
    for axis in range(3):
        padded = reduce(operator, np.moveaxis(sliding_window_view(padded, size, axis), -1, 0))
    return padded


def _describe_tissue(volume: Tensor) -> Tensor:
    """Return the contrast (two values), level and sharpness of the inner brain, and the mask's size."""
    image = volume[0].cpu().numpy()
    is_brain = image > 0
    is_inner = _reduce_boxes(is_brain, _INNER_BOX_SIZE, np.logical_and)
    if not is_inner.any():
        return volume.new_ones(5)
    # Sorting is vectorized, and makes the selection of quantiles trivial.
    low, median, high, top = np.quantile(np.sort(image[is_inner]), [0.25, 0.5, 0.75, 0.95])
    detail = np.median(np.sort(np.abs(image - _reduce_boxes(image, 3, np.add) / 27)[is_inner]))
    spread, level = max(high - low, 1e-6), image[is_brain].mean()
    return volume.new_tensor(
        [spread / median, top / median, median / level, detail / spread, is_brain.mean()]
    )


def _fit_gaussian(descriptors: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the mean, the standard deviations and the inverse correlation matrix, shrunk for few scans."""
    scan_count, dimension = descriptors.shape
    mean, std = descriptors.mean(0), np.maximum(descriptors.std(0), _MIN_STD)
    z_scores, shrinkage = (descriptors - mean) / std, min(1, dimension / (4 * scan_count))
    correlation = (1 - shrinkage) * z_scores.T @ z_scores / scan_count + shrinkage * np.eye(dimension)
    return mean, std, np.linalg.inv(correlation)


def _compute_norms(z_scores: FloatArray, precision: FloatArray) -> NDArray[np.float64]:
    return np.asarray(np.sqrt(((z_scores @ precision) * z_scores).sum(-1).clip(min=1e-12)))


def compute_outlier_limit(log_distances: FloatArray) -> float:
    """Return the distance above which a scan is an outlier, given the log distances of ordinary scans."""
    return float(max(1, np.exp(log_distances.mean() + _OUTLIER_LIMIT * log_distances.std())))


def fit_descriptor_profile(descriptors: FloatArray, groups: NDArray[np.intp]) -> DescriptorProfile:
    """Fit a Gaussian, with an outlier limit that is cross-validated over the participants `groups`."""
    descriptors, folds = descriptors.astype(np.float64), groups % _FOLD_COUNT
    mean, std, precision = _fit_gaussian(descriptors)
    profile = DescriptorProfile(centre=mean.tolist(), spread=std.tolist(), scans=len(descriptors))
    if len(np.unique(folds)) < _FOLD_COUNT // 2:
        return profile
    log_distances = np.empty(len(descriptors))
    for fold in np.unique(folds):
        fold_mean, fold_std, fold_precision = _fit_gaussian(descriptors[folds != fold])
        z_scores = (descriptors[folds == fold] - fold_mean) / fold_std
        log_distances[folds == fold] = np.log(_compute_norms(z_scores, fold_precision))
    limit = compute_outlier_limit(log_distances)
    return profile.replace(precision=(precision / limit**2).tolist())


def _compute_z_scores(descriptors: FloatArray, profile: DescriptorProfile) -> NDArray[np.float64]:
    return np.asarray((descriptors[:, : len(profile.centre)] - profile.centre) / profile.spread)


def _compute_distances(z_scores: FloatArray, profile: DescriptorProfile) -> NDArray[np.float64]:
    """Return distances in units of the outlier limit."""
    if profile.precision is None:
        return np.asarray(np.abs(z_scores).max(-1) / _MAX_Z_SCORE)
    return _compute_norms(z_scores, np.array(profile.precision))


def compute_profile_distances(descriptors: FloatArray, profile: DescriptorProfile) -> NDArray[np.float64]:
    """Return each scan's distance from the profile's center, where 1 is the limit for an outlier."""
    return _compute_distances(_compute_z_scores(descriptors, profile), profile)


def flag_outliers(descriptors: FloatArray, profile: DescriptorProfile) -> NDArray[np.bool_]:
    """Flag the scans that are far from the profile or, in a cohort that has drifted, nearer to that cohort."""
    z_scores = _compute_z_scores(descriptors, profile)
    distances = _compute_distances(z_scores, profile)
    if not detect_drift(descriptors, profile).detected:
        return distances > 1
    return distances > _compute_distances(z_scores - np.median(z_scores, axis=0), profile).clip(max=1)


def measure_scanner_difference(descriptors: FloatArray, profile: DescriptorProfile | None) -> float:
    """Return how unlike the profile a cohort's typical scan is: 1 if it is an outlier, or with no profile."""
    if profile is None:
        return 1.0
    distance = _compute_distances(np.median(_compute_z_scores(descriptors, profile), axis=0), profile)
    return float(np.clip(distance, _MIN_SCANNER_DIFFERENCE, 1))


def detect_drift(descriptors: FloatArray, profile: DescriptorProfile) -> DriftResult:
    """Compare the largest median z-score with a limit that grows as either sample size shrinks."""
    shifts = np.median(_compute_z_scores(descriptors, profile), axis=0)
    distance = float(np.abs(shifts).max())
    if profile.has_noise:
        distance = max(distance, _RMS_WEIGHT * float(np.sqrt(np.mean(shifts**2))))
    limit = max(DRIFT_THRESHOLD, 4.5 * (1 / len(descriptors) + 1 / profile.scans) ** 0.5)
    return DriftResult(
        detected=len(descriptors) >= _MIN_DRIFT_SCANS and distance > limit, distance=distance, limit=limit
    )
