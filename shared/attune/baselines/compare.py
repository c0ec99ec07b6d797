"""Cross-validated comparison of the default method and the baselines on a labeled site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from attune.baselines.context import BaselineContext
from attune.baselines.registry import BASELINES, REGRESSION_BASELINES, Baseline, DataRequirement
from attune.errors import ArgumentError, DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.metrics.bootstrap import ScoredScans
from attune.metrics.evidence import Comparison, Evidence, compute_comparison
from attune.progress import ProgressCallback, ProgressEvent, ignore_progress
from attune.schema.settings import TrainSettings
from attune.training.runtime import create_runtime
from attune.utils.text import format_count
from attune.workflows.cross_validation import Predictor, check_fold_count, predict_out_of_fold
from attune.workflows.evaluate import compute_cohort_evidence

_TUNING_FOLD_COUNT = 2


@dataclass(frozen=True)
class ComparisonResult:
    """One method's result.

    Attributes:
        method: The method's name.
        needs: The site data that the method uses.
        setting: The value of its hyperparameter, or None if it has none.
        metrics: The defined metrics over the whole site, by name.
        evidence: The metrics with their intervals, overall and by sex, age band and scanner.
        comparison: The paired differences from the reference method. None for that method itself.
    """

    method: str
    needs: DataRequirement
    setting: float | None
    metrics: Mapping[str, float | None]
    evidence: Evidence
    comparison: Comparison | None


class BaselineEvaluator:
    """Fits and scores baselines. Only one that declares `DataRequirement.LABELS` receives site diagnoses."""

    def __init__(self, context: BaselineContext) -> None:
        self.context = context
        self._source_only_predictors: dict[tuple[str, float], Predictor] = {}

    def fit_baseline(self, baseline: Baseline, site: PreparedCohort, setting: float) -> Predictor:
        """A baseline that uses no site data is fitted once for each setting."""
        key = (baseline.name, setting)
        if key in self._source_only_predictors:
            return self._source_only_predictors[key]
        visible_site = site if baseline.needs is DataRequirement.LABELS else site.remove_labels()
        classifier = baseline.fit(self.context, visible_site, setting)
        if baseline.needs is DataRequirement.NOTHING:
            self._source_only_predictors[key] = classifier
        return classifier

    def cross_validate(
        self, baseline: Baseline, site: PreparedCohort, setting: float, fold_count: int
    ) -> ScoredScans:
        """Predict each participant of `site` with a fit to the other folds."""
        return predict_out_of_fold(
            lambda cohort: self.fit_baseline(baseline, cohort, setting),
            site,
            self.context.classes,
            fold_count,
            self.context.settings,
        )

    def select_setting(self, baseline: Baseline, site: PreparedCohort | None) -> float:
        """Return the candidate with the best primary metric on `site`, or the first one without a site."""
        if site is None or len(baseline.candidates) == 1:
            return baseline.candidates[0]

        def compute_error(setting: float) -> float:
            metrics = self.cross_validate(baseline, site, setting, _TUNING_FOLD_COUNT).compute_metrics()
            return (
                -metrics.get("balanced_accuracy", 0)
                if self.context.classes
                else metrics["mean_absolute_error"]
            )

        return min(baseline.candidates, key=compute_error)


def _find_baselines(
    names: Sequence[str] | None, available: Sequence[Baseline], parameter: str
) -> list[Baseline]:
    by_name = {baseline.name.lower(): baseline for baseline in available}
    if unknown_names := [name for name in names or () if name.lower() not in by_name]:
        choices = ", ".join(baseline.name for baseline in available)
        raise ArgumentError(f"{parameter} must be one of {choices}, got {unknown_names[0]!r}.")
    return [by_name[name] for name in dict.fromkeys(map(str.lower, names or by_name))]


def compare(
    source: PreparedCohort,
    site: PreparedCohort,
    settings: TrainSettings | None = None,
    *,
    methods: Sequence[str] | None = None,
    reference: str | None = None,
    folds: int = 5,
    tune_on: PreparedCohort | None = None,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> list[ComparisonResult]:
    """Train each method on `source`, and score it on `site` by cross-validation.

    Args:
        source: The labeled cohort to train on.
        site: A labeled cohort from another scanner, with the same recipe.
        settings: The training settings. The default is `TrainSettings()`.
        methods: The names of the methods to run, in any case. The default is all that support the objective.
        reference: The one of `methods` from which paired differences are measured. The default is the first.
        folds: The number of folds of `site`, stratified by class and split by participant.
        tune_on: Another labeled site, on which each baseline's setting is selected from its candidates.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        progress: Called after each method.

    Returns:
        One result for each method, in the order of `methods`.

    Raises:
        ArgumentError: A method is unknown or does not support the objective, or `folds` is out of range.
        DataError: A cohort has no diagnoses or another recipe, or `site` shares scans with another cohort.
        DeviceError: `device` is not available.
    """
    settings, site = settings or TrainSettings(), site.select_labeled()
    if settings.objective == "regression":
        baselines = _find_baselines(methods, REGRESSION_BASELINES, "With --objective regression, method")
    else:
        baselines = _find_baselines(methods, BASELINES, "method")
    reference_name = _find_baselines([reference] if reference else None, baselines, "reference")[0].name
    tuning_site = None if tune_on is None else tune_on.select_labeled()
    for cohort in filter(None, (site, tuning_site)):
        cohort.check_recipe(source.recipe)
        check_fold_count(folds, cohort)
    other_digests = {
        prepared.digest for cohort in (source, tuning_site) if cohort for prepared in cohort.scans
    }
    if shared_count := sum(prepared.digest in other_digests for prepared in site.scans):
        raise DataError(
            f"The site shares {format_count(shared_count, 'scan')} with the source or the tuning site. "
            "Remove the overlap."
        )

    evaluator = BaselineEvaluator(BaselineContext(source, settings, create_runtime(device)))
    selected_settings, scored = {}, {}
    for done, baseline in enumerate(baselines):
        progress(ProgressEvent("compare", done, len(baselines)))
        selected_settings[baseline.name] = evaluator.select_setting(baseline, tuning_site)
        scored[baseline.name] = evaluator.cross_validate(
            baseline, site, selected_settings[baseline.name], folds
        )
    progress(ProgressEvent("compare", len(baselines), len(baselines)))
    return [
        ComparisonResult(
            baseline.name,
            baseline.needs,
            selected_settings[baseline.name] if len(baseline.candidates) > 1 else None,
            scored[baseline.name].compute_metrics(),
            compute_cohort_evidence(scored[baseline.name], site),
            None
            if baseline.name == reference_name
            else compute_comparison(scored[baseline.name], scored[reference_name], reference_name),
        )
        for baseline in baselines
    ]
