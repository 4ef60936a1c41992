"""Each project's share of one API replica: a token bucket that holds a second's requests."""

import math
from time import monotonic

from tunery_api.problems import StatusError
from tunery_api.shared_rows import SharedRows
from tunery_common.limits import Limits


class RateLimit:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._buckets = SharedRows(2)  # What is used up, and when that was.

    def admit(self, project: str) -> None:
        rate = self._limits.requests_per_s
        full = max(rate, 1)
        with self._buckets.changing(project) as bucket:
            (used, then), now = bucket, monotonic()
            left = min(full, full - used + rate * (now - then))
            bucket[:] = full - left + (left >= 1), now
        if left < 1:
            limit = self._limits.describe("requests_per_s")
            message = f"The project's requests a second are past {limit}."
            raise StatusError(
                429, "rate_limited", message, retry_after=str(math.ceil((1 - left) / rate))
            )
