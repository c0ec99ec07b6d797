"""The default method, its ablations and the baselines, each as a function from a site to its predictions."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from attune.baselines.attune_variants import select_active_model
from attune.baselines.compare import BaselineEvaluator
from attune.baselines.context import BaselineContext
from attune.baselines.registry import BASELINES, DataRequirement
from attune.bundle.serialization import Bundle
from attune.imaging.dataset.records import PreparedCohort
from attune.methods import stages
from attune.methods.method import Method
from attune.methods.registry import METHODS
from attune.methods.ridge.head_fit import train_by_ridge
from attune.privacy.accountant import DEFAULT_DELTA, DEFAULT_EPSILON, ROUND_FRACTION, compute_noise_multiplier
from attune.schema.settings import AdaptSettings, TrainSettings
from attune.training.runtime import create_runtime
from attune.workflows.adapt import adapt
from attune.workflows.predict import predict
from attune.workflows.train import train
from attune.workflows.train_network import train_network
from benchmarks.real_scanners.tasks import POSITIVE

DEFAULT, UNADAPTED, COMPACT = "Attune", "Attune, unadapted", "compact preset"
_METHOD = METHODS["morphometry"]
_NO_RANDOMIZATION = "no randomized scanners"
ABLATIONS = {
    "no age and sex (step 2)": replace(_METHOD, site_stages=()),
    "no head refit (step 3)": replace(_METHOD, source_stages=(stages.PredictSiteShift(),)),
    "no site calibration (step 4)": replace(_METHOD, calibration_stages=()),
    _NO_RANDOMIZATION: replace(
        _METHOD, source_stages=(stages.RefitRidgeHead(randomized_scan_count=0), stages.PredictSiteShift())
    ),
}
# Whether the update gets the noise of a default round, and the maximum number of participants at the site.
PRIVACY_VARIANTS = {
    "private": (True, None),
    "exact, 30 people": (False, 30),
    "private, 30 people": (True, 30),
}
LABEL_FREE_BASELINES = {
    baseline.name: baseline
    for baseline in BASELINES
    if baseline.needs is not DataRequirement.LABELS and baseline.name != DEFAULT
}
# These are cheap enough for every source, seed and class mix.
CLASSICAL_BASELINES = ("Ridge", "ComBatRidge")


class SourceModels:
    """Everything that is trained on one source with one seed."""

    def __init__(self, source: PreparedCohort, seed: int) -> None:
        self._context = BaselineContext(source, TrainSettings(seed=seed), create_runtime())
        self._evaluator = BaselineEvaluator(self._context)
        self._positive_index = self._context.classes.index(POSITIVE)

    @cached_property
    def _compact_model(self) -> Bundle:
        return train(self._context.cohort, self._context.network_settings, self._context.runtime)

    @cached_property
    def _unrandomized_model(self) -> Bundle:
        context, trainer = self._context, partial(train_by_ridge, randomized_scan_count=0)
        return train_network(context.cohort, context.settings, context.runtime, trainer)

    def _predict_with_model(self, model: Bundle, test: PreparedCohort) -> dict:
        predictions = predict(model, test.remove_labels(), self._context.runtime)
        return {
            "probabilities": predictions.probabilities[:, self._positive_index].round(4).tolist(),
            "statuses": [row.status for row in predictions.rows],
            "learned": model.manifest.learned,
        }

    def _run_round(
        self,
        base: Bundle,
        site: PreparedCohort,
        test: PreparedCohort,
        method: Method | None,
        *,
        private: bool = False,
    ) -> dict:
        context, settings = self._context, AdaptSettings(seed=self._context.settings.seed)
        adapted = adapt(
            base,
            site.remove_labels(),
            context.cohort,
            settings,
            context.runtime,
            allow_unlearned=True,
            noise_multiplier=compute_noise_multiplier(DEFAULT_EPSILON, DEFAULT_DELTA, ROUND_FRACTION)
            if private
            else None,
            method=method,
        )
        acceptance = adapted.manifest.acceptance.model_dump(mode="json")
        return self._predict_with_model(select_active_model(base, adapted), test) | {"acceptance": acceptance}

    def run_method(self, name: str, site: PreparedCohort, test: PreparedCohort) -> dict[str, dict]:
        """Adapt on `site` and predict `test`. The result has an entry for each setting of the method."""
        if name == UNADAPTED:
            return {"": self._predict_with_model(self._context.default_model, test)}
        if name == COMPACT:
            return {"": self._run_round(self._compact_model, site, test, None)}
        if name == _NO_RANDOMIZATION:
            return {"": self._run_round(self._unrandomized_model, site, test, ABLATIONS[name])}
        if name in PRIVACY_VARIANTS:
            private, size = PRIVACY_VARIANTS[name]
            rows = np.random.default_rng(self._context.settings.seed).permutation(len(site))[:size]
            site = site.subset(np.sort(rows))
            return {"": self._run_round(self._context.default_model, site, test, None, private=private)}
        if name in (DEFAULT, *ABLATIONS):
            return {"": self._run_round(self._context.default_model, site, test, ABLATIONS.get(name))}
        baseline, results = LABEL_FREE_BASELINES[name], {}
        for setting in baseline.candidates:
            probabilities = self._evaluator.fit_baseline(baseline, site, setting)(test.remove_labels())
            results[f"{setting:g}"] = {
                "probabilities": np.round(probabilities[:, self._positive_index], 6).tolist()
            }
        return results
