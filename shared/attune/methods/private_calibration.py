"""A differentially private counterpart of the score offset that step 4 fits to each scanner without labels.

One noisy sum releases the empirical characteristic function of each scanner's scores, the mean of exp(i ω·score),
at a few frequencies ω. Its terms have a constant norm, so no score is clipped however far a scanner shifts it.
Under the model and the priors of `attune.methods.site_posterior` its expectation has a closed form, which gives
the posterior mean of the offset by importance sampling.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from attune.methods import site_posterior
from attune.methods.calibration import FloatArray, compute_contrasts
from attune.privacy.mechanism import add_gaussian_noise, clip_and_sum
from attune.schema.manifest import Manifest
from attune.training.dataset import RowIndices

# In radians for one within-class standard deviation, along the direction of each class.
_FREQUENCIES = (0.5, 1.0, 1.5)
# The weight of the participant count beside the terms of norm 1.
_COUNT_WEIGHT = 0.7
_DRAW_COUNT = 4096


def _draw_prior(
    class_means: FloatArray,
    frequencies: FloatArray,
    prevalence: tuple[float, float] | None,
    control_index: int,
) -> tuple[FloatArray, FloatArray, NDArray[np.complex128]]:
    """Return draws of the offset and the gain, and each draw's characteristic function at `frequencies`."""
    class_count, dimension = class_means.shape
    uniform = site_posterior.draw_uniform(_DRAW_COUNT, class_count + 2 + dimension)
    fractions = site_posterior.draw_class_fractions(uniform[:, :class_count], prevalence, control_index)
    normal = special.ndtri(uniform[:, class_count : class_count + 2])
    gains = np.exp(site_posterior.LOG_GAIN_MEAN + site_posterior.LOG_GAIN_STD * normal[:, :1])
    noise = np.exp(site_posterior.LOG_NOISE_STD * normal[:, 1:])
    offsets = site_posterior.OFFSET_SCALE * special.stdtrit(
        site_posterior.OFFSET_DEGREES, uniform[:, -dimension:]
    )
    mixture = sum(
        fractions[:, [index]] * np.exp(1j * (offsets + gains * mean) @ frequencies.T)
        for index, mean in enumerate(class_means)
    )
    return offsets, gains, mixture * np.exp(-(noise**2) * (frequencies**2).sum(1) / 2)


def _release_characteristic_functions(
    phases: FloatArray, groups: RowIndices, scanner_indices: RowIndices, noise_multiplier: float
) -> tuple[FloatArray, NDArray[np.complex128], float]:
    """Return each scanner's noisy count and noisy sums of exp(i `phases`), and the noise's standard deviation."""
    terms = np.column_stack([np.full(len(phases), _COUNT_WEIGHT), np.cos(phases), np.sin(phases)])
    max_norm = float(np.hypot(_COUNT_WEIGHT, phases.shape[1] ** 0.5))
    # Each scanner has its own block of one vector, so a participant on two scanners is clipped once.
    contributions = np.eye(scanner_indices.max() + 1)[scanner_indices, :, None] * terms[:, None]
    noise_std = max_norm * noise_multiplier
    sums = add_gaussian_noise(
        clip_and_sum(contributions.reshape(len(terms), -1), groups, max_norm), noise_std
    )
    sums = sums.reshape(-1, terms.shape[1])
    cosines, sines = np.hsplit(sums[:, 1:], 2)
    return (sums[:, 0] / _COUNT_WEIGHT).clip(min=1), cosines + 1j * sines, noise_std


def fit_private_offsets(
    logits: FloatArray,
    groups: RowIndices,
    scanner_indices: RowIndices,
    manifest: Manifest,
    noise_multiplier: float,
    prevalence: tuple[float, float] | None = None,
) -> NDArray[np.float64]:
    """Return the (scans, classes) offset to subtract from `logits`. It is the same within a scanner.

    Args:
        logits: The uncalibrated logits of at least one scan. A row must depend on no other participant.
        groups: The participant of each scan.
        scanner_indices: The scanner of each scan, from that scan's own metadata.
        manifest: An adapted model's. Only the results of step 3 are read.
        noise_multiplier: All scanners together cost one Gaussian release with this multiplier.
        prevalence: The (low, high) fraction of patients, if the operator states it.
    """
    assert manifest.scores
    assert manifest.source_calibration
    root = np.linalg.cholesky(manifest.scores.covariance)
    source_means = np.linalg.solve(root, np.transpose(manifest.scores.means)).T
    center = source_means.mean(0)
    scores, class_means = np.linalg.solve(root, compute_contrasts(logits).T).T - center, source_means - center
    # Two classes lie in opposite directions, which carry the same information.
    directions = class_means[:1] if len(class_means) == 2 else class_means
    directions = directions / (np.linalg.norm(directions, axis=1, keepdims=True) + 1e-9)
    frequencies = np.concatenate([frequency * directions for frequency in _FREQUENCIES])
    counts, sums, noise_std = _release_characteristic_functions(
        scores @ frequencies.T, groups, scanner_indices, noise_multiplier
    )

    control_index = manifest.classes.index(manifest.control_class or manifest.classes[0])
    offsets, gains, expected = _draw_prior(class_means, frequencies, prevalence, control_index)
    logit_offsets = (offsets + (1 - gains) * center) @ root.T @ linalg.helmert(len(class_means))
    logit_offsets += gains * np.array(manifest.source_calibration.offset)
    posterior_means, power = [], np.abs(expected) ** 2
    for count, observed in zip(counts, sums / counts[:, None], strict=True):
        sampling_variance = (1 - power) / (2 * min(count, site_posterior.MAX_EFFECTIVE_PARTICIPANTS))
        variance = sampling_variance + (noise_std / count) ** 2 * (1 + power)
        log_likelihood = -(np.abs(observed - expected) ** 2 / (2 * variance) + np.log(variance)).sum(1)
        posterior_means.append(special.softmax(log_likelihood) @ logit_offsets)
    return np.array(posterior_means)[scanner_indices]
