"""Localization of a simulated lesion by the SHAP maps, and the time and memory of explanations.

python -m benchmarks.explain localization  real brains with a simulated lesion at three locations, and two controls
python -m benchmarks.explain speed         one full-size head, with and without priors
python -m benchmarks.explain memory        class priors over a cohort, and over one ten times as large
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from scipy import stats

from attune.bundle.serialization import Bundle
from attune.explain.atlas import Atlas, read_atlas
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.dataset.records import PreparedCohort
from attune.imaging.volume import Volume
from attune.methods.prior_training import compute_class_priors
from attune.methods.target_encoding import make_samples
from attune.presets.network_factory import restore_network
from attune.schema.settings import TrainSettings
from attune.simulate import anatomy
from attune.simulate.cohort_generator import Hospital
from attune.simulate.diseases import DISEASES, Disease, Lesion, compute_lesion_maps, make_bilateral
from attune.training.runtime import create_runtime
from attune.workflows.explain import explain, iterate_explanations
from attune.workflows.train import train
from attune.workflows.train_network import train_network
from benchmarks import cohorts

ATLAS = cohorts.BRAINS_DIRECTORY.parent / "cerebra/atlas.nii.gz"
HEAD = cohorts.BRAINS_DIRECTORY.parent / "heads/IXI533-Guys-1066-T1.nii.gz"
SEED = cohorts.REPORTED_SEEDS[0]
DEFAULT_DISEASE = DISEASES["alzheimer"]
LESIONS = {
    "medial temporal, ventricles": DEFAULT_DISEASE.lesions,
    "moved: medial occipital": make_bilateral(Lesion((10, -68, 14), (16, 28, 26), shrink=0.5, darken=0.1)),
    "left medial temporal only": tuple(lesion for lesion in DEFAULT_DISEASE.lesions if lesion.center[0] < 0),
}
# Test scans have these severities in equal numbers. Those from 0.5 up count as patients, as in training.
SEVERITIES = (0.0, 0.3, 0.6, 0.9, 1.2)
# A region is affected if this fraction of it lies inside a lesion.
MIN_AFFECTED_FRACTION = 0.2
CONTROL_COUNT = 3
RUNTIME = create_runtime()


def find_affected_regions(lesions: tuple[Lesion, ...], atlas: Atlas) -> np.ndarray:
    inside = compute_lesion_maps(tuple(replace(lesion, shrink=1) for lesion in lesions))[0].numpy()
    on_grid = Volume(inside, anatomy.ANATOMY_GRID.affine).resample(cohorts.GRID.shape, cohorts.GRID.affine)
    return atlas.compute_scores(on_grid[None])[0] >= MIN_AFFECTED_FRACTION


def measure_localization(
    model: Bundle, test: PreparedCohort, atlas: Atlas, is_affected: np.ndarray
) -> tuple[float, ...]:
    """Return the number of affected regions among the ten largest effects, and the rank correlation and
    slope of their summed scores against severity."""
    scores = np.array(
        [
            atlas.compute_scores(explanation.shap[1:])[0]
            for _, explanation in iterate_explanations(model, test, RUNTIME)
        ]
    )
    severity = np.array([float(prepared.scan.label) for prepared in test.scans])
    separation = stats.ttest_ind(scores[severity >= 0.5], scores[severity == 0]).statistic
    evidence = scores[:, is_affected] @ atlas.volumes_ml[is_affected]
    hits = is_affected[np.argsort(-separation)[:10]].sum()
    return hits, stats.spearmanr(evidence, severity).statistic, stats.linregress(severity, evidence).slope


def randomize_weights(model: Bundle, rng: np.random.Generator) -> Bundle:
    """Replace each weight tensor with noise of the same standard deviation."""
    learned = {k: v for k, v in model.tensors.items() if k.endswith("weight") and v.ndim > 1}
    randomized = {k: rng.normal(0, v.std(), v.shape).astype(v.dtype) for k, v in learned.items()}
    return Bundle(model.manifest, model.tensors | randomized)


def shuffle_labels(cohort: PreparedCohort, rng: np.random.Generator) -> PreparedCohort:
    labels = rng.permutation([prepared.scan.label for prepared in cohort.scans]).tolist()
    pairs = zip(cohort.scans, labels, strict=True)
    return replace(cohort, scans=tuple(replace(p, scan=replace(p.scan, label=label)) for p, label in pairs))


def train_models(source: PreparedCohort, *, controls: bool) -> Iterator[tuple[str, Bundle]]:
    settings, rng = TrainSettings(preset="compact", seed=SEED), np.random.default_rng(SEED)
    yield "priors", train(source, TrainSettings(preset="compact", seed=SEED, priors=True))
    yield "no priors", (plain := train_network(source, settings, RUNTIME))
    for _ in range(CONTROL_COUNT * controls):
        yield "random weights", randomize_weights(plain, rng)
    for _ in range(CONTROL_COUNT * controls):
        yield "shuffled labels", train_network(shuffle_labels(source, rng), settings, RUNTIME)


def report_localization() -> None:
    atlas = read_atlas(ATLAS, cohorts.GRID)
    print(
        "| Lesion | Affected regions | Model | Of the top 10 | Spearman with severity | Log odds for each unit |"
    )
    print("|---|---|---|---|---|---|")
    for name, lesions in LESIONS.items():
        source = cohorts.load_simulated_cohort(
            Hospital("source", 180), Disease(lesions, DEFAULT_DISEASE.severity), SEED, 0
        )
        graded = Disease(lesions, {str(severity): (severity, severity) for severity in SEVERITIES})
        test, is_affected = (
            cohorts.load_simulated_cohort(Hospital("test", 90), graded, SEED, 2),
            find_affected_regions(lesions, atlas),
        )
        for kind, model in train_models(source, controls=lesions == DEFAULT_DISEASE.lesions):
            hits, rho, slope = measure_localization(model, test, atlas, is_affected)
            print(
                f"| {name} | {is_affected.sum()} of {len(is_affected)} | {kind} | {hits} | {rho:.2f} | {slope:.2f} |",
                flush=True,
            )


def report_speed() -> None:
    source, head = (
        cohorts.load_source_cohort("alzheimer3", SEED),
        open_cohort(HEAD, cohorts.GRID, labels=False),
    )
    atlas = read_atlas(ATLAS, cohorts.GRID)
    for name, priors in {"priors": True, "no priors": False}.items():
        model = train(
            source, TrainSettings(preset="compact", epochs=2, priors=priors)
        )  # the weights do not change the time
        times = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as directory:
                started = time.perf_counter(), time.process_time()
                explain(model, head, Path(directory), RUNTIME, atlas=atlas)
                times.append((time.perf_counter() - started[0], time.process_time() - started[1]))
        wall, cpu = np.median(times, 0)
        print(f"{name}: {wall:.1f} s ({cpu:.1f} s of CPU) to write all maps, scores and pages")


def report_memory() -> None:
    source = cohorts.load_source_cohort("alzheimer3", SEED)
    model = train_network(source, TrainSettings(preset="compact", epochs=2), RUNTIME)
    network, classes = restore_network(model.manifest, model.tensors), model.manifest.classes
    samples, resident = make_samples(source, classes=classes), []
    runtime = create_runtime(progress=lambda _: resident.append(psutil.Process().memory_info().rss))
    for scans in (100, 1000):
        resident.clear()
        started = time.process_time()
        compute_class_priors(network, samples[np.arange(scans) % len(samples)], classes, runtime)
        print(f"{scans} scans: {max(resident) / 2**20:.0f} MiB, {time.process_time() - started:.1f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {"localization": report_localization, "speed": report_speed, "memory": report_memory}
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
