"""ComBat (Johnson et al.) on voxels, with the source as the reference batch (Zhang et al.)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from attune.baselines.context import BaselineContext
from attune.baselines.voxel_features import VoxelMask
from attune.imaging.dataset.records import PreparedCohort
from attune.imaging.volume import Voxels
from attune.methods.calibration import FloatArray, compute_probabilities
from attune.methods.combat import CombatModel, fit_combat_models
from attune.methods.harmonization.reference_model import encode_covariates
from attune.training.inference import run_inference
from attune.workflows.cross_validation import Predictor


def fit_combat_model(
    reference: FloatArray, reference_covariates: FloatArray, batch: FloatArray, batch_covariates: FloatArray
) -> CombatModel:
    """Fit parametric ComBat. The features are (scans, features) and the covariates (scans, columns)."""
    features, covariates = np.vstack([reference, batch]), np.vstack([reference_covariates, batch_covariates])
    batches = np.repeat([0, 1], [len(reference), len(batch)])
    return fit_combat_models(lambda: features, covariates, batches, 0)[1]


def fit_cohort_harmonizer(
    context: BaselineContext,
    source_features: FloatArray,
    site: PreparedCohort,
    site_features: FloatArray,
    scale_exponent: float = 1.0,
) -> Callable[[PreparedCohort, FloatArray], FloatArray]:
    """Return a function that harmonizes the features of a cohort from the site's scanner.

    The covariates are the auxiliary tasks, with the source's mean where a value is missing.
    A `scale_exponent` of 1 is ComBat, and 0 corrects only the location.
    """
    source_covariates = encode_covariates(context.make_unlabeled_samples(context.cohort), context.tasks)
    source_means = np.nanmean(source_covariates, 0)

    def get_covariates(cohort: PreparedCohort) -> FloatArray:
        covariates = encode_covariates(context.make_unlabeled_samples(cohort), context.tasks)
        return np.where(np.isnan(covariates), source_means, covariates)

    model = fit_combat_model(
        source_features, get_covariates(context.cohort), site_features, get_covariates(site)
    )
    model = replace(model, scale=model.scale**scale_exponent)
    return lambda cohort, features: model.harmonize(features, get_covariates(cohort))


@dataclass(frozen=True)
class _CorrectedVolumes:
    """Adds each scan's correction to its volume, which keeps any detail finer than the grid of `voxels`."""

    cohort: PreparedCohort
    voxels: VoxelMask
    corrections: FloatArray

    def __getitem__(self, index: int, /) -> Voxels:
        return np.add(
            self.cohort.scans[index].load_volume(), self.voxels.make_volume(self.corrections[index])
        )


def fit_combat(context: BaselineContext, site: PreparedCohort, scale_exponent: float) -> Predictor:
    """Harmonize the site's scans, and classify them with the source-only network."""
    voxels, network = context.brain_voxels, context.copy_network()
    source_features, site_features = voxels.extract_features(context.cohort), voxels.extract_features(site)
    harmonize = fit_cohort_harmonizer(context, source_features, site, site_features, scale_exponent)

    def classify(cohort: PreparedCohort) -> NDArray[np.float64]:
        features = voxels.extract_features(cohort)
        volumes = _CorrectedVolumes(cohort, voxels, harmonize(cohort, features) - features)
        logits = run_inference(
            network, context.make_unlabeled_samples(cohort).with_inputs(volumes), context.runtime
        )
        return compute_probabilities(logits, context.diagnosis_model.manifest.calibration)

    return classify
