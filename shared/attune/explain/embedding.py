"""Two-dimensional t-SNE embedding of the features that the diagnosis head reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics import pairwise_distances
from torch import Tensor
from torch.nn import functional as F

from attune.attribution.deep_shap import center_logits
from attune.models.network import Network
from attune.training.dataset import Samples
from attune.training.inference import run_inference
from attune.training.runtime import Runtime

NEIGHBOR_COUNT = 10
# Coarse pooling keeps the location of the evidence and averages out individual anatomy.
_POOLED_SHAPE = (3, 3, 3)
_PCA_COMPONENT_COUNT = 30


def compute_weighted_features(network: Network, samples: Samples, runtime: Runtime) -> NDArray[np.float32]:
    """Return (scans, n) encoder features, each multiplied by its gradient in each class's centered logit.

    Unweighted features mostly distinguish individuals, which would hide the effect of attention and priors.
    """

    def compute_evidence(volumes: Tensor) -> Tensor:
        features = network.encoder(volumes).requires_grad_()
        with torch.enable_grad():
            logits = network.diagnosis(features)
            gradients = [
                torch.autograd.grad(logit, features, retain_graph=True)[0] for logit in logits.sum(0)
            ]
        maps = torch.stack([(gradient * features).sum(1) for gradient in gradients], 1).float()
        return F.adaptive_avg_pool3d(center_logits(maps), _POOLED_SHAPE).flatten(1)

    return run_inference(compute_evidence, samples, runtime, "features")


class NeighborAgreement(NamedTuple):
    """The fraction of nearest neighbors in a scan's own category, and its expected value by chance."""

    observed: float
    chance: float


@dataclass(frozen=True)
class Embedding:
    # (scans, 2)
    points: NDArray[np.float32]
    # (scans, scans), in feature space. t-SNE does not preserve distances.
    distances: NDArray[np.float32]

    def compute_agreement(
        self, categories: Sequence[str | None], participants: Sequence[str]
    ) -> NeighborAgreement | None:
        """Use neighbors from other participants only. Return None if there are too few, or one category."""
        indices = np.flatnonzero([category is not None for category in categories])
        category, participant = np.array(categories)[indices], np.array(participants)[indices]
        is_other, is_same = participant[:, None] != participant, category[:, None] == category
        if len(set(category)) < 2 or is_other.sum(1).min() < NEIGHBOR_COUNT:
            return None
        distances = np.where(is_other, self.distances[np.ix_(indices, indices)], np.inf)
        agreement = np.take_along_axis(is_same, distances.argsort(1)[:, :NEIGHBOR_COUNT], 1)
        return NeighborAgreement(float(agreement.mean()), float(is_same[is_other].mean()))


def compute_tsne(features: NDArray[np.float32], seed: int) -> Embedding:
    # The scale of logits is arbitrary, and t-SNE searches a finite range of bandwidths.
    features = features / (features.std(0).max() or 1)
    reduced = PCA(min(_PCA_COMPONENT_COUNT, *features.shape), random_state=seed).fit_transform(features)
    tsne = TSNE(perplexity=min(30, (len(reduced) - 1) / 3), max_iter=500, random_state=seed)
    return Embedding(tsne.fit_transform(reduced), pairwise_distances(features))
