"""The result of a demo, and the response models of its `--json` output."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from attune.federation.protocol.messages import BudgetState, UpdateProtection
from attune.schema.record import Record
from attune.simulate.settings import StudySettings


class SiteResult(Record):
    name: str
    # Balanced accuracy of the base model, and of the site's active model after the round.
    accuracy_before: float = Field(serialization_alias="before")
    accuracy_after: float = Field(serialization_alias="after")
    state: str
    scan_count: int = Field(serialization_alias="scans")
    patient_fraction: float | None = Field(serialization_alias="patients")
    bytes_sent: int
    protection: UpdateProtection | None
    privacy: BudgetState | None

    @property
    def gain(self) -> float:
        return self.accuracy_after - self.accuracy_before


@dataclass(frozen=True)
class DemoResult:
    settings: StudySettings
    # Balanced accuracy on the source's validation participants.
    source_accuracy: float
    sites: list[SiteResult]
    # One scan from the source and from each site.
    example_volumes: dict[str, NDArray[np.float16]]

    @property
    def mean_gain(self) -> float:
        return fmean(site.gain for site in self.sites)


class DemoResponse(Record):
    simulated: Literal[True] = True
    source_accuracy: float = Field(serialization_alias="home")
    sites: list[SiteResult]
    gain: float
    report: Path
