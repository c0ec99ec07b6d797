"""Li et al., *Revisiting Batch Normalization for Practical Domain Adaptation*."""

import torch
from torch.optim.swa_utils import update_bn

from attune.baselines.context import BaselineContext
from attune.imaging.dataset.records import PreparedCohort
from attune.models.network import Network
from attune.training.inference import iterate_batches
from attune.workflows.cross_validation import Predictor


def adapt_statistics(context: BaselineContext, site: PreparedCohort, site_weight: float) -> Network:
    """Move all normalization statistics, the fixed stage's included, by `site_weight` toward the site's."""
    network, samples = context.copy_network(), context.make_unlabeled_samples(site)
    buffers = [(buffer, buffer.clone()) for buffer in network.encoder.buffers() if buffer.is_floating_point()]
    network.encoder.fit_input_statistics(batch.inputs for batch in iterate_batches(samples, context.runtime))
    update_bn((batch.inputs for batch in iterate_batches(samples, context.runtime)), network.encoder)
    for buffer, initial in buffers:
        buffer.copy_(torch.lerp(initial, buffer, site_weight))
    return network


def fit_adabn(context: BaselineContext, site: PreparedCohort, site_weight: float) -> Predictor:
    return context.make_network_classifier(adapt_statistics(context, site, site_weight))
