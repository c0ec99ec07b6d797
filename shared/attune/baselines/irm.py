"""Arjovsky et al., *Invariant Risk Minimization*, with environments defined by the auxiliary columns."""

import torch
from torch import Tensor
from torch.nn import functional as F

from attune.baselines.context import BaselineContext
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.input_pipeline import build_initial_input_pipeline
from attune.methods.losses import make_diagnosis_loss
from attune.models.network import Network
from attune.training.dataset import LABEL_KEY, Batch, Samples
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule
from attune.training.trainer import fit_module
from attune.workflows.cross_validation import Predictor


def _compute_penalty(network: Network, logits: Tensor, batch: Batch) -> Tensor:
    """IRMv1: each environment's squared gradient of the loss with respect to a scale on the logits."""
    errors = logits.softmax(1) - F.one_hot(batch.targets[LABEL_KEY].long(), network.class_count)
    gradients = (errors * logits).sum(1)
    total = logits.new_zeros(())
    for task in network.tasks:
        is_above_mean = batch.targets[task.name] > task.mean
        membership = torch.stack([is_above_mean, ~is_above_mean]).float()
        total = total + ((membership * gradients).sum(1) / membership.sum(1).clamp_min(1)).square().mean()
    return total


def fit_irm(context: BaselineContext, site: PreparedCohort, penalty_weight: float) -> Predictor:
    def train_with_irm(network: Network, samples: Samples, schedule: Schedule, runtime: Runtime) -> None:
        samples, encode = build_initial_input_pipeline(network, samples, runtime)
        cross_entropy = make_diagnosis_loss(network, samples)

        def compute_loss(batch: Batch) -> Tensor:
            logits = network.diagnosis(encode(batch.inputs)).float()
            return cross_entropy(logits, batch) + penalty_weight * _compute_penalty(network, logits, batch)

        fit_module(
            network,
            network.parameters(),
            compute_loss,
            samples,
            schedule,
            runtime,
            stage="irm",
            train_mode_modules=[network],
        )

    return context.train_classifier(train_with_irm)
