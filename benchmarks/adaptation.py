"""Adaptation of the `compact` preset to simulated scanners, against the baselines and its own ablations.

It resumes, and uses one process for each core.

python -m benchmarks.adaptation          # the reported sites and seeds
python -m benchmarks.adaptation --tune   # each baseline's three settings, on the tuning sites
python -m benchmarks.adaptation --report # the tables, from the stored results
"""

import argparse
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import torch

from attune.baselines.compare import BaselineEvaluator
from attune.baselines.context import BaselineContext, Classifier
from attune.baselines.registry import BASELINES, Baseline
from attune.methods.target_encoding import make_samples
from attune.metrics import classification as metrics
from attune.schema.settings import TrainSettings
from attune.simulate.cohort_generator import Hospital
from attune.training.runtime import create_runtime
from benchmarks import ablations, adaptation_tables, cohorts
from benchmarks.adaptation_tables import BENCHMARK_DISEASES, RESULTS, TUNING_SEED
from benchmarks.result_store import Metrics

# Mixup and RSC are measured by benchmarks.priors, and the default with its ablations.
_BASELINES = [baseline for baseline in BASELINES if baseline.name not in ("Mixup", "RSC", "Attune")]


class Experiment:
    """One disease and seed: a source, its models, and the sites that they are scored on."""

    def __init__(self, disease: str, seed: int) -> None:
        self.disease, self.seed = disease, seed
        self.context = BaselineContext(
            cohorts.load_source_cohort(disease, seed),
            TrainSettings(preset="compact", seed=seed),
            create_runtime(),
        )
        self.evaluator = BaselineEvaluator(self.context)

    def score_classifier(self, hospital: Hospital, classifier: Classifier) -> Metrics:
        test = cohorts.load_test_cohort(hospital, self.disease, self.seed)
        labels = make_samples(test, classes=self.context.classes).labels
        return metrics.compute_classification_metrics(labels, classifier(test.remove_labels()))

    def measure_baseline(self, hospital: Hospital, baseline: Baseline, setting: float) -> Metrics:
        site = cohorts.load_site_cohort(hospital, self.disease, self.seed)
        return self.score_classifier(hospital, self.evaluator.fit_baseline(baseline, site, setting))

    def measure_variant(self, hospital: Hospital, variants: ablations.Variants, name: str) -> Metrics:
        classifier, extra_metrics = variants.fit(name)
        return self.score_classifier(hospital, classifier) | extra_metrics

    def iterate_measurements(
        self, hospital: Hospital, parts: list[str]
    ) -> Iterator[tuple[str, Callable[[], Metrics]]]:
        if "tune" in parts:
            for baseline in _BASELINES:
                for setting in baseline.candidates if baseline.candidates[1:] else ():
                    yield (
                        f"{baseline.name}={setting}",
                        partial(self.measure_baseline, hospital, baseline, setting),
                    )
        variants = ablations.Variants(
            self.context, cohorts.load_site_cohort(hospital, self.disease, self.seed), hospital
        )
        if "default" in parts:
            yield "Attune", partial(self.measure_variant, hospital, variants, "Attune")
        for name in ablations.NAMES:
            if "ablations" in parts or name in parts:
                yield name, partial(self.measure_variant, hospital, variants, name)
        for baseline in _BASELINES:
            if "baselines" in parts or baseline.name in parts:
                yield (
                    baseline.name,
                    partial(self.measure_baseline, hospital, baseline, baseline.candidates[0]),
                )


def run_case(parts: list[str], case: tuple[int, str]) -> None:
    torch.set_num_threads(1)
    seed, disease = case
    experiment = Experiment(disease, seed)
    for hospital in cohorts.REPORTED_SITES if seed in cohorts.REPORTED_SEEDS else cohorts.TUNING_SITES:
        for name, measure in experiment.iterate_measurements(hospital, parts):
            RESULTS.compute_if_missing((disease, seed, hospital.name, name), measure)
        print(f"done: {disease}, seed {seed}, {hospital.name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--report", action="store_true")
    parser.add_argument(
        "--parts", nargs="+", default=["default", "ablations", "baselines"], help="or single rows, by name"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=cohorts.REPORTED_SEEDS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    seeds, parts = ([TUNING_SEED], ["tune"]) if arguments.tune else (arguments.seeds, arguments.parts)
    if not arguments.report:
        with ProcessPoolExecutor(arguments.jobs) as pool:
            list(pool.map(partial(run_case, parts), product(seeds, BENCHMARK_DISEASES)))
    if arguments.tune:
        adaptation_tables.print_tuning(_BASELINES)
    else:
        adaptation_tables.print_results(_BASELINES, ablations.NAMES)


if __name__ == "__main__":
    main()
