"""Progress reporting for long computations. A callback cancels the computation by raising."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ProgressEvent:
    """`done` of `total` units of `stage`. `metrics` holds aggregates such as `loss` and `scans_per_second`."""

    stage: str
    done: int
    total: int
    metrics: Mapping[str, float] = field(default_factory=dict)

    @property
    def percent(self) -> int:
        return 100 * self.done // (self.total or 1)


ProgressCallback = Callable[[ProgressEvent], None]


def ignore_progress(event: ProgressEvent) -> None:
    """Discard `event`. This is the default `ProgressCallback`."""
