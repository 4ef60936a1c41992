"""What a real worker does when a job goes wrong."""

import contextlib
import time

import psutil
import pytest

from benchmarks.service import running_service
from tests.commands import have_ended, tunery_command, wait_for
from tests.graphs import Graph, small_cnn
from tunery import Client, InputError, JobRequest
from tunery_common.cores import Cores

# Python runs this in each process of the service. It breaks one template, in the compiler child.
WRONG_KERNEL = """
import sys
if "tunery_worker.child" in sys.orig_argv:
    from tunery_compiler.kernels.cpu.pooling import AveragePoolTemplate
    AveragePoolTemplate.initial = 5.0
"""


@contextlib.contextmanager
def service_and_client(home, **settings):
    with running_service(home, settings) as service, Client(service.url) as client:
        yield service, client


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    settings = {"TUNERY_LEASE_S": "6", "TUNERY_MAX_LOOP_S": "1"}
    with service_and_client(tmp_path_factory.mktemp("home"), **settings) as both:
        yield both


@pytest.fixture
def cnn(tmp_path):
    return small_cnn(tmp_path / "m.onnx")[0]


def submit(client, path, force=False, **tuning):
    model = client.upload_model(path).id
    return client.submit(JobRequest(model=model, threads=1, force=force, tuning=tuning)).id


def processes(service, word):
    """The service's own processes with that argument, parents first."""
    found = []
    for process in psutil.Process(service.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if word in process.cmdline() else []
    return found


def start_tuning(service, client, path, **tuning):
    """The job, the compiler child and its runner."""
    job = submit(client, path, force=True, **tuning)
    wait_for(lambda: client.job(job).tuning.trials > 0)
    return job, *processes(service, "tunery_worker.child")[:2]


def test_sigterm_hands_a_job_back_and_its_attempts_share_one_budget(shared, cnn):
    service, client = shared
    job, child, runner = start_tuning(service, client, cnn, trials=12)
    child.parent().terminate()
    finished = client.wait(job)
    assert (finished.state, finished.tuning.trials, finished.attempts) == ("succeeded", 12, 2)
    assert have_ended(child, runner)


def test_an_unsupported_operator_is_the_inputs_fault(shared, tmp_path):
    _, client = shared
    graph = Graph()
    y = graph.Sparkle(graph.input("x", [2, 2]), name="volume", domain="com.example")
    path = graph.save(tmp_path / "m.onnx", y)
    error = client.wait(submit(client, path)).error
    assert (error.code, error.fault) == ("unsupported_operator", "input")
    assert "com.example.Sparkle ('volume')" in error.message


def test_an_endless_loop_is_the_inputs_fault_and_is_tried_once(shared, tmp_path):
    service, client = shared
    graph = Graph()
    body = graph.loop_body(lambda _, __, x: [graph.Less(x, 2.0), graph.Sin(x)], "float32")
    y = graph.Loop("", True, graph.Tanh(graph.input("x", [1])), body=body, name="spin")
    job = client.wait(submit(client, graph.save(tmp_path / "m.onnx", y)))
    assert (job.error.code, job.error.fault, job.attempts) == ("endless_loop", "input", 1)
    assert "'spin'" in job.error.message and not processes(service, "tunery_worker.child")


def test_a_compiler_past_its_deadline_is_stopped(tmp_path, cnn):
    with service_and_client(tmp_path / "home", TUNERY_BUILD_TIMEOUT_S="0.2") as (service, client):
        assert client.wait(submit(client, cnn, budget_s=0)).error.code == "compiler_timeout"
        assert not processes(service, "tunery_worker.child")


def test_a_compiler_past_its_memory_is_stopped(tmp_path, cnn):
    settings = {"TUNERY_MAX_COMPILER_MEMORY_BYTES": "100MB"}
    done = tunery_command(tmp_path / "home", "compile", cnn, "-o", tmp_path / "out", **settings)
    assert done.returncode == 1 and "TUNERY_MAX_COMPILER_MEMORY_BYTES" in done.stderr


def test_waiting_for_the_cores_counts_towards_neither_budget_nor_deadline(tmp_path):
    graph, locks = Graph(), tmp_path / "locks"
    y = graph.MatMul(graph.input("x", [8, 8]), graph.weights(8, 8))
    settings = {"TUNERY_BUILD_TIMEOUT_S": "15", "TUNERY_LOCK_DIR": str(locks)}
    with service_and_client(tmp_path / "home", **settings) as (_, client):
        with Cores(locks).held():
            job = submit(client, graph.save(tmp_path / "m.onnx", y), budget_s=5, trials=1)
            wait_for(lambda: client.job(job).stage == "waiting for cores")
            time.sleep(19)
            waiting = client.job(job)
            assert (waiting.tuning.trials, waiting.waiting.reason) == (0, "cores")
            assert "Waiting for cores" in client.logs(job)[-1].message
        finished = client.wait(job)
        assert any("It has the cores" in line.message for line in client.logs(job))
    assert (finished.state, finished.tuning.trials) == ("succeeded", 1)


def test_a_wrong_kernel_fails_the_job_and_publishes_nothing(tmp_path, cnn):
    (tmp_path / "sitecustomize.py").write_text(WRONG_KERNEL)
    with service_and_client(tmp_path / "home", PYTHONPATH=str(tmp_path)) as (_, client):
        job = client.wait(submit(client, cnn, trials=0))
        assert (job.state, job.error.code) == ("failed", "verification_failed")
        assert job.verification.status == "failed" and job.verification.max_error > 1e-3
        with pytest.raises(InputError, match="Only a succeeded job"):
            client.artifacts(job.id)
        assert client.job(submit(client, cnn, trials=0)).cache == "miss"
    assert len(list((tmp_path / "home/blobs").glob("*/*"))) == 1, "Only the upload is stored."
