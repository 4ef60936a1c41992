"""Prometheus metrics. All but a replica's own are read from the database. None names a project."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tunery.constants import UNFINISHED, JobState
from tunery_api.request_times import RequestTimes, buckets
from tunery_common.records import TrialStatus
from tunery_storage import counters
from tunery_storage.store import Store
from tunery_worker.queue import queue_name, queues_served

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ENDED = tuple(state for state in get_args(JobState) if state not in UNFINISHED)
# The name, its meaning, its label, and the label's values that are shown even at 0.
_COUNTERS = {
    counters.JOBS_ENDED: ("jobs_ended", "Ended jobs.", "state", _ENDED),
    counters.TRIALS: ("trials", "Measured candidates.", "status", get_args(TrialStatus)),
    counters.CRASHES: ("attempts_broken_off", "Attempts that broke off.", "code", ("worker_lost",)),
}


def exposition(store: Store, request_times: RequestTimes, is_broker_up: bool) -> bytes:
    broker = GaugeMetricFamily("tunery_broker_up", "This replica reaches the broker.", is_broker_up)
    registry = CollectorRegistry()
    registry.register(_Service(store, own=[request_times.metric(), broker]))
    return generate_latest(registry)


class _Service(Collector):
    def __init__(self, store: Store, own: list[Metric]) -> None:
        self._store = store
        self._own = own

    def collect(self) -> Iterator[Metric]:
        yield from self._own
        yield from self._queues()
        values = counters.read_counters(self._store.database)
        for counter, (name, meaning, label, usual) in _COUNTERS.items():
            family = CounterMetricFamily(f"tunery_{name}", meaning, labels=[label])
            for text, value in (dict.fromkeys(usual, 0.0) | values[counter]).items():
                family.add_metric([text], value)
            yield family
        for name, result in (("hits", "hit"), ("misses", "miss")):
            meaning = f"Succeeded jobs that were a cache {result}."
            yield CounterMetricFamily(
                f"tunery_cache_{name}", meaning, values[counters.CACHE].get(result, 0)
            )
        yield _stage_times(values)
        waiting = GaugeMetricFamily(
            "tunery_webhooks_waiting", "Webhooks not yet delivered.", labels=["endpoint"]
        )
        for endpoint, count in sorted(self._store.deliveries.waiting().items()):
            waiting.add_metric([endpoint], count)
        yield waiting

    def _queues(self) -> Iterator[Metric]:
        live, queues = Counter[str](), {queue_name(None)}
        for seen in self._store.workers.statuses():
            for queue in queues_served(seen.host.offers):
                live[queue] += seen.is_live
        backlog = {(each.state, each.queue): each for each in self._store.jobs.backlog()}
        queues |= {*live, *(queue for _, queue in backlog)}

        workers = GaugeMetricFamily("tunery_workers", "Live workers.", labels=["queue"])
        jobs = GaugeMetricFamily("tunery_jobs", "Unfinished jobs.", labels=["queue", "state"])
        age = GaugeMetricFamily(
            "tunery_queue_age_seconds", "The age of the oldest queued job.", labels=["queue"]
        )
        for queue in sorted(queues):
            workers.add_metric([queue], live[queue])
            for state in UNFINISHED:
                found = backlog.get((state, queue))
                jobs.add_metric([queue, state], found.jobs if found else 0)
            waiting = backlog.get(("queued", queue))
            age.add_metric([queue], time.time() - waiting.oldest_created_at if waiting else 0)
        yield from (workers, jobs, age)


def _stage_times(values: dict[str, dict[str, float]]) -> Metric:
    family = HistogramMetricFamily("tunery_stage_seconds", "Time in a stage.", labels=["stage"])
    bounds = counters.STAGE_BUCKETS
    for stage, seconds in sorted(values[counters.STAGE_SECONDS].items()):
        counts = (values[counters.stages_within(bound)].get(stage, 0) for bound in bounds)
        family.add_metric([stage], buckets(bounds, counts), seconds)
    return family
