"""One site that mixes the three scanners, against three separate sites. A third of London is at the site."""

from dataclasses import replace

import numpy as np

import attune
from attune.baselines.attune_variants import select_active_model
from attune.cohort.splits import get_unstratified_validation_mask
from attune.imaging.dataset.records import PreparedCohort
from attune.metrics.classification import compute_balanced_accuracy
from benchmarks.real_scanners import tasks
from benchmarks.result_store import Metrics

SEPARATE = "Three sites"
# The scanner name that each variant gives a scan of `scanner`.
VARIANTS = {
    "One site, scanners named": lambda scanner: scanner,
    "One site, scanners detected": lambda _: None,
    "One site, taken as one scanner": lambda _: "all",
}


def _name_scans(cohort: PreparedCohort, scanner: str, name: str | None) -> PreparedCohort:
    """The cohorts reuse participant ids, so `scanner` is added to each."""
    scans = (
        replace(item, scan=replace(item.scan, scanner=name), split_group=f"{scanner}-{item.split_group}")
        for item in cohort.scans
    )
    return replace(cohort, scans=tuple(scans))


def run_mixed_site(task: str, seed: int) -> dict[str, Metrics]:
    """Return each variant's mean balanced accuracy over the scanners, and its count of fitted scanners."""
    london = tasks.SCANNERS[0]
    participants = np.array(tasks.load_scanner(london).split_groups)
    held_out = participants[
        get_unstratified_validation_mask(participants.tolist(), fraction=1 / 3, seed=seed)
    ]

    def select_participants(cohort: PreparedCohort, scanner: str, *, at_site: bool = True) -> PreparedCohort:
        is_at_site = np.isin(cohort.split_groups, held_out) | (scanner != london)
        return cohort.subset(np.flatnonzero(is_at_site == at_site))

    source = select_participants(tasks.draw_source(task, london, seed), london, at_site=False)
    base = attune.train(source, attune.TrainSettings(seed=seed))
    sites = {
        name: select_participants(tasks.draw_cohort(task, name, None, seed), name) for name in tasks.SCANNERS
    }
    tests = {name: select_participants(tasks.load_test_cohort(task, name), name) for name in tasks.SCANNERS}

    def adapt_model(site: PreparedCohort) -> attune.Bundle:
        return select_active_model(base, attune.adapt(base, site.remove_labels(), source, force=True))

    def score_model(model: attune.Bundle, test: PreparedCohort) -> tuple[float, float]:
        predictions = attune.predict(model, test.remove_labels())
        accuracy = compute_balanced_accuracy(tasks.get_labels(test), predictions.probabilities.argmax(1))
        return 100 * accuracy, 100 * predictions.unusual.mean()

    def summarize_scores(scores: list[tuple[float, float]], scanner_count: int) -> Metrics:
        accuracy, withheld = np.mean(scores, axis=0)
        return {"accuracy": accuracy, "withheld": withheld, "scanners": scanner_count}

    results = {
        SEPARATE: summarize_scores([score_model(adapt_model(sites[name]), tests[name]) for name in sites], 3)
    }
    for variant, get_name in VARIANTS.items():
        scans = (
            scan for name, site in sites.items() for scan in _name_scans(site, name, get_name(name)).scans
        )
        model = adapt_model(PreparedCohort(tasks.GRID, tuple(scans)))
        scores = [score_model(model, _name_scans(test, name, get_name(name))) for name, test in tests.items()]
        results[variant] = summarize_scores(scores, len(model.manifest.scanners))
    return results
