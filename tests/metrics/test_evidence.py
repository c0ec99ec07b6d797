import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.cohort.records import Scan
from attune.metrics.bootstrap import ScoredScans
from attune.metrics.evidence import compute_comparison, compute_evidence
from tests.support.scored_scans import simulate_model_pair

SCANS = [
    Scan("a", age=17.9, sex="F", scanner="Prisma"),
    Scan("b", age=59.9, sex="F", scanner="Prisma"),
    Scan("c", age=60, sex="M", scanner="Signa"),
    Scan("c", age=61, sex="M", scanner="Prisma"),
    Scan("d", sex="F"),
]
SCORED = ScoredScans(
    np.array([0, 1, 1, 1, 0]), np.eye(2)[[0, 1, 1, 0, 1]], np.array(list("abccd")), ("CN", "AD"), "CN"
)


def test_subgroups_split_scans_by_sex_age_band_and_scanner():
    assert [
        (group.column, group.name, group.participants, group.scans, round(group.metrics["accuracy"].value, 2))
        for group in compute_evidence(SCORED, SCANS).subgroups
    ] == [
        ("sex", "F", 3, 3, 0.67),
        ("sex", "M", 1, 2, 0.5),
        ("age", "under 18", 1, 1, 1),
        ("age", "40 to 59", 1, 1, 1),
        ("age", "60 to 69", 1, 2, 0.5),
        ("age", "unknown", 1, 1, 0),
        ("scanner", "Prisma", 3, 3, 0.67),
        ("scanner", "Signa", 1, 1, 1),
        ("scanner", "unknown", 1, 1, 0),
    ]


def test_undefined_metric_is_none_with_reason():
    men = compute_evidence(SCORED, SCANS).subgroups[1]
    assert men.metrics["sensitivity"].value == 0.5
    assert (men.metrics["specificity"], men.format_metric("auc")) == (None, "undefined")
    assert men.undefined["specificity"] == "no scan has the diagnosis CN"


def test_sensitivity_of_three_classes_requires_control_class():
    scored = ScoredScans(np.arange(3), np.eye(3), np.arange(3), ("A", "B", "C"))
    evidence = compute_evidence(scored, SCANS[:3])
    assert evidence.undefined == dict.fromkeys(
        ["sensitivity", "specificity"], "the control class is not known"
    )
    assert evidence.metrics["sensitivity_B"].value == 1


@pytest.mark.filterwarnings("error")
@given(
    seed=st.integers(0, 1000),
    count=st.integers(1, 6),
    class_count=st.sampled_from([0, 2, 3, 5]),
    max_scans=st.integers(1, 3),
)
def test_tiny_cohort_has_value_or_reason_for_each_metric(seed, count, class_count, max_scans):
    first, second = simulate_model_pair(
        np.random.default_rng(seed), count, class_count=class_count, separation=2, max_scans=max_scans
    )
    evidence = compute_evidence(first, [Scan(str(group)) for group in first.groups])
    assert {name for name, value in evidence.metrics.items() if value is None} == evidence.undefined.keys()
    differences = compute_comparison(first, second, "other").differences
    assert {name for name, value in differences.items() if value is None} == evidence.undefined.keys()
    assert not evidence.subgroups
