"""Response models that define the `--json` output of `simulate`, `compare` and the explanation commands."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from attune.metrics.evidence import Comparison, Evidence
from attune.schema.record import Record


class SimulateResponse(Record):
    simulated: Literal[True] = True
    cohorts: dict[str, Path]


class ComparisonResponse(Record):
    method: str
    needs: str
    setting: float | None
    metrics: dict[str, float | None]
    evidence: Evidence
    comparison: Comparison | None


class ExplainResponse(Record):
    out: Path
    model: str
    scans: int
    page: Path
    regions: Path | None
    rejected: int
    warnings: tuple[str, ...]


class PriorsResponse(Record):
    out: Path
    priors: dict[str, Path]


class CorrelationResponse(Record):
    region: int
    name: str
    grade: str
    participants: int
    rho: float
    low: float
    high: float
    p: float
    q: float


class PathologyResponse(Record):
    out: Path
    label: str = Field(serialization_alias="class")
    participants: int
    correlations: list[CorrelationResponse]


class TsneViewResponse(Record):
    model: str
    priors: bool
    adaptation: Literal["before", "after"]
    same_site: float | None
    same_class: float | None


class TsneResponse(Record):
    out: Path
    views: list[TsneViewResponse]
