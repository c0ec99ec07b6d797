"""Ganin et al., *Domain-Adversarial Training of Neural Networks*, starting from the source-only model."""

from torch import Tensor, nn

from attune.baselines import adversarial
from attune.baselines.context import BaselineContext
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.input_pipeline import build_input_pipeline
from attune.methods.losses import make_diagnosis_loss
from attune.training.dataset import Batch
from attune.training.trainer import fit_module
from attune.workflows.cross_validation import Predictor


def fit_dann(context: BaselineContext, site: PreparedCohort, reversal_weight: float) -> Predictor:
    network, runtime = context.copy_network(), context.training_runtime
    affine = adversarial.FeatureAffine(network.feature_shape)
    discriminator = adversarial.build_discriminator(context, network)
    modules = runtime.move_to_device(nn.ModuleList([network, affine, discriminator]))
    source_samples, encode = build_input_pipeline(network, context.split[0], context.runtime)
    site_samples, _ = build_input_pipeline(network, context.make_unlabeled_samples(site), context.runtime)
    cross_entropy = make_diagnosis_loss(network, source_samples)

    def compute_reversed_loss(features: Tensor, *, is_source: bool) -> Tensor:
        reversed_features = (1 + reversal_weight) * features.detach() - reversal_weight * features
        return adversarial.compute_domain_loss(discriminator(reversed_features), is_source=is_source)

    def compute_loss(batch: Batch) -> Tensor:
        source_features = affine(encode(batch.inputs))
        site_features = affine(encode(adversarial.sample_inputs(site_samples, batch)))
        return (
            cross_entropy(network.diagnosis(source_features), batch)
            + compute_reversed_loss(source_features, is_source=True)
            + compute_reversed_loss(site_features, is_source=False)
        )

    schedule = context.make_short_schedule(context.schedule.learning_rate, adversarial.STEP_COUNT)
    fit_module(modules, modules.parameters(), compute_loss, source_samples, schedule, runtime, stage="dann")
    return context.make_network_classifier(nn.Sequential(network.encoder, affine, network.diagnosis))
