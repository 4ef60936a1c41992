from concurrent.futures import ThreadPoolExecutor

import pytest

from tunery.hardware import detect_hardware
from tunery.types import JobRequest
from tunery_storage.leases import MAX_ATTEMPTS, PRIVATE_QUEUE, LeaseLost

HARDWARE = detect_hardware()


def new_job(store, queue="q"):
    return store.jobs.create("p", JobRequest(model="m"), [[]], None, queue).id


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
    for _ in range(MAX_ATTEMPTS):
        lapse(store, store.leases.claim(job, HARDWARE))
    assert store.jobs.get("p", job).error.code == "worker_lost"


def test_the_job_of_a_dead_compile_command_is_never_queued_again(store):
    job = new_job(store, PRIVATE_QUEUE)
    lapse(store, store.leases.claim(job, HARDWARE))
    assert store.jobs.get("p", job).state == "failed"
