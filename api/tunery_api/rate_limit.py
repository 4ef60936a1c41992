"""Each project's share of one API process: a token bucket that holds a second's requests."""

import math
import threading
from time import monotonic

from tunery_api.problems import StatusError
from tunery_common.limits import Limits


class RateLimit:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._buckets: dict[str, tuple[float, float]] = {}  # What is left, and when that was.
        self._lock = threading.Lock()

    def admit(self, project: str) -> None:
        rate = self._limits.requests_per_s
        full = max(rate, 1)
        with self._lock:
            now = monotonic()
            left, then = self._buckets.get(project, (full, now))
            left = min(full, left + rate * (now - then))
            self._buckets[project] = left - (left >= 1), now
        if left < 1:
            limit = self._limits.describe("requests_per_s")
            message = f"The project's requests a second are past {limit}."
            raise StatusError(
                429, "rate_limited", message, retry_after=str(math.ceil((1 - left) / rate))
            )
