"""Ridge regression on interior voxels, transferred to a site by a threshold shift or by ComBat."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge, RidgeClassifier

from attune.baselines.classical import CalibratedEstimator
from attune.baselines.combat import fit_cohort_harmonizer
from attune.baselines.context import BaselineContext
from attune.baselines.voxel_features import make_interior_mask
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.calibration import FloatArray
from attune.methods.target_encoding import encode_values
from attune.workflows.cross_validation import Predictor

# Voxels closer to the edge of the template's brain depend on each scanner's brain mask.
_MARGIN_MM = 6.0
# One for each candidate strength: every site and fold of a comparison has the same source model.
_MAX_CACHED_MODELS = 3


def _extract_features(cohort: PreparedCohort) -> FloatArray:
    features = make_interior_mask(cohort.recipe, _MARGIN_MM).extract_features(cohort)
    features /= features.mean(1, keepdims=True)
    return features


def _compute_penalty(features: FloatArray, strength: float) -> float:
    """Return `strength` times the total variance of the features, so that it does not depend on the grid."""
    return strength * float(features.var(0).sum())


@lru_cache(_MAX_CACHED_MODELS)
def _fit_source_classifier(context: BaselineContext, strength: float) -> CalibratedEstimator:
    features = _extract_features(context.cohort)
    estimator = RidgeClassifier(_compute_penalty(features, strength), class_weight="balanced")
    return CalibratedEstimator(context, estimator, features)


@lru_cache(_MAX_CACHED_MODELS)
def _fit_source_model(
    context: BaselineContext, strength: float
) -> Callable[[FloatArray], NDArray[np.float64]]:
    """Return the function from features to class probabilities, or to estimates of a continuous target."""
    if context.classes:
        return _fit_source_classifier(context, strength).predict_probabilities
    features = _extract_features(context.cohort)
    model = Ridge(_compute_penalty(features, strength)).fit(features, encode_values(context.cohort))
    return lambda site_features: np.asarray(model.predict(site_features), np.float64)


def fit_unadapted_ridge(context: BaselineContext, site: PreparedCohort, strength: float) -> Predictor:
    model = _fit_source_model(context, strength)
    return lambda cohort: model(_extract_features(cohort))


def fit_ridge(context: BaselineContext, site: PreparedCohort, strength: float) -> Predictor:
    """Subtract each class's mean score at `site`. This assumes that the site's classes have equal sizes."""
    model = _fit_source_classifier(context, strength)
    offset = model.compute_logits(_extract_features(site)).mean(0)
    return lambda cohort: model.predict_probabilities(_extract_features(cohort), offset)


def fit_combat_ridge(context: BaselineContext, site: PreparedCohort, strength: float) -> Predictor:
    """Harmonize the site's features to the source with ComBat, and keep the source's threshold."""
    model = _fit_source_model(context, strength)
    harmonize = fit_cohort_harmonizer(
        context, _extract_features(context.cohort), site, _extract_features(site)
    )
    return lambda cohort: model(harmonize(cohort, _extract_features(cohort)))
