"""Disjoint cohorts at 8 mm with a large lesion, which every working baseline detects."""

import numpy as np
import pytest

from attune.baselines.compare import BaselineEvaluator
from attune.baselines.context import BaselineContext
from attune.imaging.dataset.builder import open_cohort
from attune.schema.settings import TrainSettings
from attune.simulate.anatomy import load_template_brain
from attune.simulate.cohort_generator import Hospital, generate_cohort
from attune.simulate.diseases import Disease, Lesion, make_bilateral
from attune.simulate.scanners import Scanner
from attune.simulate.study import write_cohort
from tests.support.factories import CPU, RECIPE

LESIONS = make_bilateral(Lesion((36, -20, -4), (22, 30, 22), shrink=0.5, darken=0.1))
DISEASE = Disease(LESIONS, {"CN": (0, 0), "AD": (1.2, 1.8)})
SHIFTED_SCANNER = Scanner(contrast=0.15, shading=0.15, distortion=2, seed=1)


@pytest.fixture(scope="package")
def study_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("baselines"), np.random.default_rng(0)
    for hospital in (
        Hospital("source", 60),
        Hospital("same", 24),
        Hospital("same-test", 24),
        Hospital("shifted", 24, SHIFTED_SCANNER),
        Hospital("shifted-test", 24, SHIFTED_SCANNER),
    ):
        scans = generate_cohort(hospital, DISEASE, [load_template_brain()], RECIPE, rng)
        write_cohort(directory / hospital.name, scans, RECIPE)
    return directory


@pytest.fixture(scope="package")
def cohorts(study_directory):
    return {path.name: open_cohort(path, RECIPE) for path in study_directory.iterdir()}


@pytest.fixture(scope="package")
def evaluator(cohorts):
    return BaselineEvaluator(BaselineContext(cohorts["source"], TrainSettings(epochs=10), CPU))
