"""The histogram of one replica's request times, over all of its processes."""

import bisect
import itertools
from collections.abc import Iterable

from prometheus_client import Histogram, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tunery_api.shared_rows import SharedRows

_BOUNDS = Histogram.DEFAULT_BUCKETS


class RequestTimes:
    """The library's own mode for several processes maps files, which crashes on a full disk."""

    def __init__(self) -> None:
        self._rows = SharedRows(len(_BOUNDS) + 1)  # A count for each bucket, and the sum.

    def observe(self, route: str, status: int, seconds: float) -> None:
        with self._rows.changing(f"{route} {status}") as row:
            row[bisect.bisect_left(_BOUNDS, seconds)] += 1
            row[-1] += seconds

    def metric(self) -> Metric:
        family = HistogramMetricFamily(
            "tunery_request_seconds", "Requests to this replica.", labels=["route", "status"]
        )
        for name, (*counts, seconds) in sorted(self._rows.read().items()):
            family.add_metric(name.rsplit(" ", 1), buckets(_BOUNDS, counts), seconds)
        return family


def buckets(bounds: Iterable[float], counts: Iterable[float]) -> list[tuple[str, float]]:
    """As Prometheus wants them: each includes those below it."""
    return list(zip(map(floatToGoString, bounds), itertools.accumulate(counts), strict=True))
