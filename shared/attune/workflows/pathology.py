"""Correlation of the regional scores from `explain` with pathology grades."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd

from attune.cohort import ids
from attune.cohort.tables import file_reader
from attune.cohort.tables.column_detection import split_words
from attune.errors import ArgumentError, DataError, DataUnavailableError
from attune.explain.correlation import MIN_PARTICIPANTS, adjust_p_values, compute_spearman
from attune.explain.pathology_grades import Grades
from attune.reports.pathology import write_pathology_page
from attune.schema.control_class import resolve_control_class
from attune.utils.atomic_io import create_directory_atomically
from attune.utils.csv_writer import write_csv

PAGE_FILE_NAME, TABLE_FILE_NAME = "pathology.html", "correlations.csv"
_TEXT_COLUMNS = ["participant_id", "session_id", "class", "name"]
_RESULT_COLUMNS = ["region", "name", "grade", "participants", "rho", "low", "high", "p"]
_HEMISPHERE_WORDS = {"left", "right", "lh", "rh", "l", "r"}


@dataclass(frozen=True)
class PathologyResult:
    """The correlations of one class's scores.

    Attributes:
        label: That class.
        participant_count: The number of participants with both scores and grades.
        unmatched_ids: The graded participants without scores.
        table: The rows of correlations.csv: one for each region and grade, by ascending p-value.
    """

    label: str
    participant_count: int
    unmatched_ids: tuple[str, ...]
    table: pd.DataFrame


def _select_class(classes: list[str], label: str | None, control_class: str | None) -> str:
    """Return the class that `label` names or, by default, the only class besides the control class."""
    control_class = resolve_control_class(classes, control_class)
    if label is not None:
        matches = [name for name in classes if name.casefold() == label.casefold()]
        if not matches:
            raise ArgumentError(f"--class must be one of {', '.join(classes)}, got {label!r}.")
        return matches[0]
    candidates = [name for name in classes if name != control_class]
    if len(candidates) > 1:
        alternative = ", or the healthy class with --control-class" if len(classes) == 2 else ""
        raise ArgumentError(f"Name one of {', '.join(candidates)} with --class{alternative}.")
    return candidates[0]


def read_scores(
    path: Path, column: str, label: str | None = None, control_class: str | None = None
) -> pd.DataFrame:
    """Return one class's rows of regions.csv, with `column` as `score` and normalized `participant` and `session`."""
    path = path / "regions.csv" if path.is_dir() else path
    if not path.is_file():
        raise DataUnavailableError(f"There is no {path}. `attune explain --atlas` writes it.")
    dtypes = dict.fromkeys(_TEXT_COLUMNS, "category") | {"region": "int64", column: "float64"}
    try:
        # Files of version 0.1.0 lack this column.
        stored_control_class = pd.read_csv(path, nrows=1, dtype=str, keep_default_na=False).get(
            "control_class", [""]
        )[0]
        rows = pd.read_csv(
            path, usecols=list(dtypes), dtype=dtypes, keep_default_na=False, na_values={column: ""}
        )
    except (KeyError, ValueError) as error:
        raise DataError(f"{path} is not a regions.csv from `attune explain` ({error}).") from error
    if rows.empty or rows[column].isna().any():
        raise DataError(
            f"{path} has empty cells in the column {column}. Attention needs a model that has it."
        )
    rows[_TEXT_COLUMNS] = rows[_TEXT_COLUMNS].apply(
        lambda cells: cells.map(file_reader.clean_cell).astype(str)
    )
    control_class = control_class or file_reader.clean_cell(stored_control_class) or None
    rows = rows[rows["class"] == _select_class(list(rows["class"].unique()), label, control_class)]
    return rows.assign(
        participant=rows["participant_id"].map(ids.normalize_id),
        session=rows["session_id"].map(ids.normalize_id),
        score=rows[column],
    )


def _match_regions(scores: pd.DataFrame, sampled_regions: pd.Series) -> Iterator[tuple[str, int]]:
    """Yield each sampled region with its atlas region numbers. A name without a hemisphere matches both."""
    names = dict(zip(scores["region"], scores["name"], strict=True))
    name_words = {number: split_words(name) for number, name in names.items()}
    for sampled in sampled_regions.unique():
        key = "".join(split_words(sampled))
        numbers = [
            number
            for number, words in name_words.items()
            if key in (str(number), "".join(words), "".join(w for w in words if w not in _HEMISPHERE_WORDS))
        ]
        if not numbers:
            examples = ", ".join(list(names.values())[:3])
            raise DataError(
                f"The atlas has no region '{sampled}'. Give its number, or a name such as {examples}."
            )
        yield from ((sampled, number) for number in numbers)


def compute_correlations(scores: pd.DataFrame, grades: Grades) -> PathologyResult:
    """Test each region against each grade. A participant counts once, with the mean over their scans."""
    keys, grade_names = list(grades.values.index.names), list(grades.values)
    # Integer column labels cannot collide with the names of the other columns.
    grade_indices = range(len(grade_names))
    graded = grades.values.set_axis(grade_indices, axis=1).reset_index()
    if "region" in keys:
        matches = pd.DataFrame(_match_regions(scores, graded["region"]), columns=["sampled", "region"])
        graded = graded.rename(columns={"region": "sampled"}).merge(matches)
    if "session" in keys and not scores["session"].any():
        keys.remove("session")
    joined = scores[[*dict.fromkeys([*keys, "region"]), "name", "score"]].merge(graded, on=keys)
    matched = set(joined["participant"])
    if len(matched) < MIN_PARTICIPANTS:
        raise DataError(
            f"A correlation needs {MIN_PARTICIPANTS} participants with both scores and grades, got {len(matched)}. "
            f"Check that the table's ids match those of the scans, such as {scores['participant_id'].iloc[0]}."
        )
    means = joined.groupby(["region", "name", "participant"])[["score", *grade_indices]].mean()
    tests = {
        (region, name, grade): correlation
        for (region, name), rows in means.groupby(["region", "name"])
        for index, grade in enumerate(grade_names)
        if (correlation := compute_spearman(rows["score"].to_numpy(), rows[index].to_numpy()))
    }
    if not tests:
        raise DataError(f"No grade is known for {MIN_PARTICIPANTS} participants and differs among them.")
    table = pd.DataFrame(
        [
            (*key, test.participant_count, test.rho, test.low, test.high, test.p)
            for key, test in tests.items()
        ],
        columns=_RESULT_COLUMNS,
    )
    table["q"] = adjust_p_values(list(tests.values()))
    unmatched_ids = tuple(map(ids.format_participant_id, sorted(set(graded["participant"]) - matched)))
    table = table.sort_values(["p", "rho"], ascending=[True, False])
    return PathologyResult(scores["class"].iloc[0], len(matched), unmatched_ids, table)


def correlate_pathology(
    scores_path: Path,
    grades: Grades,
    output_directory: Path,
    *,
    label: str | None = None,
    control_class: str | None = None,
    score_kind: Literal["shap", "attention"] = "shap",
) -> PathologyResult:
    """Correlate regional scores with grades, and write the table and the heat map.

    Args:
        scores_path: The directory that `explain` wrote, or its regions.csv.
        grades: The grades, from `read_grades`.
        output_directory: A new or empty directory.
        label: The class whose scores are used. The default is the only one besides the control class.
        control_class: Overrides the control class that `explain` recorded.
        score_kind: The map whose scores are used.

    Raises:
        ArgumentError: `label` is required or is not a class, or `output_directory` is not empty.
        DataError: The scores cannot be read, or too few participants have both scores and grades.
    """
    column, map_name = ("score", "SHAP") if score_kind == "shap" else (score_kind, score_kind)
    result = compute_correlations(read_scores(scores_path, column, label, control_class), grades)
    with create_directory_atomically(output_directory) as staged:
        write_csv(staged / TABLE_FILE_NAME, list(result.table), result.table.itertuples(index=False))
        write_pathology_page(
            staged / PAGE_FILE_NAME, result.table, result.label, map_name, result.participant_count
        )
    return result
