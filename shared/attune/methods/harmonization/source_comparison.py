"""A statistical test of whether a cohort is the one that a bundle's reference model was fitted to."""

from dataclasses import dataclass

import torch

from attune.bundle.serialization import Bundle
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.harmonization.reference_model import ReferenceModel, restore_reference_model
from attune.methods.target_encoding import make_samples
from attune.training.runtime import create_runtime

# A source that has doubled or halved has an expected distance of 1/3.
_MAX_MEAN_DISTANCE = 0.3
_MIN_EFFECT_CORRELATION = 0.6
# The median of a χ² variable with one degree of freedom.
_CHI_SQUARED_MEDIAN = 0.455


@dataclass(frozen=True)
class SourceComparison:
    """The agreement of a cohort's linear model with the stored one.

    Attributes:
        mean_distance: The squared difference of the mean images, relative to its expectation for two
            independent samples of one population. It is 0 for the source and at least about 1 for others.
        effect_correlation: The cosine similarity of the class effects. It is near 0 for permuted labels.
    """

    mean_distance: float
    effect_correlation: float

    @property
    def is_source(self) -> bool:
        return self.mean_distance <= _MAX_MEAN_DISTANCE and self.effect_correlation >= _MIN_EFFECT_CORRELATION


def compare_with_source(model: Bundle, cohort: PreparedCohort) -> SourceComparison:
    """Fit the reference model to the labeled `cohort` on the CPU, and compare it with that of `model`."""
    manifest = model.manifest
    stored = restore_reference_model(manifest, model.get_weights("reference"))
    fitted = ReferenceModel(manifest.recipe, len(manifest.classes), manifest.tasks)
    samples = make_samples(cohort, manifest.tasks, manifest.classes, target=manifest.target)
    fitted.fit_linear_model(samples, create_runtime("cpu"))
    mask = stored.brain_mask
    std = stored.variance[mask].clamp_min(1e-8).sqrt()
    # The median over voxels is less sensitive than the mean to a few large, correlated regions.
    squared_difference = ((fitted.mean - stored.mean)[mask] / std).square().median() / _CHI_SQUARED_MEDIAN
    first, second = (
        (reference.effects[: manifest.output_count, mask] / std).flatten() for reference in (stored, fitted)
    )
    return SourceComparison(
        float(squared_difference / (1 / cohort.participant_count + 1 / stored.participants)),
        float(torch.cosine_similarity(first, second, dim=0)),
    )
