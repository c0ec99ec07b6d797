"""The coverage of the bootstrap intervals in simulation, and the error of private evaluation on real scanners.

python -m benchmarks.evidence coverage|private
"""

import sys
from dataclasses import replace

import numpy as np

import attune
from attune.imaging.dataset.records import PreparedCohort
from attune.metrics.bootstrap import estimate_differences, estimate_metrics
from attune.metrics.paired_result import PairedResult
from attune.privacy import accountant
from attune.training.runtime import create_runtime
from attune.workflows.adapt import adapt
from attune.workflows.private_evaluation import compute_paired_outputs, evaluate_privately
from benchmarks.real_scanners import tasks
from tests.support.scored_scans import SCENARIOS, compute_differences, measure_coverage

_COHORT_COUNT, _RELEASE_COUNT = 1000, 50
# Results are reported separately for cohorts with a class smaller than this.
_SMALL_CLASS_SIZE = 10


def report_coverage() -> None:
    for name, (participant_count, options) in SCENARIOS.items():
        values = measure_coverage(
            lambda first, _: estimate_metrics(first),
            lambda first, _: first.compute_metrics(),
            participant_count,
            _COHORT_COUNT,
            **options,
        )
        differences = measure_coverage(
            estimate_differences, compute_differences, participant_count, _COHORT_COUNT, **options
        )
        print(name, {metric: (values[metric], differences[metric]) for metric in values}, flush=True)


def _load_age_cohort(scanner: str) -> PreparedCohort:
    cohort = tasks.load_scanner(scanner)
    scans = (
        replace(item, scan=replace(item.scan, label=str(item.scan.age), age=None)) for item in cohort.scans
    )
    return replace(cohort, scans=tuple(scans), label_column="age")


def _compare_results(private: PairedResult, exact: PairedResult) -> list[tuple[float, bool, float]]:
    """Return the error, the coverage and the width of each estimate of `private`."""
    pairs = [(getattr(private, key), getattr(exact, key).value) for key in ("base", "adapted", "difference")]
    return [
        (item.value - value, item.low <= value <= item.high, item.high - item.low) for item, value in pairs
    ]


def report_private_evaluation() -> None:
    """Adapt from London to each site, then evaluate on the same people, at the default budget."""
    round_multiplier, evaluation_multiplier = (
        accountant.compute_noise_multiplier(accountant.DEFAULT_EPSILON, accountant.DEFAULT_DELTA, fraction)
        for fraction in (accountant.ROUND_FRACTION, accountant.EVALUATION_FRACTION)
    )
    runtime, (source_name, *site_names) = create_runtime(), tasks.SCANNERS
    rows: dict[str, list] = {}
    for task in (*tasks.TASKS, "brain age"):
        if task == "brain age":
            source, sites = _load_age_cohort(source_name), list(map(_load_age_cohort, site_names))
        else:
            source = tasks.draw_source(task, source_name, 0)
            sites = [tasks.draw_cohort(task, name, mix, 0) for name in site_names for mix in tasks.MIXES]
        base = attune.train(
            source, attune.TrainSettings(objective="regression" if task == "brain age" else None)
        )
        for site in sites:
            model = adapt(
                base, site.remove_labels(), source, allow_unlearned=True, noise_multiplier=round_multiplier
            )
            exact = evaluate_privately(base, model, site, None, runtime)
            outputs, group = compute_paired_outputs(base, model, site, runtime), task
            if base.manifest.classes:
                is_small = np.bincount(tasks.get_labels(site)).min() < _SMALL_CLASS_SIZE
                group = "classification, a small class" if is_small else "classification"
            releases = [
                _compare_results(outputs.release_result(evaluation_multiplier), exact)
                for _ in range(_RELEASE_COUNT)
            ]
            rows.setdefault(group, []).extend(releases)
            print(task, len(site), exact.adapted.format(), np.mean(releases, 0)[1].round(3), flush=True)
    for group, releases in rows.items():
        errors, is_covered, widths = np.transpose(releases, (2, 0, 1))
        print(f"{group}, {len(releases) // _RELEASE_COUNT} cohorts (base, adapted, difference):")
        for title, values in {
            "bias": errors,
            "error": abs(errors),
            "coverage": is_covered,
            "width": widths,
        }.items():
            print(f"  {title}: {values.mean(0).round(3)}")


if __name__ == "__main__":
    {"coverage": report_coverage, "private": report_private_evaluation}[sys.argv[1]]()
