"""Adapt an imported MONAI DenseNet, trained on London, to the other real scanners with each method.

pip install ./examples/attune-monai
python -m benchmarks.imported_network [TASK ...]
"""

import sys
from dataclasses import replace

import numpy as np
import torch
from attune_monai import PRESET
from attune_monai.train import train_densenet

import attune
from attune.imaging.dataset.records import PreparedCohort
from attune.metrics.classification import compute_balanced_accuracy
from attune.presets.registry import register_preset
from benchmarks.real_scanners import tasks

CLASSES = [tasks.NEGATIVE, tasks.POSITIVE]
METHODS = ("statistics", "scanner_correction")
_EPOCHS = 12


def score_model(model: attune.Bundle, test: PreparedCohort) -> float:
    predictions = attune.predict(model, test.remove_labels()).probabilities.argmax(1)
    return 100 * compute_balanced_accuracy(tasks.get_labels(test), predictions)


def run_task(task: str) -> None:
    source, weights = tasks.draw_source(task, "london", seed=0), tasks.DIRECTORY / f"densenet-{task}.pt"
    if not weights.exists():
        torch.save(train_densenet(source, CLASSES, _EPOCHS).state_dict(), weights)
    models = {method: attune.import_model(weights, source, method, CLASSES) for method in METHODS}
    for scanner in tasks.SCANNERS[1:]:
        test = tasks.load_test_cohort(task, scanner)
        site = tasks.draw_cohort(task, scanner, None, seed=0).remove_labels()
        scores = {"unadapted": score_model(models[METHODS[0]], test)} | {
            method: score_model(attune.adapt(model, site, source, force=True), test)
            for method, model in models.items()
        }
        print(task, scanner, {name: float(np.round(score, 1)) for name, score in scores.items()}, flush=True)


def main() -> None:
    for method in METHODS:
        register_preset(replace(PRESET, name=method, default_method=method))
    for task in sys.argv[1:] or tasks.TASKS:
        run_task(task)


if __name__ == "__main__":
    main()
