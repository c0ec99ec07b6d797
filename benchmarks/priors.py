"""Accuracy of models with and without priors at unseen sites. Real brains, simulated disease and scanners.

python -m benchmarks.priors [--disease NAME] [--seeds N ...] [--rows NAME ...]

It resumes: remove benchmarks/out/priors to measure again.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product

import numpy as np

from attune.baselines.attune_variants import select_active_model
from attune.baselines.mixup import train_with_mixup
from attune.baselines.rsc import train_with_rsc
from attune.bundle.serialization import Bundle
from attune.imaging.dataset.records import PreparedCohort
from attune.schema.settings import AdaptSettings, TrainSettings
from attune.simulate.cohort_generator import Hospital
from attune.training.runtime import Runtime, create_runtime
from attune.workflows.adapt import adapt
from attune.workflows.evaluate import evaluate
from attune.workflows.train import train
from attune.workflows.train_network import train_network
from benchmarks import cohorts
from benchmarks.result_store import Metrics, ResultStore, print_markdown

TRAINERS: dict[str, Callable[[PreparedCohort, TrainSettings, Runtime], Bundle]] = {
    "baseline": train_network,
    "attention": lambda source, settings, runtime: train(source, settings.replace(attention=True), runtime),
    "priors": lambda source, settings, runtime: train(source, settings.replace(priors=True), runtime),
    "mixup": partial(train_network, trainer=train_with_mixup),
    "rsc": partial(train_network, trainer=train_with_rsc),
}
ROWS = (*TRAINERS, "baseline+adapt", "priors+adapt")
RESULTS = ResultStore(cohorts.OUTPUT_DIRECTORY / "priors")
SITES = [site.name for site in cohorts.REPORTED_SITES]


@cache
def train_model(disease: str, seed: int, name: str) -> Bundle:
    return TRAINERS[name](
        cohorts.load_source_cohort(disease, seed),
        TrainSettings(preset="compact", seed=seed),
        create_runtime(),
    )


def measure_row(disease: str, seed: int, row: str, site: Hospital) -> Metrics:
    """A site whose adapted model is not accepted keeps the base model, as it would in a round."""
    model = base = train_model(disease, seed, row.removesuffix("+adapt"))
    if row.endswith("+adapt"):
        scans, source = (
            cohorts.load_site_cohort(site, disease, seed),
            cohorts.load_source_cohort(disease, seed),
        )
        adapted = adapt(base, scans, source, AdaptSettings(seed=seed))
        model = select_active_model(base, adapted)
    return evaluate(model, cohorts.load_test_cohort(site, disease, seed)).metrics | {
        "adapted": model is not base
    }


def format_rows(disease: str, seeds: list[int], rows: list[str]) -> Iterator[list[str]]:
    def load_percentages(row: str, metric: str = "accuracy") -> np.ndarray:
        """(seeds, sites)"""
        return 100 * np.array(
            [[RESULTS.load_metrics(disease, s, row, site)[metric] for site in SITES] for s in seeds]
        )

    def summarize_shifted_sites(values: np.ndarray) -> tuple[float, float]:
        """The first site has the source's scanner, so it is left out."""
        return cohorts.compute_interval(values[:, 1:].mean(1))

    for row in rows:
        gain = (
            "{:+.1f} ± {:.1f}".format(
                *summarize_shifted_sites(load_percentages(row) - load_percentages(rows[0]))
            )
            if row != rows[0]
            else ""
        )
        others = [
            f"{summarize_shifted_sites(load_percentages(row, metric))[0] / 100:.2f}"
            for metric in ("macro_f1", "mcc")
        ]
        by_site = [f"{accuracy:.0f}" for accuracy in load_percentages(row).mean(0)]
        yield [
            row,
            "{:.1f} ± {:.1f}".format(*summarize_shifted_sites(load_percentages(row))),
            gain,
            *others,
            *by_site,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--disease", default="alzheimer3")
    parser.add_argument("--seeds", nargs="+", type=int, default=cohorts.REPORTED_SEEDS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    for seed, row in product(arguments.seeds, arguments.rows):
        for site in cohorts.REPORTED_SITES:
            RESULTS.compute_if_missing(
                (arguments.disease, seed, row, site.name),
                partial(measure_row, arguments.disease, seed, row, site),
            )
        accuracies = [RESULTS.load_metrics(arguments.disease, seed, row, site)["accuracy"] for site in SITES]
        print(f"seed {seed}, {row}:", *(f"{100 * accuracy:.0f}" for accuracy in accuracies), flush=True)
    header = ["Model", "Accuracy", f"Over {arguments.rows[0]}", "Macro-F1", "MCC", *SITES]
    print_markdown(header, format_rows(arguments.disease, arguments.seeds, arguments.rows))


if __name__ == "__main__":
    main()
