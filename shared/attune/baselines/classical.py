"""Logistic regression on voxels, and the regional SVM of Wang et al."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from attune.baselines.context import BaselineContext
from attune.cohort.splits import assign_folds
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.calibration import FloatArray, compute_probabilities, fit_temperature
from attune.methods.target_encoding import encode_labels
from attune.models.layers.tissue_maps import TissueMaps
from attune.workflows.cross_validation import Predictor

_CALIBRATION_FOLD_COUNT = 5
_PARCEL_COUNT = 145


def _to_logits(scores: FloatArray) -> FloatArray:
    """For two classes, scikit-learn returns only the second class's score."""
    return scores if scores.ndim == 2 else np.outer(scores, [-0.5, 0.5])


class CalibratedEstimator:
    """A scikit-learn classifier fitted to the whole source, with a temperature fitted by cross-validation.

    Args:
        context: Supplies the source's labels and participants.
        estimator: An unfitted classifier with a `decision_function`.
        features: The source's (scans, features) matrix.
    """

    def __init__(self, context: BaselineContext, estimator: BaseEstimator, features: FloatArray) -> None:
        labels = encode_labels(context.cohort, context.classes)
        folds = assign_folds(
            context.cohort.split_groups, labels, _CALIBRATION_FOLD_COUNT, seed=context.settings.seed
        )
        self._model = estimator
        scores = cross_val_predict(
            self._model, features, labels, cv=PredefinedSplit(folds), method="decision_function"
        )
        self._calibration = fit_temperature(_to_logits(scores), np.array(labels))
        self._model.fit(features, labels)

    def compute_logits(self, features: FloatArray) -> FloatArray:
        return _to_logits(self._model.decision_function(features))

    def predict_probabilities(
        self, features: FloatArray, offset: FloatArray | float = 0.0
    ) -> NDArray[np.float64]:
        """`offset` is subtracted from the logits."""
        return compute_probabilities(self.compute_logits(features) - offset, self._calibration)


def _fit_standardized(
    context: BaselineContext,
    extract_features: Callable[[PreparedCohort], FloatArray],
    estimator: BaseEstimator,
) -> Predictor:
    model = CalibratedEstimator(
        context, make_pipeline(StandardScaler(), estimator), extract_features(context.cohort)
    )
    return lambda cohort: model.predict_probabilities(extract_features(cohort))


def fit_voxel_logistic(context: BaselineContext, site: PreparedCohort, cost: float) -> Predictor:
    estimator = LogisticRegression(C=cost, class_weight="balanced", max_iter=500)
    return _fit_standardized(context, context.brain_voxels.extract_features, estimator)


def fit_regional_svm(context: BaselineContext, site: PreparedCohort, cost: float) -> Predictor:
    """Sum intensity and gray matter in k-means parcels, which replace the paper's anatomical segmentation."""
    voxels = context.brain_voxels
    parcels = KMeans(_PARCEL_COUNT, n_init=1, random_state=0).fit_predict(np.argwhere(voxels.mask))
    membership = np.eye(_PARCEL_COUNT, dtype=np.float32)[parcels]

    def extract_features(cohort: PreparedCohort) -> FloatArray:
        intensity = torch.from_numpy(voxels.extract_features(cohort))
        maps = TissueMaps((), pool_size=1).compute_maps(intensity.view(len(cohort), 1, 1, 1, -1))
        return np.asarray(maps.numpy() @ membership).reshape(len(cohort), -1)

    return _fit_standardized(context, extract_features, SVC(C=cost, class_weight="balanced"))
