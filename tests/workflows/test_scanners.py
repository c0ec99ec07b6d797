"""A site with several scanners: one fit for each, and the routing of new scans."""

from dataclasses import replace

import numpy as np
import pytest

import attune
from attune.errors import DataError
from attune.workflows.adapt import adapt_at_site, assemble_site_model, refit_on_source
from attune.workflows.scanner_routing import select_scanner
from tests.support.factories import CPU
from tests.workflows.cohort_edits import edit_scans

SETTINGS = attune.AdaptSettings()


def name_scanner(cohort, name):
    return edit_scans(cohort, scanner=lambda *_: name)


def merge_cohorts(*cohorts):
    return replace(cohorts[0], scans=tuple(scan for cohort in cohorts for scan in cohort.scans))


def list_reason_codes(model, cohort):
    rows = attune.predict(model, cohort).rows
    return [row.reason.split(":")[0] if row.unusual else None for row in rows]


@pytest.fixture(scope="module")
def cohorts(trained_study):
    return trained_study.cohorts


@pytest.fixture(scope="module")
def named_site(cohorts):
    return merge_cohorts(name_scanner(cohorts["north"], "Room 1"), name_scanner(cohorts["east"], "Room 2"))


@pytest.fixture(scope="module")
def named_model(default_model, named_site, cohorts):
    return attune.adapt(default_model, named_site, cohorts["source"])


def run_round(base, site, source, previous):
    adapted = adapt_at_site(base, site, SETTINGS, CPU)
    refit = refit_on_source(base, adapted.update, source, SETTINGS, CPU)
    return assemble_site_model(base, SETTINGS, adapted, refit, site, CPU, previous=previous)


def test_each_scan_is_routed_by_name_in_any_spelling(named_model, cohorts):
    assert [(fit.name, fit.participants) for fit in named_model.manifest.scanners] == [
        ("Room 1", 40),
        ("Room 2", 40),
    ]
    north, east = name_scanner(cohorts["north-test"], "ROOM  1"), name_scanner(cohorts["east-test"], "room 2")
    order = np.random.default_rng(0).permutation(120)
    predictions = attune.predict(named_model, merge_cohorts(north, east).subset(order))
    assert [row.scanner_fit for row in predictions.rows] == [
        "Room 1" if index < 60 else "Room 2" for index in order
    ]
    expected = np.vstack(
        [
            attune.predict(select_scanner(named_model, name), test).probabilities
            for name, test in (("Room 1", north), ("Room 2", east))
        ]
    )
    np.testing.assert_allclose(predictions.probabilities, expected[order], atol=1e-3)
    assert predictions.unusual.mean() < 0.05
    assert not predictions.drift.detected


def test_unknown_scanner_is_out_of_distribution_even_with_familiar_images(named_model, cohorts):
    unknown = name_scanner(cohorts["north-test"].subset(range(3)), "Room 3")
    for row in attune.predict(named_model, unknown).rows:
        assert (row.status, row.prediction, row.scanner, row.scanner_fit) == (
            "out_of_distribution",
            None,
            "Room 3",
            None,
        )
        assert row.reason.startswith("unknown_scanner")
        assert sum(row.probabilities) == pytest.approx(1)


def test_scanners_without_names_are_detected_and_new_scans_matched_by_image(default_model, cohorts):
    model = attune.adapt(default_model, merge_cohorts(cohorts["north"], cohorts["east"]), cohorts["source"])
    assert [(fit.detected, fit.participants) for fit in model.manifest.scanners] == [(True, 40)] * 2
    north, east = (
        {row.scanner for row in attune.predict(model, cohorts[name]).rows}
        for name in ("north-test", "east-test")
    )
    assert len(north) == len(east) == 1
    assert north | east == {"unnamed-1", "unnamed-2"}


def test_round_for_new_scanner_keeps_predictions_of_others(default_model, named_model, cohorts):
    model = run_round(default_model, name_scanner(cohorts["west"], "Room 3"), cohorts["source"], named_model)
    assert [fit.name for fit in model.manifest.scanners] == ["Room 3", "Room 1", "Room 2"]
    test = name_scanner(cohorts["east-test"].subset(range(10)), "Room 2")
    reloaded = attune.Bundle.from_bytes(model.to_bytes())
    assert attune.predict(reloaded, test).rows == attune.predict(named_model, test).rows


def test_round_replaces_fit_of_same_detected_scanner(default_model, cohorts):
    first = run_round(default_model, cohorts["north"], cohorts["source"], None)
    second = run_round(default_model, cohorts["north-test"].remove_labels(), cohorts["source"], first)
    assert [(fit.name, fit.participants) for fit in second.manifest.scanners] == [("unnamed", 60)]


def test_small_scanner_borrows_profile_and_tiny_one_is_not_fitted(default_model, cohorts):
    small, tiny = (
        name_scanner(cohorts["east"].subset(range(6)), "small"),
        name_scanner(cohorts["west"].subset([0, 1]), "tiny"),
    )
    model = attune.adapt(
        default_model, merge_cohorts(name_scanner(cohorts["north"], "large"), small, tiny), cohorts["source"]
    )
    assert [(fit.name, fit.acceptance.accepted) for fit in model.manifest.scanners] == [
        ("large", True),
        ("small", True),
    ]
    assert list_reason_codes(model, name_scanner(cohorts["east-test"], "small")).count(None) >= 48
    assert list_reason_codes(model, tiny) == ["unknown_scanner"] * 2


def test_rejected_scanner_gets_no_diagnosis_while_others_work(named_model, named_site):
    first, second = named_model.manifest.scanners
    rejected = second.replace(acceptance=second.acceptance.replace(accepted=False))
    codes = list_reason_codes(named_model.with_manifest(scanners=(first, rejected)), named_site)
    assert set(codes[40:]) == {"scanner_not_accepted"}
    assert codes[:40].count(None) >= 38


def test_each_scanner_gets_its_own_correction(trained_study, named_site, cohorts):
    model = attune.adapt(trained_study.model, named_site, cohorts["source"])
    for name, site in (("Room 1", "north"), ("Room 2", "east")):
        expected = attune.adapt(trained_study.model, cohorts[site], cohorts["source"]).get_weights(
            "encoder.scanner"
        )
        for key, tensor in select_scanner(model, name).get_weights("encoder.scanner").items():
            np.testing.assert_allclose(tensor, expected[key], atol=1e-4)


def test_column_with_one_value_for_each_scan_is_refused(default_model, cohorts):
    site = edit_scans(cohorts["north"], scanner=lambda index, _: f"serial {index}")
    with pytest.raises(DataError, match="got 0 of 40"):
        attune.adapt(default_model, site, cohorts["source"])
