"""Exponential backoff for each study of a queue, so that a failing study does not block the others."""

import time
from collections.abc import Mapping

_MAX_DELAY_SECONDS = 600


class RetrySchedule:
    """A study is identified by its key and change time, so a change makes it due again, as does a restart."""

    def __init__(self) -> None:
        # The latest delay in seconds, and the monotonic time at which it ends.
        self._delays: dict[tuple[str, float], tuple[float, float]] = {}

    def select_due(self, queue: Mapping[str, float]) -> dict[str, float]:
        """Return the entries of `queue`, from `StudyStore.list_queue`, that are not postponed."""
        self._delays = {entry: self._delays[entry] for entry in queue.items() if entry in self._delays}
        now = time.monotonic()
        return dict(entry for entry in queue.items() if self._delays.get(entry, (0, 0))[1] <= now)

    def postpone(self, key: str, change_time: float, delay_seconds: float) -> None:
        self._delays[key, change_time] = delay_seconds, time.monotonic() + delay_seconds

    def record_failure(self, key: str, change_time: float) -> None:
        previous_seconds = self._delays.get((key, change_time), (0, 0))[0]
        self.postpone(key, change_time, min(2 * previous_seconds + 1, _MAX_DELAY_SECONDS))
