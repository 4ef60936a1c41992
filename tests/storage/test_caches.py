"""When a request is a hit."""

import hashlib
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.api.calls import client_of
from tests.records import plan, record, subject
from tests.stored import HARDWARE, HOST, build_of, new_job, overwrite
from tunery.documents import InputTensor, JobRequest, OpenSize, TuningSummary, Verification
from tunery_common.records import History, Lookup, Swap
from tunery_storage.builds import Build, build_key
from tunery_storage.leases import LeaseLost
from tunery_storage.tables import POOL

CONV, POOLING = subject("conv"), subject("max_pool")


def request(force=False, samples=None, pin=None, **tuning):
    tuning = {"budget_s": 60} | tuning
    return JobRequest(model="m", force=force, samples=samples, pin=pin, tuning=tuning)


@pytest.fixture
def publish(store, tmp_path):
    """Ends a job whose convolution has a record, and whose pooling got no trial."""
    (tmp_path / "model.so").write_bytes(b"code")
    store.records.add("p", record(4, 2.0))
    build = Build(
        key="k",
        lookups=[
            Lookup(subject=CONV, templates=["t@1"], best=record(4, 2.0).config_id),
            Lookup(subject=POOLING),
        ],
        samples=None,
        files={"model.so": store.files.put(tmp_path / "model.so")},
        verification=Verification(status="passed"),
        latency_ms=1,
    )

    def publish(wanted, cancelled=False, **changes):
        build.lookups[0] = build.lookups[0].model_copy(update=changes)
        build.lookups[2:] = [Lookup(subject=plan([]).subject)]
        lease = store.leases.claim(new_job(store, wanted), HARDWARE)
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
        (request(), request(tuner="ga", seed=5), True),
        (request(early_stopping=2), request(), False),
        (request(), request(early_stopping=2), True),
        (request(ops=["conv"]), request(ops=["nn.conv2d"]), True),
        (request(ops=["conv"]), request(), False),
        (request(), request(ops=["dense"], force=True), True),
        (request(pin="f"), request(pin="f"), True),
        (request(pin="f"), request(), False),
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


@pytest.mark.parametrize("content", [None, b"edoc"])
def test_a_build_whose_blob_is_gone_or_changed_is_no_hit(store, publish, content):
    overwrite(store, publish(request()).files["model.so"], content)
    assert store.builds.find_hit("p", "k", request()) is None


def test_another_project_has_no_hit_and_no_settled_workload(store, publish):
    publish(request())
    assert store.builds.find_hit("other", "k", request(trials=0)) is None
    assert store.records.history("other", [CONV.key]) == {CONV.key: History()}
    assert store.records.related("other", CONV.target, ["t@1"], 9) == []


def test_a_configuration_of_any_length_is_stored_and_can_be_passed_over(store, publish):
    knobs = {hashlib.sha256(bytes([n])).hexdigest(): n for n in range(256)}
    store.records.add("p", long := record(9, 0.1).model_copy(update={"knobs": knobs}))
    publish(request(), passed_over=[long.config_id])
    assert long in store.records.history("p", [CONV.key])[CONV.key].records
    assert store.builds.find_hit("p", "k", request())


def test_a_cancelled_job_settles_and_publishes_nothing(store, publish):
    with pytest.raises(LeaseLost):
        publish(request(), cancelled=True)
    assert store.builds.find_hit("p", "k", request(trials=0)) is None
    assert store.records.history("p", [CONV.key])[CONV.key].settled_at == []


def test_the_build_key_holds_model_shapes_target_threads_and_versions():
    def key(model="m", size=1, hardware=HARDWARE, threads=1, compiler="1", pin=None):
        inputs = [InputTensor(name="x", dtype="float32", shape=[size])]
        return build_key(
            JobRequest(model=model, threads=threads, pin=pin), [inputs], hardware, compiler
        )

    other = HARDWARE.model_copy(update={"cpu": "other"})
    keys = [
        key(),
        key(model="n"),
        key(size=2),
        *(
            key(size=OpenSize(**{"name": "n", "typical": 1} | change))
            for change in ({}, {"name": "m"}, {"typical": 2}, {"min": 1}, {"max": 9})
        ),
        key(hardware=other),
        key(threads=2),
        key(compiler="2"),
        key(pin="f"),
    ]
    assert len(set(keys)) == len(keys)


def test_a_plan_is_no_kernel_but_a_new_one_ends_the_hit(store, publish):
    publish(request())
    assert store.builds.find_hit("p", "k", request()).tuning.kernels == 2
    store.records.add("p", plan([Swap(key=CONV.key, instead_of="a", use="b")]))
    assert store.builds.find_hit("p", "k", request()) is None


def test_a_record_that_the_build_passed_over_hides_no_better_one(store, publish):
    store.records.add("p", unusable := record(99, 0.1))
    publish(request(), passed_over=[unusable.config_id])
    assert store.builds.find_hit("p", "k", request())
    store.records.add("p", record(6, 1.0))
    assert store.builds.find_hit("p", "k", request()) is None


def test_a_new_template_unsettles_its_workloads(store, publish):
    publish(request())
    publish(request(trials=0), templates=["t@1", "outside@1"])
    assert store.builds.find_hit("p", "k", request()) is None


def test_a_pinned_build_stays_a_hit_whatever_arrives(store, publish):
    publish(request(pin="f"))
    store.records.add("p", record(6, 1.0))
    assert store.builds.find_hit("p", "k", request(pin="f"))


def test_a_build_that_met_only_samples_is_verified_again_for_a_request_with_none(store, publish):
    build = publish(request())
    store.builds.evict("p", "k")
    build.samples = "s"
    publish(request())
    assert store.builds.find_hit("p", "k", request(samples="s")).is_verified
    assert not store.builds.find_hit("p", "k", request()).is_verified


def test_a_hit_that_ends_after_an_eviction_does_not_undo_it(store, publish):
    build = publish(request())
    lease = store.leases.claim(new_job(store), HARDWARE)
    lease.report(cache="hit")
    store.builds.evict("p", "k")
    lease.publish(build, TuningSummary())
    assert store.builds.find_hit("p", "k", request()) is None


@pytest.mark.parametrize(("alive_s", "cache"), [(60, "hit"), (0, "miss")])
def test_a_stopped_workers_compiler_gives_no_hits_after_an_upgrade(store, alive_s, cache):
    old, wanted = HOST.model_copy(update={"compiler": "older"}), JobRequest(model="m")
    build = build_of(store, b"code")
    build.key = build_key(wanted, [[]], HARDWARE, old.compiler)
    store.leases.claim(new_job(store), HARDWARE).publish(build, TuningSummary())
    store.workers.register("old", old, alive_s)
    assert client_of(store, "p").post("/v1/jobs", json={"model": "m"}).json["cache"] == cache


@pytest.mark.parametrize("package", ["tunery_compiler", "tunery_formats"])
def test_the_compilers_version_changes_with_its_code(package, tmp_path):
    copy = shutil.copytree(Path(find_spec(package).origin).parent, tmp_path / package)

    def version():
        script = "from tunery_common.versions import *; print(compiler_version(), end='')"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    assert version() == HOST.compiler
    deepest = max(copy.rglob("*.py"), key=lambda path: len(path.parts))
    deepest.write_text(deepest.read_text() + "# A fix.\n")
    assert version() != HOST.compiler
