"""Jobs that follow each other, or run side by side, on one machine's cores and records."""

import itertools
import json
import signal

import psutil
import pytest

from benchmarks.service import running_service
from tests.commands import wait_for
from tests.graphs import small_cnn
from tunery import Client, JobRequest
from tunery_common.cores import Cores

# Python runs this in each process of the service. It logs every timing of a candidate.
TIMING_LOG = """
import json, os, sys, time
if "tunery_worker.child" in sys.orig_argv:
    from tunery_compiler.measuring.runner import LocalRunner
    measure = LocalRunner.measure
    # Once it is confined, the child could not open it.
    log = open(os.path.join(os.path.dirname(__file__), "timings"), "a", buffering=1)
    def logged(runner, candidate, *arguments):
        start, outcome = time.monotonic(), measure(runner, candidate, *arguments)
        what = repr(candidate.template.workload) + candidate.id
        print(json.dumps([start, time.monotonic(), os.getpid(), what]), file=log)
        return outcome
    LocalRunner.measure = logged
"""


class Machine:
    def __init__(self, folder, service, client):
        self.folder, self.service, self.client = folder, service, client

    def submit(self, seed=0, **tuning):
        model = self.client.upload_model(small_cnn(self.folder / "m.onnx", seed)[0]).id
        return self.client.submit(JobRequest(model=model, threads=1, tuning=tuning)).id

    def start(self, seed=0, **tuning):
        job = self.submit(seed, **tuning)
        wait_for(lambda: self.client.job(job).tuning.trials >= 3)
        return job

    @property
    def timings(self):
        return sorted(map(json.loads, (self.folder / "timings").open()))

    @property
    def stored(self):
        return sum(each.records for each in self.client.list_records() if each.operator != "plan")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    (folder / "sitecustomize.py").write_text(TIMING_LOG)
    settings = {"PYTHONPATH": str(folder), "TUNERY_LOCK_DIR": str(folder / "locks")}
    with running_service(folder / "home", settings, 2) as service, Client(service.url) as client:
        yield Machine(folder, service, client)


@pytest.fixture
def machine(running):
    running.client.prune_records(keep=0)
    (running.folder / "timings").write_text("")
    return running


def test_the_next_job_resumes_a_cancelled_one(machine):
    cancelled = machine.client.cancel(machine.start())
    wait_for(lambda: not psutil.pid_exists(machine.timings[0][2]))
    kept, before = machine.stored, machine.timings

    job = machine.client.wait(machine.submit(trials=6))

    assert (
        kept >= cancelled.tuning.trials and machine.stored == kept + job.tuning.trials == kept + 6
    )
    later = {what for *_, what in machine.timings[len(before) :]}
    assert not later & {what for *_, what in before[:kept]}


def test_two_workers_take_turns_and_measure_nothing_twice(machine):
    jobs = [machine.submit(seed, early_stopping=1000) for seed in (1, 2)]
    wait_for(lambda: all(machine.client.job(job).tuning.trials >= 8 for job in jobs))
    timings = machine.timings
    for job in jobs:
        machine.client.cancel(job)
    wait_for(lambda: not any(psutil.pid_exists(timing[2]) for timing in timings))

    pairs = list(itertools.pairwise(timings))
    assert all(earlier[1] <= later[0] for earlier, later in pairs)
    assert sum(earlier[2] != later[2] for earlier, later in pairs) >= 3
    assert len({what for *_, what in timings}) == len(timings)


def test_a_suspended_worker_does_not_keep_the_cores(machine):
    job = machine.start(early_stopping=1000)
    worker, waits = psutil.Process(machine.timings[0][2]).parent(), []

    def note(seconds):
        waits.append(seconds)
        assert sum(waits) < 60

    worker.send_signal(signal.SIGSTOP)
    try:
        with Cores(machine.folder / "locks", note).held():
            pass
        with Cores(machine.folder / "locks", note).held():
            trials = machine.client.job(job).tuning.trials
    finally:
        worker.send_signal(signal.SIGCONT)

    wait_for(lambda: machine.client.job(job).tuning.trials > trials + 1)
    machine.client.cancel(job)
