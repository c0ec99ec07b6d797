"""The result of scoring a base and an adapted model on the same participants. It is sent in a message."""

from typing import Literal, Self

from pydantic import Field, model_validator

from attune.metrics.estimate import Estimate
from attune.schema.record import Record

PairedMetric = Literal["balanced_accuracy", "mean_absolute_error"]
MAX_PARTICIPANTS = 10_000_000


class PairedResult(Record):
    """One metric before and after adaptation. Each interval covers sampling error and privacy noise.

    Attributes:
        metric: The name of the metric.
        base: Its value for the base model.
        adapted: Its value for the adapted model.
        difference: `adapted` minus `base`, paired by participant.
        participants: The number of labeled participants, with noise if the result is private.
        private: Whether the result is differentially private. If false, the values are exact.
    """

    metric: PairedMetric
    base: Estimate
    adapted: Estimate
    difference: Estimate
    participants: int = Field(ge=0, le=MAX_PARTICIPANTS)
    private: bool

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        low, high = min(self.base.low, self.adapted.low), max(self.base.high, self.adapted.high)
        if low < 0 or (self.metric == "balanced_accuracy" and high > 1):
            raise ValueError(f"{self.metric} is out of range, got values from {low} to {high}.")
        return self
