"""Wang et al., *Tent: Fully Test-Time Adaptation by Entropy Minimization*."""

import torch
from torch import Tensor, nn

from attune.baselines.adabn import adapt_statistics
from attune.baselines.context import BaselineContext
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.input_pipeline import build_input_pipeline
from attune.training.dataset import Batch
from attune.training.trainer import fit_module
from attune.workflows.cross_validation import Predictor

_STEP_COUNT = 30


def fit_tent(context: BaselineContext, site: PreparedCohort, learning_rate: float) -> Predictor:
    """Apply AdaBN, then train BatchNorm's affine parameters to minimize the prediction entropy."""
    network = adapt_statistics(context, site, 1.0)
    norms = nn.ModuleList(
        module for module in network.encoder.modules() if isinstance(module, nn.BatchNorm3d)
    )
    samples, encode = build_input_pipeline(network, context.make_unlabeled_samples(site), context.runtime)

    def compute_entropy(batch: Batch) -> Tensor:
        logits: Tensor = network.diagnosis(encode(batch.inputs)).float()
        return -(logits.softmax(1) * torch.log_softmax(logits, 1)).sum(1).mean()

    schedule = context.make_short_schedule(learning_rate, _STEP_COUNT)
    fit_module(
        network,
        norms.parameters(),
        compute_entropy,
        samples,
        schedule,
        context.runtime,
        stage="tent",
        train_mode_modules=[norms],
    )
    return context.make_network_classifier(network)
