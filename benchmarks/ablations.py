"""Ablations of the `compact` preset's adaptation method. Each changes one stage or one input."""

from dataclasses import replace
from functools import cached_property

from attune.baselines.attune_variants import select_active_model
from attune.baselines.context import BaselineContext, Classifier
from attune.bundle.serialization import Bundle
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.registry import METHODS
from attune.methods.stages import FitAuxiliaryBias, FitScannerCorrection
from attune.schema.settings import AdaptSettings
from attune.simulate.cohort_generator import Hospital
from attune.workflows.adapt import (
    AdaptationResult,
    adapt,
    adapt_at_site,
    assemble_site_model,
    refit_on_source,
)
from benchmarks.result_store import Metrics

_DEFAULT = METHODS["scanner_correction"]


ABLATED_METHODS = {
    "no scanner correction": replace(_DEFAULT, correction_stages=(FitAuxiliaryBias(),)),
    "no case-mix reading": replace(
        _DEFAULT, correction_stages=(FitScannerCorrection(estimate_case_mix=False), FitAuxiliaryBias())
    ),
    "no site statistics": replace(_DEFAULT, site_stages=()),
    "no head refit": replace(_DEFAULT, source_stages=_DEFAULT.source_stages[1:]),
    "no offset fit": replace(_DEFAULT, calibration_stages=()),
}
_TASKS = {"age only": ("age",), "sex only": ("sex",), "neither age nor sex": ()}
_STATED_PREVALENCE = "prevalence stated to 10 points"
NAMES = ("no acceptance check", "no priors", *ABLATED_METHODS, *_TASKS, _STATED_PREVALENCE)


class Variants:
    """The default method and its ablations on one site. Variants with the default's step 2 share its result."""

    def __init__(self, source: BaselineContext, site: PreparedCohort, hospital: Hospital) -> None:
        self.source, self.site, self.hospital = source, site.remove_labels(), hospital
        self.settings, self.runtime = AdaptSettings(seed=source.settings.seed), source.runtime

    @cached_property
    def _default_adaptation(self) -> AdaptationResult:
        return adapt_at_site(self.source.default_model, self.site, self.settings, self.runtime)

    def _adapt(self, base: Bundle, name: str) -> Bundle:
        method, settings = ABLATED_METHODS.get(name, _DEFAULT), self.settings.replace(tasks=_TASKS.get(name))
        source, site, runtime = self.source.cohort, self.site, self.runtime
        if (
            base is not self.source.default_model
            or name in _TASKS
            or method.site_stages != _DEFAULT.site_stages
        ):
            return adapt(base, site, source, settings, runtime, allow_unlearned=True, method=method)
        fraction = self.hospital.patient_fraction or 0
        prevalence = (max(0, fraction - 0.1), min(1, fraction + 0.1)) if name == _STATED_PREVALENCE else None
        adapted = self._default_adaptation
        refit = refit_on_source(base, adapted.update, source, settings, runtime, method=method)
        return assemble_site_model(
            base, settings, adapted, refit, site, runtime, prevalence=prevalence, method=method
        )

    def fit(self, name: str) -> tuple[Classifier, Metrics]:
        """`name` is "Attune" or one of `NAMES`."""
        base = self.source.default_model
        if name == "no priors" and base.manifest.priors:
            base = self.source.joint_model
        model = self._adapt(base, name)
        active_model = model if name == "no acceptance check" else select_active_model(base, model)
        return self.source.make_bundle_classifier(active_model), {"accepted": float(active_model is model)}
