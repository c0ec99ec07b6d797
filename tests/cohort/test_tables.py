import csv
import io
import json
from collections import Counter

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.cohort.loader import load_cohort
from attune.cohort.options import DataOptions
from attune.errors import DataError
from attune.utils.csv_writer import write_csv

HEADER = ["participant_id", "age", "sex", "diagnosis"]
PARTICIPANTS = st.lists(
    st.tuples(
        st.from_regex(r"[0-9]{1,4}", fullmatch=True),
        st.integers(4, 400).map(lambda quarters: quarters / 4),
        st.sampled_from("FM"),
        st.sampled_from(["AD", "F", "NA", "NONE", "MCI, LATE", "A;B"]),
    ),
    min_size=1,
    max_size=6,
    unique_by=lambda person: person[0],
)


def get_values(cohort):
    return [
        (scan.participant_id.removeprefix("sub-"), scan.age, scan.sex, scan.label) for scan in cohort.scans
    ]


def get_problem_codes(cohort):
    return [problem.code for problem in cohort.problems]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@given(
    participants=PARTICIPANTS,
    delimiter=st.sampled_from("\t,;"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    title_rows=st.sampled_from([[], [["Memory clinic, 2024"], []]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_cohort_is_independent_of_file_format(
    tmp_path_factory, participants, delimiter, newline, encoding, title_rows, quoting
):
    directory, text = tmp_path_factory.mktemp("table"), io.StringIO()
    decimal_separator = "," if delimiter == ";" else "."
    rows = [
        [participant_id, str(age).replace(".", decimal_separator), *rest]
        for participant_id, age, *rest in participants
    ]
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([*title_rows, HEADER, [""] * 4, *rows, []])
    (directory / "a.csv").write_bytes(text.getvalue().encode(encoding))
    for path in (
        directory / "a.csv",
        write_workbook(directory / "a.xlsx", people=[*title_rows, HEADER, [], *participants]),
    ):
        cohort = load_cohort(path)
        assert (get_values(cohort), cohort.problems) == (participants, ())


@pytest.mark.parametrize(
    "header",
    ["MRID,Age,Sex", "Subject,AGE_AT_SCAN,gender", "ID,age (5-year bins),M/F", "PTID,PTAGE,PTGENDER"],
)
def test_columns_are_detected_by_standard_names(load_table, header):
    assert get_values(load_table(f"{header}\n007,50,f\n")) == [("007", 50, "F", None)]


def test_multiple_age_columns_require_age_column_option(load_table):
    text = "ID,age_baseline,age_at_scan\n1,50,52\n"
    with pytest.raises(DataError, match=r"age_baseline, age_at_scan.*--age-column"):
        load_table(text)
    assert load_table(text, age_column="age_at_scan").scans[0].age == 52


@pytest.mark.parametrize(
    ("cell", "age"),
    [
        ("89+", 89),
        ("20-25", 22.5),
        ("065Y", 65),
        ("n/a", None),
        ("", None),
        ("-9999", None),
        ("#DIV/0!", None),
    ],
)
def test_age_cell_is_parsed_to_years(load_table, cell, age):
    cohort = load_table(f"ID,age,sex\n1,{cell},M\n2,30,F\n")
    assert (get_values(cohort)[0], cohort.problems) == (("1", age, "M", None), ())


def test_impossible_age_is_unknown_and_listed(load_table):
    cohort = load_table("ID,age\n1,740\n2,74\n3,75\n")
    assert cohort.scans[0].age is None
    assert "row 2" in cohort.problems[0].subject


@pytest.mark.parametrize(("unit", "cells"), [("months", (720, 360)), ("days", (21915, 10957.5))])
def test_ages_in_months_or_days_require_unit(load_table, unit, cells):
    rows = "1,{}\n2,{}\n".format(*cells)
    with pytest.raises(DataError, match="--age-unit"):
        load_table(f"ID,age\n{rows}")
    for cohort in (load_table(f"ID,age\n{rows}", age_unit=unit), load_table(f"ID,age_{unit}\n{rows}")):
        assert [scan.age for scan in cohort.scans] == [60, 30]


def test_sex_words_are_parsed(load_table):
    assert [scan.sex for scan in load_table("ID,sex\n1,M\n2,f\n3,MALE\n4,Female\n5,\n").scans] == [
        *"MFMF",
        None,
    ]


@pytest.mark.parametrize(("male", "female"), [("1", "2"), ("1", "0")])
def test_numeric_sex_codes_require_legend(tmp_path, load_table, male, female):
    text = f"ID,sex\na,{male}\nb,{female}\n"
    with pytest.raises(DataError, match="--sex-codes"):
        load_table(text)
    assert [scan.sex for scan in load_table(text, sex_codes=f"{male}=M,{female}=F").scans] == ["M", "F"]
    (tmp_path / "people.json").write_text(json.dumps({"sex": {"Levels": {male: "male", female: "female"}}}))
    assert [scan.sex for scan in load_table(text).scans] == ["M", "F"]


def test_labels_fold_case_and_whitespace(load_table):
    cohort = load_table("ID,dx\n1,F\n2,NA\n3,AD\n4,ad \n5,\x1b[32mAD.\x1b[0m\x00\n6,n/a\n")
    assert [scan.label for scan in cohort.scans] == ["F", "NA", "AD", "AD", "AD", None]


def test_repeated_id_is_accepted_for_sessions_and_rejected_on_conflict(load_table):
    cohort = load_table("ID,visit,age,sex\n1,a,50,F\n1,b,52,F\n2,a,60,M\n2,a,65,M\n3,a,70,M\n3,b,71,F\n")
    assert [(scan.participant_id, scan.session_id) for scan in cohort.scans] == [
        ("sub-1", "ses-a"),
        ("sub-1", "ses-b"),
    ]
    assert [(p.code, p.subject) for p in cohort.problems] == [("conflict", "sub-2"), ("conflict", "sub-3")]


def test_read_table_skips_unit_and_total_rows(load_table):
    cohort = load_table("ID,age\n,years\n---,---\n1,70\nTotal,700\n")
    assert (get_values(cohort), get_problem_codes(cohort)) == ([("1", 70, None, None)], ["no_id"] * 3)


def test_diagnosis_columns_are_ignored_without_labels(load_table):
    plain = load_table("ID,age,site\n1,70,a\n1,70,a\n", labels=False)
    hidden = load_table("ID,age,site,Diagnosis,DX_bl,CDR\n1,70,a,AD,AD,1\n1,70,a,CN,CN,0\n", labels=False)
    assert hidden == plain


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("ID,age\n", "no usable row"),
        ("name,age\nx,5\n", "--id-column"),
        ("ID,age,sex\n1,71,5,F\n", "row 2: 4 cells under 3"),
        ('ID,age,sex\n1,"71,F\n2,60,M\n3,60,M\n', "never closed"),
    ],
)
def test_malformed_table_error_names_cause(load_table, text, cause):
    with pytest.raises(DataError, match=cause):
        load_table(text)


def test_non_utf8_table_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_bytes("ID,age\nRené,50\n".encode("cp1252"))
    with pytest.raises(DataError, match="not UTF-8"):
        load_cohort(tmp_path / "a.csv")


def test_workbook_with_multiple_tables_requires_sheet_option(tmp_path):
    rows = [["ID", "age"], [7, 50]]
    assert len(load_cohort(write_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], people=rows)).scans) == 1
    path = write_workbook(tmp_path / "b.xlsx", north=rows, south=[*rows, [8, 60]])
    with pytest.raises(DataError, match=r"north, south.*--sheet"):
        load_cohort(path)
    assert get_values(load_cohort(path, DataOptions(sheet="south")))[1] == ("8", 60, None, None)


def test_oversized_sheet_is_rejected_before_reading(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["Z1000000"] = "ID", "x"
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="column Z and row 1000000"):
        load_cohort(tmp_path / "a.xlsx")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@SUM(A1)"])
def test_escaped_formula_round_trips(tmp_path, text):
    write_csv(tmp_path / "a.csv", ["ID", "note"], [["1", text]])
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == f"1,'{text}"
    assert load_cohort(tmp_path / "a.csv").scans[0].columns == {"note": text}


@pytest.mark.parametrize(
    ("name", "rows", "female_count", "max_age", "labels"),
    [
        ("bids-examples-ds000117_participants.tsv", 17, 7, 31, {}),
        ("bids-examples-ds000248_participants.tsv", 2, 0, 0, {}),
        ("ds000030_participants.tsv", 272, 117, 50, {"CONTROL": 130, "SCHZ": 50, "BIPOLAR": 49, "ADHD": 43}),
        ("ds000221_participants.tsv", 318, 129, 77.5, {}),
        ("ds003416_participants.tsv", 169, 65, 47, {}),
        ("ds003592_participants.tsv", 301, 168, 89, {}),
        ("ds004504_participants.tsv", 88, 44, 79, {"A": 36, "C": 29, "F": 23}),
        ("IXI_roi_thickness_joined.csv", 581, 311, 86.32, {}),
        ("IXI_demographics.xlsx", 591, 324, 86.32, {}),
    ],
)
def test_published_table_has_expected_values(real_data, name, rows, female_count, max_age, labels):
    cohort = load_cohort(real_data / "tables" / name)
    assert len(cohort.scans) == rows
    assert sum(scan.sex == "F" for scan in cohort.scans) == female_count
    assert max(scan.age or 0 for scan in cohort.scans) == pytest.approx(max_age, abs=0.01)
    assert Counter(scan.label for scan in cohort.scans if scan.label) == labels
    assert [p.subject for p in cohort.problems] == ["sub-219", "sub-328"] * name.endswith(".xlsx")


@pytest.mark.parametrize(
    ("cells", "expected_labels"),
    [("1 4 -4", ["1", "4", None]), ("0 1 999", ["0", "1", None]), ("-1 1 1", ["-1", "1", "1"])],
)
def test_missing_value_code_is_not_a_class(load_table, cells, expected_labels):
    cohort = load_table("id,dx\n" + "".join(f"P{n},{cell}\n" for n, cell in enumerate(cells.split())))
    assert [scan.label for scan in cohort.scans] == expected_labels
    assert get_problem_codes(cohort) == ["bad_value"] * cells.count("-4")
