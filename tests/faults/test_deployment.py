"""Two APIs and two workers that share no folder, on PostgreSQL, Redis and MinIO."""

import collections
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from tests.commands import tunery_command, wait_for
from tests.faults.rig import CHILD, LEASE_S, Rig
from tests.stored import HARDWARE, overwrite
from tunery import Client, TuneryError
from tunery.digests import FileDigest
from tunery_common.settings import Settings
from tunery_storage.blobs import open_blobs
from tunery_worker.queue import JobQueue, queue_name

OTHER_SECRETS = {"PGPASSWORD": "of-libpq", "CI_JOB_TOKEN": "of-a-pipeline", "X": "a://b:of-a-url@c"}


@pytest.fixture(scope="module")
def rig(tmp_path_factory, postgres, redis, minio):
    settings = postgres.new_settings() | redis.new_settings() | minio.new_settings()
    with Rig(tmp_path_factory.mktemp("rig"), **settings, **OTHER_SECRETS) as rig:
        rig.workers = [rig.start_worker(name) for name in ("worker1", "worker2")]
        made = tunery_command(
            rig.folder / "admin", "tokens", "create", "--role=operator", **settings
        )
        rig.token = made.stdout.strip()
        rig.replicas = [rig.serve(name, workers=0).url for name in ("api1", "api2")]
        wait_for(lambda: rig.get("/v1/targets").json()["targets"][0]["workers"] == 2)
        yield rig


@pytest.fixture
def settings(rig, monkeypatch):
    for name, value in (rig.settings | {"TUNERY_HOME": str(rig.folder / "admin")}).items():
        monkeypatch.setenv(name, value)
    return Settings.from_environment()


def metrics(rig):
    families = text_string_to_metric_families(rig.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    return collections.Counter(values)


@contextlib.contextmanager
def away(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def test_twenty_identical_requests_compile_once_and_the_metrics_say_so(rig):
    request, before = rig.new_request(trials=2), metrics(rig)
    rig.close_gates("in starting")

    def submit(number):
        with Client(rig.replicas[number % 2], token=rig.token) as client:
            return client.submit(request).id

    with ThreadPoolExecutor(20) as pool:
        jobs = list(pool.map(submit, range(20)))
    rig.reach("in starting")
    waiting, queue = metrics(rig), queue_name(HARDWARE)
    rig.open_gate("in starting")
    ended = list(map(rig.ended, jobs))

    assert sorted((job.state, job.cache, job.tuning.trials) for job in ended) == [
        *[("succeeded", "hit", 0)] * 19,
        ("succeeded", "miss", 2),
    ]
    assert len({rig.client.artifacts(job)[0].sha256 for job in jobs}) == 1
    assert (waiting["tunery_jobs", queue, "queued"], waiting["tunery_workers", queue]) == (19, 2)
    assert waiting["tunery_queue_age_seconds", queue] > 0
    grown = metrics(rig) - before
    assert [grown[f"tunery_cache_{name}_total",] for name in ("hits", "misses")] == [19, 1]
    assert (grown["tunery_trials_total", "ok"], grown["tunery_jobs_ended_total", "succeeded"]) == (
        2,
        20,
    )
    assert grown["tunery_stage_seconds_count", "building"] == 1
    assert grown["tunery_stage_seconds_sum", "building"] > 0


def test_a_job_outlives_each_server_in_turn_and_duplicates_of_its_message(
    rig, settings, postgres, redis, minio
):
    gates = {"in starting": None, "after a trial": postgres, "after a file": minio}
    rig.close_gates(*gates)
    job, measured = rig.submit(trials=3), set()
    for gate, server in gates.items():
        rig.reach(gate)
        JobQueue(settings).announce(job, queue_name(HARDWARE))
        measured |= rig.records()
        with away(server) if server else contextlib.nullcontext():
            rig.open_gate(gate)
            if server:
                part = "database" if server is postgres else "storage"
                unready = rig.get("/readyz").json()
                assert (unready["status"], unready["code"]) == (503, f"{part}_unavailable")
                assert str(server.port) not in unready["detail"]
                assert rig.get("/healthz").status_code == 200
                time.sleep(LEASE_S + 1)

    ended = rig.assert_has_recovered(job, measured)
    JobQueue(settings).announce(job, queue_name(HARDWARE))
    assert ended.tuning.trials == 3
    assert rig.get("/readyz").json()["checked"] == ["database", "storage", "disk"]
    assert rig.client.job(job) == ended


def test_jobs_need_no_message_and_workers_listen_again_when_redis_is_back_empty(rig, redis):
    rig.close_gates("in queued")
    announced = rig.submit(trials=0)
    rig.reach("in queued")
    with away(redis):
        unannounced = rig.client.submit(request := rig.new_request(trials=0)).id
        assert rig.client.check_ready().broker == "unavailable"
        rig.open_gate("in queued")
        assert rig.ended(announced).state == "succeeded"
        rig.assert_has_recovered(unannounced)

    with Redis.from_url(rig.settings["TUNERY_BROKER_URL"]) as broker:
        wait_for(lambda: broker.info("clients")["blocked_clients"] == 2)
    assert rig.client.submit(request).cache == "hit"
    wait_for(lambda: rig.client.check_ready().broker == "ok")


def test_readyz_names_servers_that_hang_and_answers_all_the_same(rig, postgres, redis, minio):
    servers = [psutil.Process(server.process.pid) for server in (postgres, redis, minio)]
    with frozen([*servers, *servers[0].children()]):
        unready = rig.get("/readyz")
    assert unready.status_code == 503
    assert all(part in unready.text for part in ("database", "storage"))
    wait_for(lambda: rig.get("/readyz").status_code == 200)


def test_a_worker_frozen_with_its_compiler_is_taken_over_and_wakes_to_change_nothing(rig):
    rig.close_gates("after a trial")
    job = rig.submit(trials=2)
    worker = rig.reach("after a trial").parent()
    wait_for(lambda: rig.client.job(job).tuning.trials == 1)
    measured = rig.records()

    with frozen([worker, *worker.children(recursive=True)]):
        rig.open_gate("after a trial")
        ended = rig.ended(job)

    wait_for(lambda: rig.events(job_id=job, event="job cancelled, or taken over"))
    assert rig.assert_has_recovered(job, measured) == ended and ended.attempts == 2


def test_a_frozen_compiler_is_replaced_and_cancelling_stops_the_next(rig):
    rig.close_gates("in starting")
    job = rig.submit(early_stopping=1000)
    with frozen([rig.reach("in starting")]):
        rig.open_gate("in starting")
        wait_for(lambda: rig.client.job(job).tuning.trials)
    measured = rig.records()

    assert rig.client.cancel(job).attempts == 2

    wait_for(lambda: not rig.processes(CHILD), timeout_s=5)
    assert rig.client.job(job).state == "cancelled" and measured <= rig.records()
    rig.assert_is_tidy()


def test_damaged_files_are_not_handed_out_and_the_next_job_repairs_them(rig, settings):
    store = SimpleNamespace(settings=settings, blobs=open_blobs(settings))
    request = rig.new_request(trials=0)
    first = rig.ended(rig.client.submit(request).id).id
    (weights,) = (each for each in rig.client.artifacts(first) if each.name == "model.params")
    for blob in (FileDigest(**dict(weights)), FileDigest.of(rig.model)):
        overwrite(store, blob, bytes(blob.size))

    assert rig.get(f"/v1/jobs/{first}/artifacts").status_code == 410
    with pytest.raises(TuneryError, match="digest"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.client, "artifacts", lambda _: [weights])  # A link from before.
        rig.client.download(first, rig.folder / "never")
    assert rig.ended(rig.client.submit(request).id).error.code == "blob_damaged"
    rig.client.upload_model(rig.model)
    again = rig.assert_has_recovered(rig.client.submit(request).id, results=2)
    assert again.cache == "miss" and rig.client.artifacts(first)


def test_gc_beside_a_job_that_is_storing_and_sigterm_hands_that_job_back(rig):
    rig.close_gates("after a file")
    job = rig.submit(trials=0)
    worker = rig.reach("after a file")

    done = tunery_command(rig.folder / "admin", "gc", "--older-than=0", "--json", **rig.settings)
    assert json.loads(done.stdout)["blobs"] > 0 and [each.id for each in rig.client.jobs()] == [job]
    worker.terminate()
    rig.open_gate("after a file")

    assert next(each for each in rig.workers if each.pid == worker.pid).wait(60) == 0
    assert rig.events(job_id=job, event="job handed back")
    assert rig.assert_has_recovered(job).attempts == 2


def test_logs_have_ids_and_neither_they_nor_the_compiler_have_secrets(rig, postgres, redis, minio):
    rig.close_gates("in starting")
    created = httpx.post(
        f"{rig.service.url}/v1/jobs?signature=of-a-link",
        json=rig.new_request().model_dump(),
        headers={"Authorization": f"Bearer {rig.token}", "X-Request-Id": "deploy-17"},
    )
    environment = str(rig.reach("in starting").environ())
    job = rig.client.cancel(created.json()["id"]).id
    rig.open_gate("in starting")

    events = {each["event"] for each in rig.events(job_id=job, request_id="deploy-17")}
    assert events >= {"request", "job started"}
    secrets = [rig.token, postgres.password, redis.password, minio.password]
    secrets += ["of-a-link", "of-libpq", "of-a-pipeline", "of-a-url"]
    text = environment + "".join(log.read_text() for log in rig.logs)
    assert [secret for secret in secrets if secret in text] == []
