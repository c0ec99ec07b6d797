"""Opening a cohort for a command, with its problems printed to stderr."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attune
from attune.cli.output import print_stderr
from attune.progress import ProgressCallback

if TYPE_CHECKING:
    from attune.cohort.records import Problem
    from attune.imaging.dataset.records import PreparedCohort

_MAX_LISTED_PROBLEMS = 10


def print_cohort_problems(problems: Sequence["Problem"]) -> None:
    for problem in problems[:_MAX_LISTED_PROBLEMS]:
        print_stderr(f"{problem.subject}: {problem.message}")
    if (remaining_count := len(problems) - _MAX_LISTED_PROBLEMS) > 0:
        print_stderr(f"And {remaining_count} more. `check` and `preprocess` list them all.")


def load_cohort_with_warnings(
    data: Path,
    recipe: "attune.Recipe",
    options: "attune.DataOptions",
    progress: ProgressCallback,
    *,
    labels: bool,
    cache: Path | None = None,
    device: str = "auto",
) -> "PreparedCohort":
    from attune.imaging.dataset.builder import open_cohort

    cohort = open_cohort(data, recipe, options, labels=labels, cache=cache, progress=progress, device=device)
    print_cohort_problems(cohort.problems)
    return cohort


def load_cohort_for_model(
    model: "attune.Bundle",
    data: Path,
    options: "attune.DataOptions",
    progress: ProgressCallback,
    *,
    labels: bool,
    cache: Path | None = None,
    device: str = "auto",
) -> "PreparedCohort":
    from attune.workflows.cohort_loading import open_cohort_for_model

    cohort = open_cohort_for_model(
        model, data, options, labels=labels, cache=cache, progress=progress, device=device
    )
    print_cohort_problems(cohort.problems)
    return cohort
