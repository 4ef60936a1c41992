import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.stored import HARDWARE, HOST, new_job
from tunery.documents import JobError, Verification
from tunery_storage.leases import PRIVATE_QUEUE, LeaseLost


def lapse(store, lease):
    lease.report(lease_expires_at=0.0)
    store.leases.reclaim_expired()


def test_one_of_many_workers_gets_the_job(store):
    job = new_job(store)
    with ThreadPoolExecutor(8) as pool:
        leases = list(pool.map(lambda _: store.leases.claim(job, HARDWARE), range(8)))
    assert sum(lease is not None for lease in leases) == 1


def test_a_live_lease_is_not_reclaimed(store):
    lease = store.leases.claim(new_job(store), HARDWARE)
    store.leases.reclaim_expired()
    assert store.jobs.get("p", lease.job.id).state == "running"


@pytest.mark.parametrize("event", ["cancelled", "taken over"])
def test_a_lost_lease_can_change_nothing(store, event):
    job = new_job(store)
    lease = store.leases.claim(job, HARDWARE)
    if event == "cancelled":
        store.jobs.cancel("p", job)
    else:
        lapse(store, lease)
        assert store.leases.claim(job, HARDWARE)
    for action in (lease.renew, lease.hand_back):
        with pytest.raises(LeaseLost):
            action()


def test_a_job_that_keeps_losing_its_worker_fails(store):
    job = new_job(store)
    for _ in range(store.settings.attempts):
        lapse(store, store.leases.claim(job, HARDWARE))
    assert store.jobs.get("p", job).error.code == "worker_lost"


def test_only_attempts_that_broke_off_count_and_the_last_gives_the_reason(store):
    job = new_job(store)
    for _ in range(5):
        store.leases.claim(job, HARDWARE).hand_back()
    lapse(store, store.leases.claim(job, HARDWARE))
    for reason in ("First.", "Second."):
        store.leases.claim(job, HARDWARE).crash(JobError(code="crashed", message=reason))
    error = store.jobs.get("p", job).error
    assert error.code == "crashed" and "3 times" in error.message and "Second." in error.message


def test_of_jobs_with_the_same_work_one_runs_and_the_rest_hold_up_no_other(store):
    twins, other = [new_job(store) for _ in range(8)], new_job(store)

    def claim(job):
        return store.leases.claim(job, HARDWARE, lambda _: "same")

    with ThreadPoolExecutor(8) as pool:
        (lease,) = filter(None, pool.map(claim, twins))
    assert store.leases.claim_next(["q"], HARDWARE).job.id == other
    assert store.leases.claim_next(["q"], HARDWARE) is None
    store.jobs.cancel("p", lease.job.id)
    assert store.leases.claim_next(["q"], HARDWARE, lambda _: "same").job.id in twins


def test_a_workers_own_clock_decides_no_lease(store, monkeypatch):
    lease = store.leases.claim(new_job(store), HARDWARE)
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    store.leases.reclaim_expired()
    assert store.jobs.get("p", lease.job.id).state == "running"


def test_an_infinite_error_is_stored(store):
    lease = store.leases.claim(new_job(store), HARDWARE)
    lease.report(verification=Verification(status="failed", max_error=math.inf))
    assert store.jobs.get("p", lease.job.id).verification.max_error == math.inf


def test_workers_that_come_and_go_leave_one_sighting(store):
    for number in range(5):
        store.workers.register(f"gone{number}", HOST, alive_for_s=-1)
    assert [seen.is_live for seen in store.workers.statuses()] == [False]
    for name in "ab":
        store.workers.register(name, HOST, alive_for_s=60)
    assert [seen.is_live for seen in store.workers.statuses()] == [True, True]


def test_the_job_of_a_dead_compile_command_is_never_queued_again(store):
    job = new_job(store, queue=PRIVATE_QUEUE)
    lapse(store, store.leases.claim(job, HARDWARE))
    assert store.jobs.get("p", job).state == "failed"
