"""Brain age, trained on London and adapted with sex alone. The sites' ages are used only for scoring."""

from dataclasses import replace

import numpy as np

import attune
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.target_encoding import encode_values
from benchmarks.real_scanners import tasks
from benchmarks.result_store import Metrics


def _load_age_cohort(scanner: str) -> PreparedCohort:
    cohort = tasks.load_scanner(scanner)
    scans = (
        replace(item, scan=replace(item.scan, label=str(item.scan.age), age=None)) for item in cohort.scans
    )
    return replace(cohort, scans=tuple(scans), label_column="age")


def run_brain_age() -> dict[str, Metrics]:
    """Return the errors in years and the interval's coverage, for each site before and after adaptation."""
    source, results = _load_age_cohort(tasks.SCANNERS[0]), {}
    base = attune.train(source, attune.TrainSettings(objective="regression"))
    for scanner in tasks.SCANNERS[1:]:
        cohort = _load_age_cohort(scanner)
        ages, site = encode_values(cohort), cohort.remove_labels()
        for name, model in (("unadapted", base), ("adapted", attune.adapt(base, site, source))):
            estimates, low, high = attune.predict(model, site).estimates.T
            results[f"{scanner}, {name}"] = {
                "error": np.abs(estimates - ages).mean(),
                "bias": (estimates - ages).mean(),
                "coverage": 100 * np.mean((low <= ages) & (ages <= high)),
            }
    return results
