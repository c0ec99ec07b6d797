"""The rows and columns of `predictions.csv`. Importing this module does not import torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from attune.imaging.dataset.records import PreparedCohort
from attune.schema.results import PredictionStatus
from attune.utils.csv_writer import write_csv

_PROBABILITY_DECIMALS = 6
_ESTIMATE_COLUMNS = ["estimate", "estimate_low", "estimate_high"]
_DETAIL_COLUMNS = [
    "unusual",
    "path",
    "model_id",
    "status",
    "reason",
    "scanner",
    "predicted_age",
    "brain_age_gap",
]


@dataclass(frozen=True)
class PredictionRow:
    """The result for one scan.

    Attributes:
        participant_id: The participant, if known.
        session_id: The session, if known.
        path: The scan's file, or the first file of its DICOM series.
        status: Whether the prediction may be used.
        reason: Why the scan was rejected or needs review.
        prediction: The most probable class. None if `status` withholds it.
        probabilities: The probability of each class. None for a rejected scan.
        unusual: Whether the scan is unlike those that the model was fitted to. None for a rejected scan.
        scanner: The scan's scanner: from its metadata, else the one that it was matched to.
        scanner_fit: The name of the model's `ScannerFit` that covers the scan, if any.
        estimate: A regression model's value. None if `status` withholds it, as are the remaining fields.
        estimate_low: The lower end of the 90% prediction interval.
        estimate_high: The upper end.
        predicted_age: The auxiliary head's age in years, if the model has that task.
        brain_age_gap: `predicted_age` minus the participant's age, if that is known.
    """

    participant_id: str | None
    session_id: str | None
    path: Path | None
    status: PredictionStatus
    reason: str | None = None
    prediction: str | None = None
    probabilities: tuple[float, ...] | None = None
    unusual: bool | None = None
    scanner: str | None = None
    scanner_fit: str | None = None
    estimate: float | None = None
    estimate_low: float | None = None
    estimate_high: float | None = None
    predicted_age: float | None = None
    brain_age_gap: float | None = None


def make_rejected_rows(cohort: PreparedCohort) -> tuple[PredictionRow, ...]:
    """Return one row for each scan that was left out when `cohort` was loaded or prepared."""
    excluded = [(problem.scan, problem.code, problem.message) for problem in cohort.problems if problem.scan]
    excluded += [
        (item.scan, item.result.code or "unreadable", item.result.message) for item in cohort.rejected
    ]
    # A scan that failed quality control is in both lists.
    reasons = {
        (scan.participant_id, scan.session_id, scan.path): (f"{code}: {message}", scan.scanner)
        for scan, code, message in excluded
    }
    return tuple(
        PredictionRow(*key, PredictionStatus.REJECTED, reason, scanner=scanner)
        for key, (reason, scanner) in reasons.items()
    )


def _round_value(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")


def write_predictions(
    path: Path, classes: Sequence[str], model_id: str, rows: Iterable[PredictionRow]
) -> None:
    """Write `rows` to `path` atomically, with absolute scan paths. Regression has no `classes`."""

    def format_row(row: PredictionRow) -> list[object]:
        probabilities = [round(value, _PROBABILITY_DECIMALS) for value in row.probabilities or ()]
        estimates = (row.estimate, row.estimate_low, row.estimate_high)
        cells: list[object] = [
            row.participant_id,
            row.session_id,
            *([row.prediction] if classes else map(_round_value, estimates)),
            *probabilities,
            *[None] * (len(classes) - len(probabilities)),
            None if row.unusual is None else int(row.unusual),
            row.path and str(row.path.absolute()),
            model_id,
            row.status.value,
            row.reason,
            row.scanner,
            *(None if age is None else round(age, 1) for age in (row.predicted_age, row.brain_age_gap)),
        ]
        # A file name that is not valid UTF-8 contains surrogates, which cannot be encoded.
        return [
            cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell
            for cell in cells
        ]

    results = ["prediction", *(f"p_{name}" for name in classes)] if classes else _ESTIMATE_COLUMNS
    write_csv(path, ["participant_id", "session_id", *results, *_DETAIL_COLUMNS], map(format_row, rows))
