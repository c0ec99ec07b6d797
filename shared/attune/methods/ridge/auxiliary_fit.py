"""The fit of a linear auxiliary head on the features of an encoder that does not change."""

import math

import numpy as np
import torch

from attune.methods.harmonization.reference_model import encode_covariates
from attune.methods.ridge.solver import Penalties, solve_ridge
from attune.models.heads import LinearHead
from attune.models.network import Network
from attune.training.dataset import Samples
from attune.training.inference import run_inference
from attune.training.runtime import Runtime

# A larger cohort is subsampled, so that the features take at most 1 GiB and the solver a few seconds.
_MAX_SCANS = 2000
_MAX_FEATURE_VALUES = 2**28
_PENALTIES = Penalties(ridge=0.4, nuisance=1.0)


@torch.no_grad()
def fit_auxiliary_head(network: Network, source: Samples, runtime: Runtime) -> None:
    """Fit `network.auxiliary` to the auxiliary targets of `source` by ridge regression."""
    if not network.tasks:
        return
    assert isinstance(network.auxiliary, LinearHead)
    max_count = min(_MAX_SCANS, _MAX_FEATURE_VALUES // math.prod(network.feature_shape))
    source = source[np.linspace(0, len(source) - 1, min(len(source), max_count)).astype(np.intp)]
    features = torch.from_numpy(run_inference(network.encoder.eval(), source, runtime, "embed source"))
    mean = features.mean(0)
    channel_std = features.sub_(mean).std((0, 2, 3, 4), keepdim=True)
    gains = torch.where(channel_std > 0, 1 / channel_std, 0)
    covariates = torch.tensor(encode_covariates(source, network.tasks))
    targets = torch.where(covariates.isnan(), covariates.nanmean(0).nan_to_num(), covariates)
    features = features.mul_(gains).flatten(1)
    fit = solve_ridge(features, targets, torch.ones(len(source)), source.groups, features[:0], _PENALTIES)
    weight = fit.weight * gains.expand(1, *mean.shape).flatten(1)
    network.auxiliary.set_coefficients(weight, fit.bias - weight @ mean.flatten())
