from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from attune.errors import AttuneError
from attune.explain.correlation import compute_spearman
from attune.explain.pathology_grades import read_grades
from attune.workflows.pathology import compute_correlations, read_scores
from tests.support.browser import assert_opens_cleanly

NAMES = {1: "Left Hippocampus", 2: "Right Hippocampus", 3: "Left Cuneus"}
GRADES = np.arange(16) % 4
SCORES = GRADES[:, None] * [1, 0.5, 0] + np.random.default_rng(0).normal(size=(16, 3))


@pytest.fixture
def correlate(tmp_path):
    rows = [
        (
            f"sub-{participant:03}",
            session,
            label,
            region,
            name,
            sign * SCORES[participant, region - 1] + change,
        )
        for participant in range(16)
        for session, change in (("ses-1", participant), ("ses-2", -participant))
        for label, sign in (("CN", -1), ("AD", 1))
        for region, name in NAMES.items()
    ]
    columns = ["participant_id", "session_id", "class", "region", "name", "score"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "regions.csv", index=False)

    def run_with_table(header, row, *extra_rows, grade_columns=(), label=None):
        lines = [header, *(row(participant, grade) for participant, grade in enumerate(GRADES)), *extra_rows]
        (tmp_path / "grades.csv").write_text("\n".join(lines))
        return compute_correlations(
            read_scores(tmp_path, "score", label), read_grades(tmp_path / "grades.csv", grade_columns)
        )

    return run_with_table


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("participant_id,tau", lambda n, grade: f"sub-{n:03},{grade}"),
        ("Autopsies;;;\nSubject;age;tau;notes", lambda n, grade: f"{n:03};{70 + n};{grade},0;seen"),
        ("id,tau", lambda n, grade: f"{n:03},{grade / 70:.2E}"),
        ("ID\ttau", lambda n, grade: f"{n:03}\t{['0', 'II', 'iv', 'VI'][grade]}"),
        ("ID,tau", lambda n, grade: f"{n:03},{['None', 'sparse', 'Moderate', 'frequent'][grade]}"),
    ],
)
def test_correlations_count_each_participant_once_for_any_grade_format(correlate, header, row):
    table = correlate(header, row).table.sort_values("region")
    expected = [stats.spearmanr(scores, GRADES) for scores in SCORES.T]
    assert list(table["participants"]) == [16] * 3
    np.testing.assert_allclose(table[["rho", "p"]], expected)
    np.testing.assert_allclose(table["q"], stats.false_discovery_control([p for _, p in expected]))


def test_sampled_region_grade_is_matched_to_that_region_only(correlate):
    def format_rows(n, grade):
        return f"{n:03},hippocampus,{grade}\n{n:03},3,{3 - grade if n > 2 else 'n/a'}"

    result = correlate("id,region,tau", format_rows, "900,3,1")
    table = result.table.set_index("region")
    assert result.unmatched_ids == ("sub-900",)
    assert table["participants"].to_dict() == {1: 16, 2: 16, 3: 13}
    assert table["rho"][2] == pytest.approx(stats.spearmanr(SCORES[:, 1], GRADES).statistic)
    assert table["rho"][3] == pytest.approx(-stats.spearmanr(SCORES[3:, 2], GRADES[3:]).statistic)


def test_session_grade_is_matched_to_that_session(correlate):
    table = correlate("id,session,tau", lambda n, grade: f"{n:03},1,{grade}").table.set_index("region")
    assert table["rho"][1] == pytest.approx(stats.spearmanr(SCORES[:, 0] + np.arange(16), GRADES).statistic)


@pytest.mark.parametrize(
    ("extra_rows", "options", "message"),
    [
        (["020,2-3"], {}, "row 18: tau is '2-3'"),
        (["020,-4"], {}, "row 18: tau is '-4'"),
        ([",3"], {}, "row 18 has grades but no participant id"),
        (["001,3"], {}, "sub-001 give different grades"),
        ([], {"grade_columns": ["amyloid"]}, "no column 'amyloid'"),
        ([], {"label": "FTD"}, "one of CN, AD"),
    ],
)
def test_correlations_reject_invalid_input(correlate, extra_rows, options, message):
    with pytest.raises(AttuneError, match=message):
        correlate("id,tau", lambda n, grade: f"{n:03},{grade}", *extra_rows, **options)


def test_correlations_reject_unmatched_ids_and_constant_grades(correlate):
    with pytest.raises(AttuneError, match="both scores and grades, got 0"):
        correlate("id,tau", lambda n, grade: f"{n},{grade}")
    with pytest.raises(AttuneError, match="differs among them"):
        correlate("id,tau", lambda n, _: f"{n:03},2")


@pytest.mark.parametrize("slope", [0, 1])
def test_spearman_interval_has_nominal_coverage_with_tied_grades(slope):
    rng = np.random.default_rng(0)
    grades = rng.integers(4, size=(600, 23)).astype(float)
    scores = slope * grades + rng.normal(size=grades.shape)
    true_rho = stats.spearmanr(scores.ravel(), grades.ravel()).statistic
    _, _, low, high, p = np.array(
        [astuple(compute_spearman(*pair)) for pair in zip(scores, grades, strict=True)]
    ).T
    assert 0.93 < np.mean((low < true_rho) & (true_rho < high)) < 0.995
    assert np.mean(p < 0.05) == pytest.approx(1 if slope else 0.05, abs=0.025)


def test_pathology_command_finds_lesion_and_ignores_random_grade(run_cli, explained, study, tmp_path):
    rng = np.random.default_rng(0)
    rows = [f"{name},{np.digitize(s, [0.3, 1, 1.4])},{rng.integers(4)}" for name, s in study.severity.items()]
    (tmp_path / "grades.csv").write_text("\n".join(["participant_id,<tau>,chance", *rows]))
    tests = run_cli("pathology", explained, tmp_path / "grades.csv", "--out", tmp_path / "out")[
        "correlations"
    ]
    assert tests[0]["region"] in study.affected_regions
    assert tests[0]["low"] > 0.4
    assert {test["grade"] for test in tests if test["q"] < 0.01} == {"<tau>"}
    assert_opens_cleanly(tmp_path / "out/pathology.html")
    page = (tmp_path / "out/pathology.html").read_text()
    assert "&lt;tau&gt;" in page
    assert page.count('class="heat"') == len(pd.read_csv(tmp_path / "out/correlations.csv")) == len(tests)


def write_scores(directory, classes, control_class):
    rows = pd.DataFrame({"participant_id": "sub-1", "session_id": "", "class": classes})
    rows = rows.assign(region=1, name="Cuneus", score=0.5)
    if control_class is not None:
        rows["control_class"] = control_class
    rows.to_csv(directory / "regions.csv", index=False)


@pytest.mark.parametrize(
    ("classes", "stored_control_class", "option", "expected"),
    [
        (["DEMENTED", "NONDEMENTED"], None, None, "DEMENTED"),
        (["AD", "CU"], None, None, "AD"),
        (["CN", "AD"], "", None, "AD"),
        (["A", "B"], "B", None, "A"),
        (["1", "2"], "2", None, "1"),
        (["A", "B"], None, "b", "A"),
        (["A", "B"], "B", "A", "B"),
    ],
)
def test_read_scores_defaults_to_class_that_is_not_control(
    tmp_path, classes, stored_control_class, option, expected
):
    write_scores(tmp_path, classes, stored_control_class)
    assert list(read_scores(tmp_path, "score", control_class=option)["class"]) == [expected]


@pytest.mark.parametrize(
    ("classes", "message"), [(["A", "B"], "--control-class"), (["CN", "MCI", "AD"], "MCI, AD")]
)
def test_read_scores_requires_class_if_default_is_ambiguous(tmp_path, classes, message):
    write_scores(tmp_path, classes, None)
    with pytest.raises(AttuneError, match=message):
        read_scores(tmp_path, "score")


def test_regions_csv_records_control_class(explained):
    assert set(pd.read_csv(explained / "regions.csv")["control_class"]) == {"CN"}
