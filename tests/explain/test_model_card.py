"""The model card, and the source statistics in a bundle."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from attune.methods.drift import fit_descriptor_profile, flag_outliers
from attune.methods.membership import measure_membership_auc
from attune.methods.scoring import score_samples
from attune.methods.target_encoding import make_labeled_samples
from attune.presets.network_factory import restore_network
from attune.reports.model_card import build_model_card, format_model_card
from attune.workflows.source_split import split_source
from attune.workflows.source_summary import describe_population, fit_source_profile
from benchmarks.membership_inference import TESTS, Trials, compute_aucs
from tests.support.factories import CPU, make_bundle
from tests.workflows.cohort_edits import edit_scans


def test_card_states_task_population_and_leak(model, ridge_model):
    rows = dict(build_model_card(ridge_model).rows)
    assert rows["Model"] == ridge_model.id
    assert "CN (control) or AD" in rows["Task"]
    assert rows["Training population"].startswith("70 participants, most aged ")
    assert "Not adapted" in rows["Scanners"]
    assert f"AUC of {ridge_model.manifest.metrics['membership_auc']:.2f}" in rows["What the model reveals"]
    assert not ridge_model.get_weights("reference")
    assert "mean images" not in rows["What the model reveals"]
    assert "mean images" in build_model_card(model).privacy_text


@pytest.mark.parametrize(("simulated", "expected"), [(True, "Yes"), (False, "No."), (None, "Not recorded")])
def test_card_states_whether_cohort_was_simulated(ridge_model, source, simulated, expected):
    cohort = replace(source, simulated=simulated)
    population = None if simulated is None else describe_population(cohort, ("CN", "AD"))
    model = ridge_model.with_manifest(
        lineage=[ridge_model.manifest.lineage[0].replace(population=population)]
    )
    assert dict(build_model_card(model).rows)["Simulated"].startswith(expected)


def test_card_of_model_without_history_escapes_control_characters():
    text = format_model_card(
        build_model_card(make_bundle().with_manifest(classes=("\x1b[2J", "B"), metrics={}))
    )
    assert "\\x1b[2J" in text
    assert "Not measured." in text


def test_card_imports_no_torch():
    code = "import sys, attune.reports.model_card; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("class_counts", [(20, 20), (36, 4)])
def test_card_interval_covers_balanced_accuracy(ridge_model, class_counts):
    entry = ridge_model.manifest.lineage[0]
    population = entry.population.replace(class_fractions=[count / 40 for count in class_counts])
    model = make_bundle().with_manifest(classes=("CN", "AD"), lineage=[entry.replace(population=population)])
    model, rng, intervals = replace(model, tensors={}), np.random.default_rng(0), []
    for _ in range(300):
        accuracy = np.mean(rng.binomial(class_counts, 0.8) / class_counts)
        metrics = {"balanced_accuracy": accuracy, "validation_scans": 40}
        intervals.append(build_model_card(model.with_manifest(metrics=metrics)).accuracy)
    assert 0.91 < np.mean([interval.low <= 0.8 <= interval.high for interval in intervals]) < 0.995
    if class_counts[0] == class_counts[1]:
        expected = stats.binomtest(round(40 * accuracy), 40).proportion_ci(method="wilson")
        assert (intervals[-1].low, intervals[-1].high) == pytest.approx(expected)


def test_population_hides_extreme_age_and_small_counts(source):
    cohort = edit_scans(source, age=lambda index, _: 103.2 if index == 0 else 61 + index % 8)
    assert describe_population(cohort, ()).age_range == (60, 70)
    population = describe_population(cohort.subset([*range(9), 0]), ("CN", "AD"))
    assert (population.participants, population.age_range, population.female_fraction) == (9, None, None)


def test_membership_auc_separates_members_from_held_out_scans_only(ridge_model, source):
    network = restore_network(ridge_model.manifest, ridge_model.tensors)
    training, _ = split_source(
        source, make_labeled_samples(source, ridge_model.manifest), ridge_model.manifest.split
    )
    first, second = training[np.arange(0, len(training), 2)], training[np.arange(1, len(training), 2)]
    assert measure_membership_auc(network, first, second, score_samples(network, second, CPU), CPU) < 0.7
    assert ridge_model.manifest.metrics["membership_auc"] > 0.7


def test_source_profile_hides_members_and_flags_other_scanner(source):
    rng = np.random.default_rng(0)
    scans = tuple(replace(source.scans[0], digest=str(index), split_group=str(index)) for index in range(180))
    descriptors, candidates = rng.normal(size=(180, 17)), replace(source, scans=scans)
    is_member = np.array([rng.permutation(180) < 100 for _ in range(100)])
    profiles = [
        fit_source_profile(descriptors[mask], candidates.subset(np.flatnonzero(mask))) for mask in is_member
    ]
    exact_profiles = [fit_descriptor_profile(descriptors[mask], np.arange(100)) for mask in is_member]

    def measure_leak(released):
        releases = np.array([[*profile.centre, *np.log(profile.spread)] for profile in released])
        trials = Trials(np.hstack([descriptors, descriptors**2 / 2]), releases, is_member)
        return max(compute_aucs(test(trials), is_member).mean() for test in TESTS.values())

    assert measure_leak(profiles) < 0.6 < 0.7 < measure_leak(exact_profiles)
    assert np.count_nonzero(profiles[0].precision) == 17
    assert profiles[0] == fit_source_profile(
        descriptors[is_member[0]], candidates.subset(np.flatnonzero(is_member[0]))
    )
    others = descriptors[~is_member[0]]
    assert (
        flag_outliers(others, profiles[0]).mean()
        < 0.05
        < 0.95
        < flag_outliers(others + 2, profiles[0]).mean()
    )
