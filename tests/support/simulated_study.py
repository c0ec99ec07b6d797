"""A simulated study at 8 mm, and a model trained on it in seconds."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from attune.imaging.dataset.builder import open_cohort
from attune.schema.recipe import Recipe
from attune.schema.settings import TrainSettings
from attune.simulate.anatomy import load_template_brain
from attune.simulate.cohort_generator import Hospital, generate_cohort
from attune.simulate.diseases import DISEASES
from attune.simulate.scanners import Scanner
from attune.simulate.study import SOURCE_SCANNER, generate_study_cohort, write_cohort
from attune.workflows.train import train

RECIPE = Recipe(voxel_size=8)
NORTH = Scanner(shading=0.03, seed=1)


@dataclass(frozen=True)
class Study:
    model: Path
    source: Path
    # 32 participants each, with no diagnoses.
    north: Path
    south: Path


@cache
def get_tiny_study(parent: Path) -> Study:
    """Return the study in ATTUNE_TEST_STUDY or under `parent`, and create it if it does not exist."""
    directory = Path(os.environ.get("ATTUNE_TEST_STUDY", parent / "tiny-study"))
    if not (directory / "base.attune").exists():
        _write_study(directory)
    return Study(directory / "base.attune", directory / "source", directory / "north", directory / "south")


def write_scans(directory, hospital, *, labels, rng=None):
    rng = rng or np.random.default_rng(1)
    scans = generate_cohort(hospital, DISEASES["alzheimer"], [load_template_brain()], RECIPE, rng)
    write_cohort(directory, scans, RECIPE, labels=labels)
    return directory


def open_source_like_cohort(directory, name, scan_count, *, patient_fraction=None, labels=True, seed=1):
    """Simulate and open new participants on the source scanner of `attune.simulate_study`."""
    hospital, rng = Hospital(name, scan_count, SOURCE_SCANNER, patient_fraction), np.random.default_rng(seed)
    scans = generate_study_cohort(hospital, DISEASES["alzheimer"], [load_template_brain()], RECIPE, rng)
    write_cohort(directory, scans, RECIPE, labels=labels)
    return open_cohort(directory, RECIPE)


def _write_study(directory):
    rng = np.random.default_rng(0)
    for hospital in (
        Hospital("source", 100),
        Hospital("north", 32, NORTH),
        Hospital("south", 32, Scanner(contrast=0.05, seed=2)),
    ):
        write_scans(directory / hospital.name, hospital, labels=hospital.name == "source", rng=rng)
    base = train(
        open_cohort(directory / "source", RECIPE), TrainSettings(preset="compact", epochs=6, priors=False)
    )
    # The tests must not depend on whether so small a model learns.
    base.with_manifest(learned=True).save(directory / "base.attune")
