"""Calibration of logits on labeled source scans."""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from attune.metrics.classification import ClassIndices
from attune.schema.results import Calibration, ScoreModel

FloatArray = NDArray[np.floating]
_MAX_LOG_TEMPERATURE = 7.0


def compute_probabilities(logits: FloatArray, calibration: Calibration) -> NDArray[np.float64]:
    return np.asarray(
        special.softmax((logits - np.array(calibration.offset)) / calibration.temperature, axis=1)
    )


def fit_temperature(logits: FloatArray, labels: ClassIndices) -> Calibration:
    """Return the temperature that minimizes the class-balanced log loss of held-out `logits`."""
    counts = np.bincount(labels, minlength=logits.shape[1])
    # Platt's soft targets prevent saturated probabilities on a small, separable sample.
    epsilon = (1 / (counts + 2))[labels, None]
    one_hot = np.eye(len(counts))[labels]
    targets = (one_hot * (1 - epsilon) + (1 - one_hot) * epsilon / (len(counts) - 1)) / counts[labels, None]

    def compute_loss(log_temperature: float) -> float:
        return float(
            -(targets * special.log_softmax(logits / np.exp(np.float64(log_temperature)), axis=1)).sum()
        )

    # The loss has one minimum. This ternary search takes a hundredth of the time to import `scipy.optimize`.
    low, high = -_MAX_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE
    while (third := (high - low) / 3) > 1e-5:
        low, high = (
            (low, high - third)
            if compute_loss(low + third) < compute_loss(high - third)
            else (low + third, high)
        )
    return Calibration(temperature=float(np.exp((low + high) / 2)), offset=(0.0,) * len(counts))


def compute_contrasts(logits: FloatArray) -> NDArray[np.float64]:
    """Project K logits onto K − 1 Helmert contrasts, which drops the constant that softmax ignores."""
    return np.asarray(logits @ linalg.helmert(logits.shape[1]).T)


def fit_score_model(logits: FloatArray, labels: ClassIndices) -> ScoreModel:
    scores = compute_contrasts(logits)
    means = np.array(
        [(scores[labels == k] if k in labels else scores).mean(0) for k in range(logits.shape[1])]
    )
    residuals = scores - means[labels]
    covariance = residuals.T @ residuals / max(1, len(labels) - len(means))
    covariance += (1e-2 * scores.var(0).mean() + 1e-9) * np.eye(len(covariance))
    return ScoreModel(means=means.tolist(), covariance=covariance.tolist())
