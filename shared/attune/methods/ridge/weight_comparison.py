"""A test of whether a cohort is the one that a bundle's ridge weights were fitted to."""

import torch

from attune.bundle.serialization import Bundle
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.ridge.head_fit import RANDOMIZED_SCAN_COUNT, fit_linear_heads
from attune.methods.target_encoding import make_labeled_samples
from attune.models.backbones.morphometry import MorphometryEncoder
from attune.presets.network_factory import restore_network
from attune.training.runtime import create_runtime

# The least cosine similarity of refitted weights, by the number of randomized scans. The fit without any is
# fast and rules out most other cohorts. In the full fit, a source that has grown by a fifth gives 0.86, and
# another sample of its population 0.31.
_MIN_WEIGHT_SIMILARITIES = {0: 0.3, RANDOMIZED_SCAN_COUNT: 0.7}


def matches_ridge_weights(model: Bundle, training: PreparedCohort) -> bool:
    """Return whether a refit to the labeled `training` scans gives nearly the diagnosis weights of `model`.

    Ridge weights are a combination of the training scans, so another sample of the same population gives other
    weights. The result is False for a model of another kind.
    """
    network, samples = (
        restore_network(model.manifest, model.tensors),
        make_labeled_samples(training, model.manifest),
    )
    if not isinstance(network.encoder, MorphometryEncoder) or len(set(samples.labels)) < network.class_count:
        return False
    stored, runtime = torch.tensor(model.tensors["diagnosis.weight"]), create_runtime("cpu")
    for scan_count, min_similarity in _MIN_WEIGHT_SIMILARITIES.items():
        fit = fit_linear_heads(network, samples, runtime, stage="train", randomized_scan_count=scan_count)
        if not torch.cosine_similarity(fit.weight[: len(stored)], stored).min() >= min_similarity:
            return False
    return True
