"""SQLite counts the steps of its statements, which shows a scan without timing anything."""

import itertools

from sqlalchemy import Engine, event

from benchmarks.filling import fill
from tests.api.calls import client_of
from tests.records import record, subject
from tests.stored import HARDWARE, HOST, add_model, build_of
from tunery import JobRequest
from tunery.documents import TuningSummary
from tunery_common.records import Lookup


def test_no_frequent_request_does_more_work_in_larger_tables(store, request):
    store.workers.register("w", HOST, 3600)
    store.records.add("p", best := record(1, 1.0))
    lookup = Lookup(subject=subject(), templates=["t@1"], best=best.config_id)
    add_model(store)
    api, steps = client_of(store, "p", "operator"), itertools.count()

    def count_steps(connection, *_):
        connection.connection.dbapi_connection.set_progress_handler(lambda: next(steps) < 0, 1)

    def submit(key=None, **fields):
        body = JobRequest(model="m", **fields).model_dump()
        return api.post("/v1/jobs", json=body, headers={"Idempotency-Key": key} if key else {}).json

    lease = store.leases.claim(job := submit("key")["id"], HARDWARE)
    lease.publish(build_of(store, b"so").model_copy(update={"lookups": [lookup]}), TuningSummary())

    def get(route):
        return lambda: api.get(route).status_code == 200

    actions = {
        "hit": lambda: submit()["cache"] == "hit",
        "a retry": lambda: submit("key")["id"] == job,
        "miss": lambda: store.jobs.cancel("p", submit(force=True)["id"]),
        "status": get(f"/v1/jobs/{job}"),
        "artifacts": get(f"/v1/jobs/{job}/artifacts"),
        "jobs": get("/v1/jobs?limit=5"),
        "failed jobs": get("/v1/jobs?state=failed"),
        "a release": lambda: submit(release="fraud")["release_version"],
        "its files": get("/v1/releases/fraud"),
        "metrics": get("/metrics"),
        "history": lambda: store.records.history("p", [best.key]),
        "a worker's poll": lambda: not store.leases.claim_next(["a", "b"], HARDWARE),
        "lost leases": lambda: not store.leases.reclaim_expired(),
        "webhooks' poll": lambda: not store.deliveries.enqueue_news(lambda project: ()),
    }

    def work(more_jobs):
        fill(store.database, more_jobs)
        assert all(action() for action in actions.values())
        counts = {}
        for name, action in actions.items():
            before = next(steps)
            action()
            counts[name] = next(steps) - before
        return counts

    event.listen(Engine, "before_cursor_execute", count_steps)
    request.addfinalizer(lambda: event.remove(Engine, "before_cursor_execute", count_steps))
    small, large = work(20), work(1000)
    assert min(small.values()) > 10
    assert [name for name in actions if large[name] > 1.2 * small[name]] == []
