"""The `--json` output of `train`, `adapt`, `finetune`, `predict` and `evaluate`. Field names are public."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import ConfigDict

from attune.metrics.evidence import Comparison, Evidence
from attune.schema.manifest import Priors
from attune.schema.record import Record
from attune.schema.results import Acceptance, DriftResult, SubgroupResult

if TYPE_CHECKING:
    from attune.workflows.predict import Predictions


class OutputResponse(Record):
    """`out` is the file that was written, and `model` the id of the model that was written or applied."""

    out: Path
    model: str


class TrainResponse(OutputResponse):
    classes: tuple[str, ...]
    control_class: str | None
    tasks: tuple[str, ...]
    train_scans: int | None
    attention: bool
    priors: Priors | None
    learned: bool
    metrics: dict[str, float]
    target: str | None
    # On the validation split, and with --folds on every participant.
    evidence: Evidence
    cross_validation: Evidence | None


class AdaptResponse(OutputResponse):
    base: str
    control_class: str | None
    acceptance: Acceptance
    scanners: dict[str, Acceptance]


class FinetuneResponse(OutputResponse):
    groups: tuple[SubgroupResult, ...]


class PredictResponse(OutputResponse):
    scans: int
    unusual: int
    drift: DriftResult
    rejected: int
    warnings: tuple[str, ...]

    @classmethod
    def from_predictions(cls, out: Path, predictions: "Predictions") -> Self:
        return cls(
            out=out,
            model=predictions.model_id,
            scans=len(predictions.scans),
            unusual=int(predictions.unusual.sum()),
            drift=predictions.drift,
            rejected=len(predictions.rows) - len(predictions.scans),
            warnings=predictions.warnings,
        )


class EvaluateResponse(Record):
    """The extra fields are the metrics of the model's objective, and `TASK_error` for each auxiliary task.

    None means undefined, or not checked.
    """

    model_config = ConfigDict(extra="allow")

    scans: int
    training_participants_excluded: int | None
    unusual_scans: int
    evidence: Evidence
    comparison: Comparison | None
    out: Path | None
