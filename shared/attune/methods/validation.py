"""The calibration and the metrics of a model on held-out source scans, for either objective."""

from dataclasses import dataclass

import numpy as np

from attune.methods.calibration import FloatArray, compute_probabilities, fit_score_model, fit_temperature
from attune.methods.regression import compute_estimates, fit_interval
from attune.metrics.classification import LEARNED_Z, compute_classification_metrics, is_above_chance
from attune.metrics.regression import compute_regression_metrics
from attune.schema.manifest import Task
from attune.schema.results import Calibration, ScoreModel
from attune.training.dataset import VALUE_KEY, Samples


@dataclass(frozen=True)
class Validation:
    """`learned` is whether the metrics are significantly better than chance."""

    calibration: Calibration
    scores: ScoreModel
    metrics: dict[str, float]
    learned: bool


def validate_outputs(outputs: FloatArray, samples: Samples, target: Task | None) -> Validation:
    """Summarize the diagnosis head's `outputs` for labeled `samples`. `target` is None for a classifier."""
    if target is None:
        labels, calibration = samples.labels, fit_temperature(outputs, samples.labels)
        metrics = compute_classification_metrics(labels, compute_probabilities(outputs, calibration))
        counts = [samples[labels == label].participant_count for label in range(outputs.shape[1])]
        learned = is_above_chance(metrics["balanced_accuracy"], counts)
        return Validation(calibration, fit_score_model(outputs, labels), metrics, learned)
    values = samples.targets[VALUE_KEY]
    calibration = fit_interval(outputs, values)
    estimates = compute_estimates(outputs, calibration, target)[:, 0]
    metrics = compute_regression_metrics(target.mean + target.scale * values, estimates)
    # The limit applies to Fisher's z of the correlation.
    min_correlation = np.tanh(LEARNED_Z / max(1e-6, samples.participant_count - 3) ** 0.5)
    scores = ScoreModel(means=[[float(outputs.mean())]], covariance=[[float(outputs.var()) + 1e-9]])
    return Validation(calibration, scores, metrics, bool(metrics.get("correlation", 0) > min_correlation))
