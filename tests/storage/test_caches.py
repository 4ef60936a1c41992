"""When a request is a hit."""

import pytest

from tunery.hardware import detect_hardware
from tunery.records import Record, Swap
from tunery.types import FixedTensor, JobRequest, TuningSummary, Verification
from tunery_storage.builds import Build, build_key
from tunery_storage.leases import LeaseLost
from tunery_storage.tables import POOL

HARDWARE = detect_hardware()


def record(rows, seconds, status="ok"):
    fields = {"key": "conv", "workload": {}, "target": {}, "versions": {}, "template": "t"}
    return Record(
        **fields, knobs={"rows": rows}, status=status, seconds=seconds, tuner="xgb", device="d"
    )


def request(force=False, samples=None, **tuning):
    return JobRequest(model="m", force=force, samples=samples, tuning={"budget_s": 60} | tuning)


@pytest.fixture
def publish(store, tmp_path):
    """Ends a job whose `conv` has a record, and whose `pool` got no trial."""
    (tmp_path / "model.so").write_bytes(b"code")
    store.records.add("p", record(4, 2.0))
    build = Build(
        key="k",
        applied={"conv": record(4, 2.0).config_id, "pool": None},
        samples=None,
        files={"model.so": store.blobs.put(tmp_path / "model.so")},
        verification=Verification(status="passed"),
        latency_ms=1,
    )

    def publish(wanted, cancelled=False, applied=()):
        build.applied.update(applied)
        lease = store.leases.claim(store.jobs.create("p", wanted, [], None, "q").id, HARDWARE)
        if cancelled:
            store.jobs.cancel("p", lease.job.id)
        lease.publish(build, TuningSummary())
        return build

    return publish


@pytest.mark.parametrize(
    ("first", "second", "is_hit"),
    [
        (request(), request(), True),
        (request(), request(budget_s=30), True),
        (request(), request(trials=1000), True),
        (request(), request(budget_s=61), False),
        (request(), request(force=True), False),
        (request(), request(force=True, trials=0), True),
        (request(trials=10), request(trials=11), False),
        (request(trials=10), request(), False),
        (request(trials=0), request(trials=0), True),
        (request(trials=0), request(trials=1), False),
    ],
)
def test_a_hit_is_a_request_that_would_cause_no_trials(store, publish, first, second, is_hit):
    publish(first)
    assert (store.builds.find_hit("p", "k", second) is not None) == is_hit


def test_a_settled_workload_is_reused_even_where_the_default_won(store, publish):
    publish(request())
    assert store.builds.find_hit("p", "k", request()).tuning == TuningSummary(kernels=2, reused=2)


@pytest.mark.parametrize(
    ("project", "arrival", "is_hit"),
    [
        ("p", record(6, 3.0), True),
        ("p", record(6, None, "wrong"), True),
        ("p", record(6, 1.0), False),
        (POOL, record(6, 1.0), False),
        ("another project", record(6, 1.0), True),
    ],
)
def test_only_a_better_record_ends_the_hits(store, publish, project, arrival, is_hit):
    publish(request())
    store.records.add(project, arrival)
    assert (store.builds.find_hit("p", "k", request()) is not None) == is_hit


def test_new_samples_need_verifying(store, publish):
    publish(request())
    assert not store.builds.find_hit("p", "k", request(samples="s")).is_verified


def test_a_build_whose_blob_is_gone_is_no_hit(store, publish):
    store.blobs.path(publish(request()).files["model.so"].sha256).unlink()
    assert store.builds.find_hit("p", "k", request()) is None


def test_a_cancelled_job_settles_and_publishes_nothing(store, publish):
    with pytest.raises(LeaseLost):
        publish(request(), cancelled=True)
    assert store.builds.find_hit("p", "k", request(trials=0)) is None
    assert store.records.history("p", ["conv"])["conv"].settled_at == []


def test_the_build_key_holds_model_shapes_target_threads_and_versions():
    def key(model="m", size=1, hardware=HARDWARE, threads=1, compiler="1"):
        inputs = [FixedTensor(name="x", dtype="float32", shape=[size])]
        return build_key(JobRequest(model=model, threads=threads), inputs, hardware, compiler)

    other = HARDWARE.model_copy(update={"cpu": "other"})
    keys = [
        key(),
        key(model="n"),
        key(size=2),
        key(hardware=other),
        key(threads=2),
        key(compiler="2"),
    ]
    assert len(set(keys)) == len(keys)


def test_a_plan_is_no_kernel_but_a_new_one_ends_the_hit(store, publish):
    publish(request(), applied={"plan-1": None})
    assert store.builds.find_hit("p", "k", request()).tuning.kernels == 2

    swaps = [Swap(key="conv", instead_of="a", use="b")]
    changes = {"key": "plan-1", "template": "plan", "swaps": swaps}
    store.records.add("p", record(1, 1.0).model_copy(update=changes))

    assert store.records.history("p", ["plan-1"])["plan-1"].records[0].swaps == swaps
    assert store.builds.find_hit("p", "k", request()) is None
