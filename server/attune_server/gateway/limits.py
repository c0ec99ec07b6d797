"""The gateway's limits on size, duration and rate."""

import time
from collections import OrderedDict
from typing import NamedTuple


class BodyLimit(NamedTuple):
    max_bytes: int
    timeout_seconds: int


# Weights are uploaded in chunks of 2 MiB. Every other call is small.
CHUNK_BODY_LIMIT = BodyLimit(4 * 2**20, 300)
BODY_LIMIT = BodyLimit(2**20, 30)
ENROLLMENT_BODY_LIMIT = BodyLimit(2**12, 30)
REPORT_BODY_LIMIT = BodyLimit(2**18, 30)
HEADER_TIMEOUT_SECONDS = 30

# (calls per second, burst size), per site and per unauthenticated IP address.
SITE_RATE_LIMIT = (100.0, 1000.0)
UNAUTHENTICATED_RATE_LIMIT = (5.0, 200.0)
_MAX_BUCKETS = 10_000


class RateLimiter:
    """One token bucket per caller. The least recently used bucket is evicted."""

    def __init__(self, calls_per_second: float, burst_size: float) -> None:
        self._calls_per_second, self._burst_size = calls_per_second, burst_size
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def try_acquire(self, caller: str) -> bool:
        now = time.monotonic()
        tokens, last_call_time = self._buckets.pop(caller, (self._burst_size, now))
        tokens = min(self._burst_size, tokens + (now - last_call_time) * self._calls_per_second)
        self._buckets[caller] = (tokens - (tokens >= 1), now)
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.popitem(last=False)
        return tokens >= 1
