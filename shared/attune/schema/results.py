"""The results of each step. Every value is an aggregate over a cohort, and field names are stored keys."""

from enum import StrEnum
from typing import Literal, Self

from attune.schema.record import Record

CheckName = Literal[
    "auxiliary_error",
    "source_validation",
    "score_distribution",
    "estimated_accuracy",
    "class_balance",
    "estimate_range",
]
_CLASS_BALANCE_ADVICE = (
    ": nearly all scans get one class, from class imbalance or from a shifted scanner, "
    "so state the prevalence"
)


class TaskError(Record):
    """Validation error before and after step 2: mean absolute error, or error rate for a categorical task."""

    task: str
    participants: int
    before: float
    after: float


class AdaptSummary(Record):
    participants: int
    scans: int
    # The epoch whose weights were kept; 0 if no epoch lowered the validation loss.
    epochs: int
    # Mean training loss of each epoch.
    losses: tuple[float, ...]
    auxiliary: tuple[TaskError, ...]


class ScoreModel(Record):
    """Logits of held-out source scans: one Gaussian for each class, with a shared covariance.

    A regression model has a single Gaussian, for its standardized output.
    """

    means: tuple[tuple[float, ...], ...]
    covariance: tuple[tuple[float, ...], ...]


class Calibration(Record):
    """Probabilities are softmax((logits − offset) / temperature), for equally likely classes.

    A regression model's standardized estimate is (output − offset) / temperature, and its 90% prediction
    interval extends `margin` to each side.
    """

    temperature: float
    offset: tuple[float, ...]
    margin: float | None = None


class RefitSummary(Record):
    # On the source's validation participants, with the base model and with the refitted one. A classifier
    # has the first two, and a regression model the other two, in the target's unit.
    balanced_accuracy_before: float | None = None
    balanced_accuracy_after: float | None = None
    mean_absolute_error_before: float | None = None
    mean_absolute_error_after: float | None = None
    scores: ScoreModel
    calibration: Calibration
    # Whether the head was fitted to the whole source, and the values above come from cross-validation.
    cross_validated: bool = False


class AcceptanceCheck(Record):
    """`passed` and `value` are None if the check could not be made, which does not fail acceptance."""

    name: CheckName
    passed: bool | None
    value: float | None
    limit: float


class AccuracyEstimate(Record):
    """A label-free estimate of the balanced accuracy at a site, with its 90% credible interval."""

    value: float
    low: float
    high: float


class Acceptance(Record):
    accepted: bool
    checks: tuple[AcceptanceCheck, ...]
    estimated_accuracy: AccuracyEstimate | None = None

    @classmethod
    def from_checks(
        cls, checks: tuple[AcceptanceCheck, ...], estimate: AccuracyEstimate | None = None
    ) -> Self:
        accepted = all(check.passed is not False for check in checks)
        return cls(accepted=accepted, checks=checks, estimated_accuracy=estimate)

    @property
    def reasons(self) -> str:
        return "; ".join(
            f"{check.name.replace('_', ' ')} is {check.value:.2f}, beyond the limit of {check.limit:.2f}"
            + _CLASS_BALANCE_ADVICE * (check.name == "class_balance")
            for check in self.checks
            if check.passed is False
        )


class DescriptorProfile(Record):
    """Mean (`centre`) and standard deviation (`spread`) of each image descriptor over a model's cohort."""

    centre: tuple[float, ...]
    spread: tuple[float, ...]
    scans: int
    # The inverse correlation matrix, scaled so that a squared distance of 1 is the limit for an outlier.
    # A version 1 profile has none.
    precision: tuple[tuple[float, ...], ...] | None = None
    # A base model's profile has noise and no correlations, so that it identifies no participant.
    has_noise: bool = False


class ScannerFit(Record):
    """A site model's fit to one scanner. Its tensors are `scanners.INDEX.*`, where they differ from the model's."""

    name: str
    # Whether the scans had no scanner name, so that `name` is generated and scans are matched by `profile`.
    detected: bool
    participants: int
    calibration: Calibration
    profile: DescriptorProfile
    acceptance: Acceptance


class DriftResult(Record):
    """The distance of a cohort from a model's `DescriptorProfile`, in the profile's standard deviations."""

    detected: bool
    distance: float
    limit: float


class PredictionStatus(StrEnum):
    """The `status` column of `predictions.csv`."""

    OK = "ok"
    LOW_CONFIDENCE = "low_confidence"
    OUT_OF_DISTRIBUTION = "out_of_distribution"
    REJECTED = "rejected"


class SubgroupResult(Record):
    """Balanced accuracy on a subgroup's validation scans. None without a model or with one class."""

    name: str
    # The numbers of training and validation scans.
    scans: int
    held_out: int
    # False if the subgroup is too small, and so keeps the base model.
    has_model: bool = False
    base: float | None = None
    finetuned: float | None = None
    # A network trained from scratch on the subgroup.
    alone: float | None = None
