"""Bundles, derivatives and cache entries of release 0.1.0 open with the installed code."""

import shutil

import pytest

import attune
from tests.compatibility.scenarios import read_probabilities
from tests.compatibility.support import read_fixture, run_json_command

EXPECTED_BUNDLES = read_fixture("bundles.json")
TOLERANCE = 0.001


def load_bundle(root, name):
    return attune.Bundle.load(root / "bundles" / f"{name}.attune")


@pytest.mark.parametrize("name", EXPECTED_BUNDLES)
def test_bundle_keeps_model_id_after_load_and_save(root, tmp_path, name):
    bundle = load_bundle(root, name)
    bundle.save(tmp_path / "copy.attune")

    assert bundle.id == EXPECTED_BUNDLES[name]["id"]
    assert attune.Bundle.load(tmp_path / "copy.attune").id == EXPECTED_BUNDLES[name]["id"]


@pytest.mark.parametrize("name", EXPECTED_BUNDLES)
def test_bundle_gives_stored_predictions(root, tmp_path, name):
    bundle, expected = load_bundle(root, name), EXPECTED_BUNDLES[name]
    cohort = attune.open_cohort(root / "study" / "scans", bundle.manifest.recipe)
    attune.predict(bundle, cohort).save(tmp_path / "predictions.csv")

    probabilities = read_probabilities(tmp_path / "predictions.csv")
    assert probabilities == pytest.approx(expected["probabilities"], abs=TOLERANCE)
    # Covers the tensors of the auxiliary head.
    assert attune.evaluate(bundle, cohort)["age_error"] == pytest.approx(expected["age_error"], rel=TOLERANCE)


def test_derivative_is_not_preprocessed_again(root, tmp_path):
    """Its quality measures come from the raw scans, so a second pass over its voxels would change them."""

    def measure_quality(derivative):
        options = ["--voxel-size", 8, "--out", tmp_path / f"{derivative.name}-output"]
        scans = run_json_command("attune", "preprocess", derivative, *options)["scans"]
        return [scan["quality"] for scan in scans]

    expected = [scan["quality"] for scan in read_fixture("derivative.json")["scans"]]
    assert measure_quality(root / "derivative") == expected

    shutil.copytree(
        root / "derivative", tmp_path / "no-sidecars", ignore=shutil.ignore_patterns("*_T1w.json")
    )
    assert measure_quality(tmp_path / "no-sidecars") != expected


def test_cache_entries_without_checksum_are_recomputed(root, tmp_path, monkeypatch):
    """Every cached volume is overwritten by the first, so a cache hit would change the probabilities."""
    first_volume, *other_volumes = sorted((root / "cache").rglob("*.npy"))
    for volume in other_volumes:
        shutil.copy(first_volume, volume)
    monkeypatch.setenv("ATTUNE_CACHE", str(root / "cache"))

    bundle = load_bundle(root, "compact-base")
    cohort = attune.open_cohort(root / "study" / "scans", bundle.manifest.recipe)
    attune.predict(bundle, cohort).save(tmp_path / "predictions.csv")

    probabilities = read_probabilities(tmp_path / "predictions.csv")
    assert other_volumes
    assert probabilities == pytest.approx(EXPECTED_BUNDLES["compact-base"]["probabilities"], abs=TOLERANCE)
