"""A value with its confidence interval."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from attune.schema.record import Record

CONFIDENCE_LEVEL = 0.95
MAX_MAGNITUDE = 1e15

_Bounded = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]


class Estimate(Record):
    """A `value` with its 95% confidence interval from `low` to `high`."""

    value: _Bounded
    low: _Bounded
    high: _Bounded

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not self.low <= self.value <= self.high:
            raise ValueError(f"low <= value <= high must hold, got {self.low}, {self.value}, {self.high}.")
        return self

    def format(self, *, signed: bool = False) -> str:
        """Return the text `0.812 (0.701 to 0.893)`, with fewer decimals for large values."""
        magnitude = max(abs(self.low), abs(self.high))
        spec = f"{'+' if signed else ''}z.{3 if magnitude <= 1 else 2 if magnitude < 100 else 0}f"
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def format_estimate(estimate: Estimate | None, *, signed: bool = False) -> str:
    return "undefined" if estimate is None else estimate.format(signed=signed)
