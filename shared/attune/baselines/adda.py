"""Tzeng et al., *Adversarial Discriminative Domain Adaptation*."""

from torch import Tensor, nn
from torch.func import functional_call

from attune.baselines import adversarial
from attune.baselines.adversarial import compute_domain_loss
from attune.baselines.context import BaselineContext
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.head_refit import embed_source
from attune.methods.input_pipeline import build_input_pipeline
from attune.training.dataset import Batch
from attune.training.trainer import fit_module
from attune.workflows.cross_validation import Predictor


def fit_adda(context: BaselineContext, site: PreparedCohort, learning_rate: float) -> Predictor:
    """Train the site's encoder to match the source's features. Those features and the head stay fixed."""
    network, runtime = context.copy_network(), context.training_runtime
    affine = adversarial.FeatureAffine(network.feature_shape)
    discriminator = adversarial.build_discriminator(context, network)
    modules = runtime.move_to_device(nn.ModuleList([network.encoder, affine, discriminator]))
    source_features = embed_source(network, context.split[0], context.runtime)
    site_samples, encode = build_input_pipeline(
        network, context.make_unlabeled_samples(site), context.runtime
    )

    def compute_loss(batch: Batch) -> Tensor:
        features = affine(encode(batch.inputs))
        frozen = {name: weights.detach() for name, weights in discriminator.named_parameters()}
        return (
            compute_domain_loss(
                discriminator(adversarial.sample_inputs(source_features, batch)), is_source=True
            )
            + compute_domain_loss(discriminator(features.detach()), is_source=False)
            + compute_domain_loss(functional_call(discriminator, frozen, features), is_source=True)
        )

    schedule = context.make_short_schedule(learning_rate, adversarial.STEP_COUNT)
    fit_module(modules, modules.parameters(), compute_loss, site_samples, schedule, runtime, stage="adda")
    return context.make_network_classifier(nn.Sequential(network.encoder, affine, network.diagnosis))
