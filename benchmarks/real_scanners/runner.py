"""Train on one real scanner, adapt to the others without labels, and print the tables. The run resumes.

default     the default method and the ridge baselines: every source, class mix and seed
privacy     the default method with the noise of a private round: London as the source, cohorts as they are
ablations   the default method with one part removed: London as the source, every class mix, first two seeds
networks    all other baselines: London as the source, cohorts as they are, first seed
diagnoses   the two real diagnoses, cross-validated within their scanners
mixed       one site with all three scanners, against three sites: first three seeds
age         brain age as a regression
"""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import torch

from attune.cohort.splits import assign_folds
from attune.training.tuning import tune_process
from attune.utils.parallel import get_core_count
from benchmarks.real_scanners import methods, tables, tasks
from benchmarks.real_scanners.brain_age import run_brain_age
from benchmarks.real_scanners.mixed_site import run_mixed_site
from benchmarks.real_scanners.tables import DIAGNOSIS_SCANNERS, STORE

_PARTS = ("default", "privacy", "ablations", "diagnoses", "mixed", "age", "networks")
_FOLD_COUNT = 5
_ABLATION_SEED_COUNT, _MIXED_SEED_COUNT = 2, 3
_NATURAL = (None,)


def run_transfer(
    task: str, source: str, seed: int, mixes_by_method: Mapping[str, Sequence[float | None]]
) -> None:
    models = methods.SourceModels(tasks.draw_source(task, source, seed), seed)
    for site in (scanner for scanner in tasks.SCANNERS if scanner != source):
        test = tasks.load_test_cohort(task, site)
        for name, mixes in mixes_by_method.items():
            for mix in mixes:
                cohort = tasks.draw_cohort(task, site, mix, seed)
                STORE.compute_if_missing(
                    (name, task, source, site, mix, seed), partial(models.run_method, name, cohort, test)
                )


def run_diagnosis(scanner: str, seed: int) -> None:
    def cross_validate() -> dict:
        cohort = tasks.load_diagnosis_cohort(scanner)
        folds = assign_folds(cohort.split_groups, tasks.get_labels(cohort).tolist(), _FOLD_COUNT, seed=seed)
        probabilities, learned = {}, []
        for fold in range(_FOLD_COUNT):
            training, test = (cohort.subset(np.flatnonzero(rows)) for rows in (folds != fold, folds == fold))
            models = methods.SourceModels(training, seed)
            for name in (methods.UNADAPTED, "Ridge"):
                for setting, result in models.run_method(name, training, test).items():
                    column = probabilities.setdefault(f"{name} {setting}".strip(), np.zeros(len(cohort)))
                    column[folds == fold] = result["probabilities"]
                    learned += [result["learned"]] if "learned" in result else []
        return {"probabilities": {name: p.tolist() for name, p in probabilities.items()}, "learned": learned}

    STORE.compute_if_missing(("diagnosis", scanner, seed), cross_validate)


def run_in_sequence(jobs: Sequence[Callable[[], None]]) -> None:
    """Jobs on the same scans share a process, and therefore its cache of registrations."""
    torch.set_num_threads(1)
    tune_process()
    for job in jobs:
        job()


def _select_methods(
    parts: Sequence[str], task: str, source: str, seed: int
) -> dict[str, Sequence[float | None]]:
    """Return the class mixes on which each method runs for this task, source and seed."""
    is_london = source == tasks.SCANNERS[0]
    is_headline, mixes = is_london and task in tasks.TASKS, tasks.MIXES if task in tasks.TASKS else _NATURAL
    selected = {}
    if "default" in parts and (is_london or task in tasks.TASKS):
        selected |= {methods.UNADAPTED: _NATURAL} | dict.fromkeys(
            (methods.DEFAULT, *methods.CLASSICAL_BASELINES), mixes
        )
    if "privacy" in parts and is_headline:
        selected |= dict.fromkeys(methods.PRIVACY_VARIANTS, _NATURAL)
    if "ablations" in parts and is_headline and seed < _ABLATION_SEED_COUNT:
        selected |= dict.fromkeys(methods.ABLATIONS, mixes)
    return selected


def plan_jobs(
    parts: Sequence[str], seeds: Sequence[int], sources: Sequence[str]
) -> Iterator[list[Callable[[], None]]]:
    for task in (*tasks.TASKS, tasks.HELD_OUT_TASK):
        jobs = [
            partial(run_transfer, task, source, seed, selected)
            for source, seed in product(sources, seeds)
            if (selected := _select_methods(parts, task, source, seed))
        ]
        if "mixed" in parts and task in tasks.TASKS:
            jobs += [
                partial(STORE.compute_if_missing, ("mixed", task, seed), partial(run_mixed_site, task, seed))
                for seed in seeds[:_MIXED_SEED_COUNT]
            ]
        yield jobs
    if "age" in parts:
        yield [partial(STORE.compute_if_missing, ("age",), run_brain_age)]
    if "diagnoses" in parts:
        yield [partial(run_diagnosis, scanner, seed) for scanner in DIAGNOSIS_SCANNERS for seed in seeds]
    network_methods = dict.fromkeys((methods.COMPACT, *methods.LABEL_FREE_BASELINES), _NATURAL)
    for task in tasks.TASKS * ("networks" in parts):
        yield [partial(run_transfer, task, tasks.SCANNERS[0], seeds[0], network_methods)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=_PARTS, help="default: all; `tables` only prints")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--sources", nargs="+", choices=tasks.SCANNERS, default=tasks.SCANNERS)
    parser.add_argument("--processes", type=int, default=get_core_count())
    arguments = parser.parse_args()
    for scanner in tasks.SCANNERS:
        for task in (*tasks.TASKS, tasks.HELD_OUT_TASK):
            tasks.load_test_cohort(task, scanner)
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run_in_sequence, plan_jobs(arguments.parts, range(arguments.seeds), arguments.sources)))
    tables.print_tables(range(arguments.seeds))
