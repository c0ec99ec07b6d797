import numpy as np
import pytest
from scipy import ndimage

from attune.imaging.dataset.builder import open_cohort
from attune.imaging.template import load_template
from attune.schema.recipe import Recipe
from attune.simulate.anatomy import load_template_brain
from attune.simulate.cohort_generator import Hospital, generate_cohort
from attune.simulate.diseases import DISEASES
from attune.simulate.scanners import Scanner
from attune.simulate.settings import StudySettings
from attune.simulate.study import generate_study_cohort, write_study

GRID = Recipe(voxel_size=4)
WHITE_MATTER, GRAY_MATTER = load_template(GRID, "wm") > 0.9, load_template(GRID, "gm") > 0.7


@pytest.fixture(scope="module")
def simulate_scan():
    """Return a function that images one and the same subject on a given scanner."""
    brains = [load_template_brain()]

    def simulate(scanner, generate=generate_study_cohort):
        (scan,) = generate(
            Hospital("site", 1, scanner), DISEASES["alzheimer"], brains, GRID, np.random.default_rng(0)
        )
        return scan

    return simulate


@pytest.fixture(scope="module")
def reference_scan(simulate_scan):
    return simulate_scan(Scanner())


def compute_head_scales(scan):
    return np.linalg.norm(np.linalg.inv(scan.result.to_mni)[:3, :3], axis=0)


def test_preprocessing_removes_most_of_the_shading(simulate_scan):
    direct, preprocessed = (
        np.log(simulate_scan(Scanner(shading=0.2), generate).volume[WHITE_MATTER]).std()
        for generate in (generate_cohort, generate_study_cohort)
    )
    assert preprocessed < direct / 2


def test_registration_recovers_head_scale(simulate_scan, reference_scan):
    scan = simulate_scan(Scanner(head_scale=(1.05, 0.9, 1.0)))
    np.testing.assert_allclose(
        compute_head_scales(scan) / compute_head_scales(reference_scan), (1.05, 0.9, 1.0), atol=0.015
    )
    assert np.corrcoef(scan.volume.ravel(), reference_scan.volume.ravel())[0, 1] > 0.99


def test_tight_mask_reduces_apparent_head_size(simulate_scan, reference_scan):
    ratios = compute_head_scales(simulate_scan(Scanner(mask_margin=-3))) / compute_head_scales(reference_scan)
    assert np.all((ratios > 0.92) & (ratios < 0.99))


def test_gray_level_changes_tissue_contrast(simulate_scan, reference_scan):
    interior = ndimage.binary_erosion(reference_scan.volume > 0, iterations=3)
    actual, reference = (
        np.median(scan.volume[GRAY_MATTER & interior]) / np.median(scan.volume[WHITE_MATTER])
        for scan in (simulate_scan(Scanner(gray_level=0.8)), reference_scan)
    )
    assert 0.8 < actual / reference < 0.92  # partial volume averaging reduces the effect


def test_preprocessed_cohort_does_not_depend_on_thread_count(monkeypatch):
    def generate(thread_count):
        monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
        arguments = Hospital("site", 2), DISEASES["alzheimer"], [load_template_brain()], GRID
        return [scan.volume for scan in generate_study_cohort(*arguments, np.random.default_rng(0))]

    np.testing.assert_allclose(generate(1), generate(2), atol=0.01)


@pytest.mark.parametrize(("voxel_size", "origin"), [(4, "attune"), (8, "external")])
def test_write_study_produces_cohorts_that_pass_quality_control(tmp_path, voxel_size, origin):
    settings = StudySettings(source_scans=2, site_scans=1, test_scans=2, voxel_size=voxel_size)
    directories = write_study(tmp_path / "study", settings)
    cohorts = {name: open_cohort(path, Recipe(voxel_size=voxel_size)) for name, path in directories.items()}
    assert [(name, len(cohort)) for name, cohort in cohorts.items()] == [
        ("source", 2),
        ("north", 1),
        ("north-test", 2),
        ("east", 1),
        ("east-test", 2),
        ("west", 1),
        ("west-test", 2),
    ]
    assert {(cohort.origin, cohort.problems) for cohort in cohorts.values()} == {(origin, ())}
    assert [name for name, cohort in cohorts.items() if not cohort.scans[0].scan.label] == [
        "north",
        "east",
        "west",
    ]
