"""Claims on workloads, a job's tallies, and the leases of its helpers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select, update

from tests.records import record, subject
from tests.stored import HARDWARE, HOST, new_job, running_job
from tunery.documents import Gpu, JobError
from tunery_common.cores import CoreSet, own_cores
from tunery_common.shared_tuning import OfferedWorkload, Tally
from tunery_storage import tables
from tunery_storage.leases import LeaseLost

KEY = subject().key


@pytest.fixture
def store(open_store, database_settings):
    return open_store(**database_settings)


def elsewhere(*numbers):
    return CoreSet(machine="another", numbers=numbers or (0,))


def offering(store, most_helpers=8, **tuning):
    lease = running_job(store, threads=1, tuning=tuning)
    store.offers.make(lease.job, HOST.compiler, most_helpers=most_helpers)
    return lease


def expire(store, table):
    with store.database.transaction() as connection:
        connection.execute(update(table).values(expires_at=0))


def test_one_of_many_jobs_gets_a_workload_until_it_lets_go_or_falls_silent(store):
    jobs = [running_job(store, project=str(number)) for number in range(6)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        granted = list(pool.map(lambda lease: lease.claims.take(KEY), jobs))
    assert sum(granted) == 1
    first = jobs.pop(granted.index(True))
    assert first.claims.take(KEY) and jobs[0].claims.take("another")

    expire(store, tables.claims)
    first.renew()
    assert not jobs[0].claims.take(KEY)
    first.claims.release()
    assert jobs[0].claims.take(KEY)
    expire(store, tables.claims)
    assert first.claims.take(KEY)


def test_a_job_that_waits_gets_the_next_turn(store):
    first, second = running_job(store), running_job(store)
    assert first.claims.take(KEY) and not second.claims.take(KEY, is_waiting=True)
    first.claims.release()
    assert not first.claims.take(KEY, is_waiting=True) and second.claims.take(KEY)
    second.claims.release()
    assert not second.claims.take(KEY) and first.claims.take(KEY)


def test_tallies_outlive_an_attempt_count_each_trial_once_and_keep_the_limit(store):
    first = offering(store, trials=3)
    helper = store.offers.join(HOST, elsewhere())
    for _ in range(2):
        helper.claims.add_trial(record(1, 1.0), is_gain=True)
    first.crash(JobError(code="compiler_crashed", message=""))
    second = store.leases.claim(first.job.id, HARDWARE)
    store.leases.reclaim_expired()
    for rows in (2, 3, 4):
        second.claims.add_trial(record(rows, 2.0), is_gain=False)

    assert second.claims.tallies() == {KEY: Tally(trials=3, without_gain=2)}
    assert len(store.records.history("p", [KEY])[KEY].records) == 3
    assert not store.records.history("other", [KEY])[KEY].records


@pytest.mark.parametrize("event", ["withdrawn", "cancelled", "restarted", "silent"])
def test_a_helper_that_has_lost_its_lease_adds_nothing(store, event):
    lease = offering(store)
    helper = store.offers.join(HOST, elsewhere())
    helper.renew()
    if event == "withdrawn":
        assert store.offers.withdraw(lease.job) == 1
    elif event == "cancelled":
        store.jobs.cancel("p", lease.job.id)
    elif event == "restarted":
        lease.hand_back()
        store.leases.claim(lease.job.id, HARDWARE)
    else:
        expire(store, tables.helpers)
        store.offers.remove_ended()

    claims = helper.claims
    for action in (
        helper.renew,
        lambda: claims.take(KEY),
        lambda: claims.add_trial(record(1, 1.0), True),
    ):
        with pytest.raises(LeaseLost):
            action()
    assert bool(store.offers.join(HOST, elsewhere())) == (event == "silent")


def test_only_a_worker_that_is_alike_and_disturbs_nobody_may_help(store):
    lease = offering(store, most_helpers=2)
    unlike = [
        {"compiler": "older"},
        {"tuners": ("ga",)},
        *({"hardware": HARDWARE.model_copy(update=c)} for c in ({"cpu": "x"}, {"l2_bytes": 1})),
    ]
    assert not any(store.offers.join(HOST.model_copy(update=u), elsewhere()) for u in unlike)
    assert not store.offers.join(HOST, own_cores())
    assert not store.offers.join(HOST, elsewhere(), but=[(lease.job.id, 1)])

    with ThreadPoolExecutor(4) as pool:
        joined = pool.map(lambda n: store.offers.join(HOST, elsewhere(0, n)), range(1, 5))
    (helper,) = filter(None, joined)
    assert store.offers.join(HOST, elsewhere(8)) and not store.offers.join(HOST, elsewhere(9))

    assert lease.claims.helpers() == helper.claims.helpers() == 2 and helper.workloads() is None
    offered = [OfferedWorkload(key=KEY, workload={"operator": "conv"}, calls=2)]
    store.offers.make(lease.job, HOST.compiler, offered)
    assert helper.workloads() == offered


def test_a_gpus_helper_must_be_on_another_machine(store):
    host = HOST.model_copy(update={"gpu": Gpu(api="cuda", model="G", arch="sm_90")})
    lease = store.leases.claim(new_job(store, hardware=host.offers[1]), HARDWARE)
    store.offers.make(lease.job, HOST.compiler)
    assert not store.offers.join(host, own_cores().model_copy(update={"numbers": (10**6,)}))
    assert store.offers.join(host, elsewhere()).hardware.gpu == host.gpu


def test_helpers_spread_over_jobs_and_give_way_to_one_that_starts_on_their_cores(store):
    jobs = [offering(store), offering(store)]
    helpers = [store.offers.join(HOST, elsewhere(core)) for core in (0, 1)]
    assert [helper.job.id for helper in helpers] == [lease.job.id for lease in jobs]

    running_job(store).report(cores=elsewhere(1))

    helpers[0].renew()
    with pytest.raises(LeaseLost):
        helpers[1].renew()


def test_an_ended_job_leaves_no_rows(store):
    lease = offering(store)
    helper = store.offers.join(HOST, elsewhere())
    helper.claims.take(KEY)
    helper.claims.add_trial(record(1, 1.0), is_gain=True)
    store.jobs.cancel("p", lease.job.id)
    expire(store, tables.claims)

    store.leases.reclaim_expired()
    store.offers.remove_ended()

    with store.database.transaction() as connection:
        for table in (tables.tallies, tables.claims, tables.offers, tables.helpers):
            assert connection.scalar(select(func.count()).select_from(table)) == 0


def test_the_claims_of_a_compiler_that_hangs_are_not_renewed(store, monkeypatch):
    monkeypatch.setattr("tunery_storage.claims._CLAIM_S", -1)
    hung, other = (store.leases.claim(new_job(store), HARDWARE) for _ in range(2))
    assert hung.claims.take("kept")
    monkeypatch.setattr("tunery_storage.claims._CLAIM_S", 60)
    hung.renew()
    assert not other.claims.take("kept")

    monkeypatch.setattr("tunery_storage.claims._CLAIM_S", -1)
    hung.renew()
    monkeypatch.setattr("tunery_storage.claims._CLAIM_S", 60)
    monkeypatch.setattr("tunery_storage.claims.LONGEST_TURN_S", 0)
    hung.renew()
    assert other.claims.take("kept")
