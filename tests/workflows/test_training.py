import numpy as np
import pytest

import attune
from attune.workflows.subgroup_routing import route_scans
from tests.workflows.cohort_edits import edit_scans, rename_classes

ONE_EPOCH = attune.TrainSettings(preset="compact", epochs=1)


def add_columns(cohort, **getters):
    return edit_scans(
        cohort, columns=lambda index, scan: {name: get(index, scan) for name, get in getters.items()}
    )


def test_train_learns_and_is_deterministic_for_a_seed(trained_study):
    assert trained_study.model.manifest.learned
    assert trained_study.model.manifest.classes == ("CN", "AD")
    first, repeated, other = (
        attune.train(
            trained_study.cohorts["source"], attune.TrainSettings(preset="compact", epochs=1, seed=seed)
        )
        for seed in (1, 1, 2)
    )
    assert first.id == repeated.id != other.id


def test_train_accepts_any_column_as_task(trained_study):
    cohort = add_columns(
        trained_study.cohorts["source"],
        race=lambda row, _: "abc"[row % 3],
        bmi=lambda row, _: str(20 + row / 9),
    )
    model = attune.train(cohort, ONE_EPOCH.replace(tasks=("Race", "bmi")))
    assert [(task.name, task.levels) for task in model.manifest.tasks] == [
        ("race", ("a", "b", "c")),
        ("bmi", ()),
    ]
    assert {"race_error", "bmi_error"} <= model.manifest.metrics.keys()


def test_train_rejects_task_that_determines_diagnosis(trained_study):
    cohort = add_columns(trained_study.cohorts["source"], ward=lambda _, scan: f"ward {scan.label}")
    with pytest.raises(attune.AttuneError, match="determines the diagnosis"):
        attune.train(cohort, ONE_EPOCH.replace(tasks=("ward",)))


@pytest.mark.parametrize("preset", [None, pytest.param("compact", marks=pytest.mark.slow)])
def test_predict_routes_each_scan_to_its_subgroup_model(trained_study, default_model, preset):
    source, base = trained_study.cohorts["source"], trained_study.model if preset else default_model
    tuned, results = attune.finetune(base, source, "Age", edges=[22, 50])
    tuned = attune.Bundle.from_bytes(tuned.to_bytes())
    assert [(result.name, not result.has_model) for result in results] == [
        ("under 22", True),
        ("22 to 50", False),
        ("50 and over", False),
    ]
    assert sum(result.scans + result.held_out for result in results) == len(source)

    ages = np.array([prepared.scan.age for prepared in source.scans])
    probabilities, base_probabilities = (
        attune.predict(model, source).probabilities for model in (tuned, base)
    )
    np.testing.assert_allclose(probabilities[ages < 22], base_probabilities[ages < 22], atol=1e-5)
    assert np.abs(probabilities - base_probabilities)[ages >= 22].max() > 1e-4
    for (subgroup_model, rows), band in zip(
        route_scans(tuned, source), [(ages >= 22) & (ages < 50), ages >= 50, ages < 22], strict=True
    ):
        assert np.array_equal(rows, np.flatnonzero(band))
        np.testing.assert_allclose(
            attune.predict(subgroup_model, source.subset(rows)).probabilities, probabilities[rows], atol=1e-5
        )


@pytest.mark.parametrize(
    ("control", "option", "expected"),
    [("NONDEMENTED", None, "NONDEMENTED"), ("SPOUSE", "Spouse", "SPOUSE"), ("SPOUSE", None, None)],
)
def test_train_stores_control_class(trained_study, control, option, expected):
    source = rename_classes(
        trained_study.cohorts["source"].subset(range(0, 120, 4)), AD="DEMENTED", CN=control
    )
    manifest = attune.train(source, ONE_EPOCH.replace(control_class=option, priors=False)).manifest
    assert (manifest.control_class, manifest.classes[0]) == (expected, expected or "DEMENTED")
