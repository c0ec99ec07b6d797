"""The supervised reference: a network trained from scratch on a site's scans and diagnoses."""

from attune.baselines.context import BaselineContext
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.source_training import train_on_source
from attune.methods.target_encoding import make_samples
from attune.presets.network_factory import build_network
from attune.workflows.cross_validation import Predictor


def fit_tar_only(context: BaselineContext, site: PreparedCohort, _: float) -> Predictor:
    architecture, runtime = context.diagnosis_model.manifest.architecture, context.training_runtime
    network = build_network(architecture, site.recipe, len(context.classes), (), seed=context.settings.seed)
    samples = make_samples(site, classes=context.classes)
    train_on_source(runtime.move_to_device(network), samples, context.schedule, runtime)
    return context.make_network_classifier(network)
