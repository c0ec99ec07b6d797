import numpy as np
import pytest
from pydantic import ValidationError

from attune.metrics import private_metrics
from attune.metrics.estimate import Estimate
from attune.metrics.paired_result import PairedResult
from attune.reports.forest_plot import render_forest_plot
from tests.support.scored_scans import measure_coverage

RESULT = PairedResult(
    metric="balanced_accuracy",
    base=Estimate(value=0.6, low=0.5, high=0.7),
    adapted=Estimate(value=0.9, low=0.8, high=1),
    difference=Estimate(value=0.3, low=0.1, high=0.5),
    participants=40,
    private=True,
)


@pytest.mark.parametrize(
    ("participant_count", "noise_multiplier", "scenario"),
    [
        (30, 1.3, {"separation": 1.5}),
        (30, 1.3, {"separation": 4}),
        (200, 8, {"separation": 1, "max_scans": 4}),
        (40, 1, {"class_count": 0}),
        (300, 8, {"class_count": 0, "max_scans": 4}),
    ],
)
def test_intervals_cover_population_value_despite_noise(
    monkeypatch, participant_count, noise_multiplier, scenario
):
    monkeypatch.setattr(private_metrics, "add_gaussian_noise", np.random.default_rng(1).normal)
    monkeypatch.setattr(private_metrics, "_DRAW_COUNT", 1000)

    def release(*models):
        targets, groups = models[0].targets, models[0].groups
        if models[0].classes:
            is_correct = np.array([model.outputs.argmax(1) == targets for model in models])
            result = private_metrics.release_balanced_accuracy(
                targets, is_correct, groups, 2, noise_multiplier
            )
        else:
            errors = np.array([model.outputs - targets for model in models])
            result = private_metrics.release_mean_absolute_error(errors, groups, 35, noise_multiplier)
        return {"base": result.base, "adapted": result.adapted, "difference": result.difference}

    def get_truth(*models):
        name = "balanced_accuracy" if models[0].classes else "mean_absolute_error"
        base, adapted = (model.compute_metrics()[name] for model in models)
        return {"base": base, "adapted": adapted, "difference": adapted - base}

    assert min(measure_coverage(release, get_truth, participant_count, 300, **scenario).values()) >= 0.92


def test_large_cohort_has_narrow_interval_around_exact_value():
    labels, groups = np.arange(20_000) % 2, np.arange(20_000)
    result = private_metrics.release_balanced_accuracy(
        labels, np.array([groups % 5 < 3, groups % 5 < 4]), groups, 2, 1
    )
    assert (result.base.value, result.adapted.value) == pytest.approx((0.6, 0.8), abs=0.002)
    assert 0.19 < result.difference.low < 0.2 < result.difference.high < 0.21
    assert result.participants == pytest.approx(20_000, abs=20)


@pytest.mark.parametrize(
    "changes",
    [
        {"participants": -1},
        {"metric": "auc"},
        {"base": {"value": 0.9, "low": 0.8, "high": 1.1}},
        {"difference": {"value": 0.9, "low": 0, "high": 0.5}},
        {"difference": {"value": 0, "low": -1e300, "high": 0}},
    ],
)
def test_paired_result_rejects_out_of_range_field(changes):
    with pytest.raises(ValidationError):
        RESULT.replace(**changes)


def test_forest_plot_escapes_names_and_separates_metrics():
    zero = Estimate(value=0, low=0, high=0)
    errors = RESULT.replace(
        metric="mean_absolute_error", base=zero, adapted=zero, difference=zero, private=False
    )
    html = render_forest_plot({"<b>north": RESULT, "east": errors})
    assert "&lt;b&gt;north" in html
    assert "+0.300 (+0.100 to +0.500)" in html
    assert (html.count("<table"), html.count("<circle"), html.count("differentially private")) == (2, 6, 1)
