"""Attune's default method, and the variants of Wang et al. that consist of its steps."""

from attune.baselines.context import BaselineContext
from attune.bundle.serialization import Bundle, add_key_prefix
from attune.imaging.dataset.records import PreparedCohort
from attune.schema.settings import AdaptSettings
from attune.workflows.adapt import adapt, adapt_at_site
from attune.workflows.cross_validation import Predictor
from attune.workflows.preflight import is_model_usable


def fit_src_only(context: BaselineContext, site: PreparedCohort, _: float) -> Predictor:
    return context.make_bundle_predictor(context.diagnosis_model)


def fit_joint_sup(context: BaselineContext, site: PreparedCohort, _: float) -> Predictor:
    return context.make_bundle_predictor(context.joint_model)


def _make_paper_settings(context: BaselineContext, learning_rate: float) -> AdaptSettings:
    return AdaptSettings(method="paper", learning_rate=learning_rate, seed=context.settings.seed)


def fit_tar_adapt(context: BaselineContext, site: PreparedCohort, learning_rate: float) -> Predictor:
    """Run the published step 2, and keep the source's diagnosis head."""
    base = context.joint_model
    encoder = adapt_at_site(base, site, _make_paper_settings(context, learning_rate), context.runtime).update
    return context.make_bundle_predictor(
        Bundle(base.manifest, base.tensors | add_key_prefix("encoder", encoder))
    )


def fit_src_reg(context: BaselineContext, site: PreparedCohort, learning_rate: float) -> Predictor:
    """Run the published steps 2 and 3."""
    settings = _make_paper_settings(context, learning_rate)
    adapted = adapt(
        context.joint_model, site, context.cohort, settings, context.runtime, allow_unlearned=True
    )
    return context.make_bundle_predictor(adapted)


def select_active_model(base: Bundle, adapted: Bundle) -> Bundle:
    """Return the model that a site uses after a round: `base` if `adapted` fails acceptance."""
    return adapted if is_model_usable(adapted) else base


def fit_default(context: BaselineContext, site: PreparedCohort, _: float) -> Predictor:
    base, settings = context.default_model, AdaptSettings(seed=context.settings.seed)
    adapted = adapt(base, site, context.cohort, settings, context.runtime, allow_unlearned=True)
    return context.make_bundle_predictor(select_active_model(base, adapted))
