import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat

import attune
from attune.cohort.records import Scan
from attune.errors import ArgumentError, DataError, ModelError
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.template import load_template
from attune.methods.combat import fit_combat_models
from attune.workflows.image_combat import apply_combat
from tests.imaging.test_commands import attune as app
from tests.imaging.test_commands import run_command

GRID = attune.Recipe(voxel_size=16)
AGE_SLOPE, DISEASE_EFFECT, SCANNER_EFFECT = -0.005, -0.1, 0.3
INTERIOR = load_template(GRID) > 0.5


@pytest.fixture
def make_cohort(tmp_path):
    """Return a factory of cohorts. Scanner B is brighter, and its participants are older and more often ill."""

    def make(scanners, grid=GRID):
        rng, scans = np.random.default_rng(0), []
        for row, scanner in enumerate(scanners):
            is_b = scanner == "B"
            age, is_patient = rng.uniform(30, 60) + 20 * is_b, (row % 4 == 0) != is_b
            level = 1 + AGE_SLOPE * age + DISEASE_EFFECT * is_patient + SCANNER_EFFECT * is_b
            volume = (load_template(grid) > 0) * rng.normal(level, 0.01, grid.shape)
            np.save(path := tmp_path / f"{scanner}{row}.npy", volume.astype(np.float16))
            scan = Scan(f"sub-{scanner}{row}", None, path, age, "FFM"[row % 3], "AD" if is_patient else "CN")
            scans.append(PreparedScan(replace(scan, scanner=scanner), path, path.stem, scan.participant_id))
        return PreparedCohort(grid, tuple(scans))

    return make


def fit_effects(cohort, volumes):
    """Return the effects of age, disease and scanner B on the mean intensity."""
    design = [[s.scan.age, s.scan.label == "AD", s.scan.scanner == "B", 1] for s in cohort.scans]
    return np.linalg.lstsq(design, [volume[INTERIOR].mean(dtype=float) for volume in volumes])[0][:3]


def test_pooled_combat_matches_neurocombat():
    rng, batches = np.random.default_rng(0), np.repeat([0, 1, 2], [10, 15, 20])
    ages = rng.normal(size=(len(batches), 1))
    features = ages + rng.normal(rng.normal(size=(3, 40))[batches], 1 + batches[:, None])
    models = fit_combat_models(lambda: features, ages, batches)
    actual = [models[batch].harmonize(*row) for batch, *row in zip(batches, features, ages, strict=True)]
    table = pd.DataFrame({"batch": batches, "age": ages[:, 0]})
    expected = neuroCombat(features.T, table, "batch", continuous_cols=["age"])["data"].T
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_derivative_keeps_preserved_effects_and_reads_back(make_cohort, tmp_path):
    cohort = make_cohort("A" * 12 + "B" * 12)
    result = attune.harmonize(cohort, tmp_path / "out", preserve=["Diagnosis"])
    assert result.scans[0].path.name == "sub-A0_space-MNI152NLin2009aSym_desc-harmonized_T1w.nii.gz"
    volumes = [nib.load(scan.path).get_fdata() for scan in result.scans]
    np.testing.assert_allclose(
        fit_effects(cohort, volumes), [AGE_SLOPE, DISEASE_EFFECT, 0], rtol=0.05, atol=3e-4
    )
    description = json.loads((tmp_path / "out" / "dataset_description.json").read_text())
    assert description["Attune"]["preserved"] == ["age", "sex", "diagnosis"]

    reopened = attune.open_cohort(tmp_path / "out", GRID).scans
    assert (len(reopened), reopened[0].scan.scanner, reopened[0].scan.label) == (24, "A", "AD")
    np.testing.assert_array_equal(reopened[0].load_volume(), volumes[0])
    output = run_command(app, "harmonize", tmp_path / "out", "--out", tmp_path / "again", "--voxel-size", 16)
    assert "Wrote 24 scans from 2 scanners" in output.stdout
    with pytest.raises(ArgumentError, match="was not created from"):
        attune.preprocess(tmp_path / "again", tmp_path / "out", GRID)


def test_scanner_is_mapped_to_reference(make_cohort):
    both = make_cohort("B" * 12 + "A" * 12)
    cohort, reference = both.subset(range(12)), both.subset(range(12, 24))
    volumes = [
        *apply_combat(cohort, reference, ["diagnosis"]).volumes,
        *(s.load_volume() for s in reference.scans),
    ]
    np.testing.assert_allclose(
        fit_effects(both, volumes), [AGE_SLOPE, DISEASE_EFFECT, 0], rtol=0.05, atol=3e-4
    )


def test_unknown_values_are_reported(make_cohort):
    cohort = make_cohort("AB" * 8)
    scans = [
        replace(s, scan=replace(s.scan, sex=None, age=(row and s.scan.age) or None))
        for row, s in enumerate(cohort.scans)
    ]
    result = apply_combat(replace(cohort, scans=tuple(scans)), None, ())
    assert [(p.code, p.subject) for p in result.problems] == [
        ("missing_value", "age"),
        ("not_preserved", "sex"),
    ]
    assert np.isfinite(list(result.volumes)).all()


@pytest.mark.parametrize(
    ("scanners", "preserve", "message"),
    [
        ("A" * 8, (), "at least 2 scanners, got 1"),
        ("A" * 8 + "B", (), "Scanner 'B' has 1 participant, and"),
        ("AB" * 8, ["mmse"], "'mmse' is missing or constant"),
        ("AB" * 8, ["site"], "effect of 'site' cannot be estimated"),
    ],
)
def test_unusable_cohort_writes_nothing(make_cohort, tmp_path, scanners, preserve, message):
    cohort = make_cohort(scanners)
    scans = tuple(replace(s, scan=replace(s.scan, columns={"site": s.scan.scanner})) for s in cohort.scans)
    with pytest.raises(DataError, match=message):
        attune.harmonize(replace(cohort, scans=scans), tmp_path / "out", preserve=preserve)
    assert not (tmp_path / "out").exists()


def test_model_corrects_each_scanner_that_it_covers(trained_study, tmp_path):
    def select_scans(name, scanner, count):
        return [
            replace(s, scan=replace(s.scan, scanner=scanner))
            for s in trained_study.cohorts[name].scans[:count]
        ]

    source, base = trained_study.cohorts["source"], trained_study.model
    site = replace(source, scans=(*select_scans("north", "N", 20), *select_scans("west", "W", 20)))
    with pytest.raises(ModelError, match="has no image correction"):
        attune.harmonize(site, tmp_path / "out", model=base)
    model = attune.adapt(base, site, source)
    cohort = replace(site, scans=(*site.scans, *select_scans("east", "E", 1)))
    result = attune.harmonize(cohort, tmp_path / "out", model=model)
    assert [problem.code for problem in result.problems] == ["unknown_scanner"]

    source_mean = np.mean([s.load_volume() for s in source.scans], 0, dtype=float)
    before = np.array([s.load_volume() for s in site.scans], float)
    after = np.array([nib.load(scan.path).get_fdata() for scan in result.scans])
    for rows in (slice(20), slice(20, None)):
        assert (
            abs(after[rows].mean(0) - source_mean).sum() < 0.8 * abs(before[rows].mean(0) - source_mean).sum()
        )
