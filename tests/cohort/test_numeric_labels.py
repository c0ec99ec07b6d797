import pytest

from attune.cohort.bids_export import assign_sessions, write_tables
from attune.cohort.loader import load_cohort
from attune.errors import DataError


@pytest.fixture
def load_labels(load_table):
    def load(column, cells, **options):
        text = f"id;{column}\n" + "".join(f"P{row};{cell}\n" for row, cell in enumerate(cells))
        return load_table(text, label_column=column, **options)

    return load


def get_labels(cohort):
    return [scan.label for scan in cohort.scans]


@pytest.mark.parametrize(
    ("scale", "cells", "expected"),
    [
        (range(15, 31), ["27,5", "28.0", "0"], ["27.5", "28", "0"]),
        (range(15, 31), ["NA", "NaN", "None", "-4", "-1", "99", "999", "refused"], [None] * 8),
        (range(80, 130, 3), ["99", "88", "999"], ["99", "88", None]),
        ([step / 4 for step in range(-6, 8)], ["-3", "\N{MINUS SIGN}2,5", "-99"], ["-3", "-2.5", None]),
        (range(-8, 8), ["-9"], ["-9"]),
        (range(2), ["NA", "-4"], [None, None]),
        (["CN", "AD"], ["NA"], ["NA"]),
    ],
)
def test_missing_markers_depend_on_scale(load_labels, scale, cells, expected):
    assert get_labels(load_labels("score", [*cells, *scale]))[: len(cells)] == expected


def test_text_among_measurements_is_reported(load_labels):
    (problem,) = load_labels("mmse", ["refused", *range(15, 31)]).problems
    assert (problem.code, problem.message) == (
        "bad_value",
        "'refused' is not a valid label, and counts as unknown.",
    )


def test_possible_thousands_separator_is_an_error(load_labels):
    with pytest.raises(DataError, match="'1,234', whose comma could separate thousands"):
        load_labels("volume", ["1,234", *range(900, 920)])


@pytest.mark.parametrize(
    ("column", "options", "cells", "expected"),
    [
        ("Age", {}, ["71,5", "99", "89+", "NA", "999"], ["71.5", "99", "89", None, None]),
        ("age_months", {}, ["18", "30"], ["1.5", "2.5"]),
        ("Alter", {"age_column": "alter", "age_unit": "months"}, ["18", "2y"], ["1.5", "2"]),
        ("age", {}, ["20-25", "60+"], ["20-25", "60+"]),
    ],
)
def test_age_label_is_in_years_and_is_not_also_the_age(
    load_labels, tmp_path, column, options, cells, expected
):
    cohort = load_labels(column, cells, **options)
    assert get_labels(cohort) == expected
    assert not any(scan.age or scan.columns for scan in cohort.scans)
    write_tables(tmp_path, assign_sessions(cohort.scans), column)
    assert get_labels(load_cohort(tmp_path / "participants.tsv")) == expected
