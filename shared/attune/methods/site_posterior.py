"""Label-free inference of how a site's scores differ from the source's.

In units of the source's within-class spread, a site's score for class k is `offset + gain · μₖ + noise · ε`.
The class fractions are unknown too. Where the classes overlap, a shifted scanner and class imbalance look
alike, so decisions average over the posterior instead of taking its mode.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg, special

from attune.methods.calibration import FloatArray, compute_contrasts
from attune.schema.results import AccuracyEstimate, Calibration, ScoreModel

# Priors for a different scanner, as measured between real cohorts. The offset has Student's t distribution.
OFFSET_SCALE, OFFSET_DEGREES = 0.6, 4
LOG_GAIN_MEAN, LOG_GAIN_STD = -0.3, 0.25
LOG_NOISE_STD = 0.2
# Scores are only roughly Gaussian, so no site counts as more participants than this.
MAX_EFFECTIVE_PARTICIPANTS = 60
_MAX_SCORES = 400
_DRAW_COUNT = 4096
# The offset is proposed around the value that explains the site's mean, this many standard errors wide.
_PROPOSAL_WIDTH = 1.3
_ACCURACY_DRAW_COUNT, _SIMULATED_SCANS_PER_CLASS = 512, 512
_INTERVAL = (0.05, 0.95)


def draw_uniform(count: int, dimension: int) -> FloatArray:
    """Return scrambled Sobol points. Importing `scipy.stats` for them would take a sixth of `attune adapt`."""
    engine = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=0)
    return engine.draw(count, dtype=torch.float64).numpy().clip(1e-9, 1 - 1e-9)


@dataclass(frozen=True)
class SitePosterior:
    """Weighted draws of the site's parameters.

    Attributes:
        weights: (draws,), with sum 1.
        class_means: (draws, classes, classes − 1) whitened score means.
        noise: (draws,) within-class standard deviations.
        source_means: (classes, classes − 1) the source's whitened means.
        to_logits: (classes − 1, classes) the linear map from whitened scores to centered logits.
        majority_fraction: The expected fraction of the site in its largest class.
        patient_fraction: The expected fraction of the site outside the control class.
        misfit: The log-likelihood in nats that a site's score loses against a source score; near 0 if alike.
    """

    weights: FloatArray
    class_means: FloatArray
    noise: FloatArray
    source_means: FloatArray
    to_logits: FloatArray
    majority_fraction: float
    patient_fraction: float
    misfit: float

    def adjust_calibration(self, calibration: Calibration) -> Calibration:
        """Return the source's `calibration`, corrected for the expected offset, gain and noise."""
        means = np.tensordot(self.weights, self.class_means, 1)
        offset_errors = self.class_means.mean(1) - means.mean(0)
        variance = self.weights @ (self.noise**2 + (offset_errors**2).mean(1))
        source_center = self.source_means.mean(0)
        gain = np.linalg.norm(means - means.mean(0)) / (
            np.linalg.norm(self.source_means - source_center) + 1e-9
        )
        offset = (means.mean(0) - gain * source_center) @ self.to_logits + gain * np.array(calibration.offset)
        temperature = calibration.temperature * variance / max(float(gain), 1e-3)
        return Calibration(temperature=float(temperature), offset=offset.tolist())

    def estimate_accuracy(self, calibration: Calibration) -> AccuracyEstimate:
        """Return the balanced accuracy of decisions made with `calibration`, and its 90% credible interval."""
        quantiles = (np.arange(_ACCURACY_DRAW_COUNT) + 0.5) / _ACCURACY_DRAW_COUNT
        draws = np.searchsorted(np.cumsum(self.weights), quantiles)
        errors = special.ndtri(draw_uniform(_SIMULATED_SCANS_PER_CLASS, len(self.to_logits)))
        accuracies = []
        for draw in draws:
            scores = self.class_means[draw][:, None] + self.noise[draw] * errors
            predicted = (scores @ self.to_logits - calibration.offset).argmax(2)
            accuracies.append(np.mean(predicted == np.arange(len(predicted))[:, None]))
        low, high = np.quantile(accuracies, _INTERVAL).tolist()
        return AccuracyEstimate(value=float(np.mean(accuracies)), low=low, high=high)


def draw_class_fractions(
    uniform: FloatArray, prevalence: tuple[float, float] | None, control_index: int
) -> FloatArray:
    """Return (draws, classes) fractions: uniform, or with the patients' total uniform in `prevalence`."""
    fractions = -np.log(uniform)
    if prevalence is None:
        return np.asarray(fractions / fractions.sum(1, keepdims=True))
    low, high = np.clip(prevalence, 0.005, 0.995)
    patient_fraction = low + (high - low) * uniform[:, control_index]
    fractions[:, control_index] = 0
    fractions *= (patient_fraction / fractions.sum(1))[:, None]
    fractions[:, control_index] = 1 - patient_fraction
    return np.asarray(fractions)


def infer_site_posterior(
    logits: FloatArray,
    source: ScoreModel,
    *,
    participant_count: int,
    scanner_difference: float = 1.0,
    prevalence: tuple[float, float] | None = None,
    control_index: int = 0,
) -> SitePosterior:
    """Sample the posterior by importance sampling. The result is deterministic.

    Args:
        logits: The (scans, classes) logits of the site's unlabeled scans.
        source: The distribution of the logits of held-out source scans.
        participant_count: The number of participants at the site.
        scanner_difference: From 0 for the source's scanner to 1 for a clearly different one. It scales the
            prior of the offset and of the gain.
        prevalence: The (low, high) fraction of patients, if the operator states it.
        control_index: The class that `prevalence` does not count.
    """
    root = np.linalg.cholesky(source.covariance)
    scores = np.linalg.solve(root, compute_contrasts(logits).T).T
    source_means = np.linalg.solve(root, np.transpose(source.means)).T
    class_count, dimension = source_means.shape
    center = source_means.mean(0)
    evidence = min(participant_count, MAX_EFFECTIVE_PARTICIPANTS)

    uniform = draw_uniform(_DRAW_COUNT, class_count + 2 + dimension)
    fractions = draw_class_fractions(uniform[:, :class_count], prevalence, control_index)
    normal = special.ndtri(uniform[:, class_count:])
    gain = np.exp(LOG_GAIN_MEAN * scanner_difference + LOG_GAIN_STD * normal[:, 0])
    noise, proposal = np.exp(LOG_NOISE_STD * normal[:, 1]), normal[:, 2:]
    class_shifts = gain[:, None, None] * (source_means - center)
    offset = scores.mean(0) - center - np.einsum("dk,dkc->dc", fractions, class_shifts)
    offset += _PROPOSAL_WIDTH * scores.std(0) / np.sqrt(evidence) * proposal
    class_means = (center + offset)[:, None] + class_shifts

    # An even sample of the sorted scores represents a large site.
    scores = scores[np.argsort(scores[:, 0])][:: -(-len(scores) // _MAX_SCORES)]
    log_density = np.full((_DRAW_COUNT, len(scores)), -np.inf)
    for means, fraction in zip(class_means.transpose(1, 0, 2), fractions.T, strict=True):
        distances = (means**2).sum(1)[:, None] - 2 * means @ scores.T + (scores**2).sum(1)
        log_density = np.logaddexp(
            log_density, np.log(fraction)[:, None] - distances / (2 * noise[:, None] ** 2)
        )
    log_likelihood = log_density.mean(1) - dimension * np.log(noise)
    offset_norms = ((offset / (OFFSET_SCALE * scanner_difference)) ** 2).sum(1)
    log_prior = -(OFFSET_DEGREES + dimension) / 2 * np.log1p(offset_norms / OFFSET_DEGREES)
    weights = special.softmax(evidence * log_likelihood + log_prior + (proposal**2).sum(1) / 2)
    misfit = weights @ (-log_likelihood - special.entr(fractions).sum(1)) - dimension / 2
    to_logits = root.T @ linalg.helmert(class_count)
    majority_fraction = float(weights @ fractions.max(1))
    patient_fraction = 1 - float(weights @ fractions[:, control_index])
    return SitePosterior(
        weights,
        class_means,
        noise,
        source_means,
        to_logits,
        majority_fraction,
        patient_fraction,
        float(misfit),
    )
