"""Wang et al.'s Fusion baseline: a transformer over the image's features, age and sex."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from attune.baselines.context import BaselineContext
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.calibration import FloatArray
from attune.methods.input_pipeline import build_input_pipeline
from attune.methods.losses import make_diagnosis_loss
from attune.models.heads import HeadFactory
from attune.models.network import Network
from attune.schema.manifest import Task
from attune.training.dataset import Batch, Samples
from attune.training.inference import iterate_batches
from attune.training.rng import seed_rng
from attune.training.trainer import fit_module
from attune.workflows.cross_validation import Predictor

_WIDTH = 16
_STEP_COUNT = 300


class _FusionModel(nn.Module):
    def __init__(self, network: Network, tasks: tuple[Task, ...], build_head: HeadFactory) -> None:
        super().__init__()
        self.tasks = tasks
        # The image token includes the source-only logits, so that training starts from that model's accuracy.
        self.logit_embedding = nn.Linear(network.class_count, _WIDTH)
        self.feature_embedding = build_head(network.feature_shape, _WIDTH)
        self.task_embeddings = nn.ModuleList(nn.Linear(1, _WIDTH) for _ in tasks)
        self.transformer = nn.TransformerEncoderLayer(
            _WIDTH, 2, 2 * _WIDTH, batch_first=True, norm_first=True
        )
        self.head = nn.Linear(_WIDTH, network.class_count)
        self.network = network

    def forward(self, features: Tensor, batch: Batch) -> Tensor:
        logits: Tensor = self.network.diagnosis(features).float()
        tokens = [self.logit_embedding(logits) + self.feature_embedding(features)]
        for task, embed in zip(self.tasks, self.task_embeddings, strict=True):
            tokens.append(embed(((batch.targets[task.name] - task.mean) / task.scale).nan_to_num()[:, None]))
        return logits + torch.as_tensor(self.head(self.transformer(torch.stack(tokens, 1))[:, 0]))


def fit_fusion(context: BaselineContext, site: PreparedCohort, learning_rate: float) -> Predictor:
    network, runtime = context.copy_network(), context.runtime
    with seed_rng(context.settings.seed):
        model = runtime.move_to_device(_FusionModel(network, context.tasks, context.preset.build_head))
    samples, encode = build_input_pipeline(network, context.split[0], runtime, augment=True)
    cross_entropy = make_diagnosis_loss(network, samples)

    def compute_loss(batch: Batch) -> Tensor:
        return cross_entropy(model(encode(batch.inputs), batch), batch)

    def compute_logits(scans: Samples) -> FloatArray:
        with torch.no_grad():
            outputs = [model(network.encoder(b.inputs), b).tolist() for b in iterate_batches(scans, runtime)]
        return np.concatenate(outputs)

    schedule = replace(
        context.make_short_schedule(learning_rate, _STEP_COUNT), weight_decay=context.schedule.weight_decay
    )
    fit_module(
        model,
        model.parameters(),
        compute_loss,
        samples,
        schedule,
        context.training_runtime,
        stage="fusion",
        train_mode_modules=[model],
    )
    return context.make_classifier(compute_logits)
