"""SIGKILL for each part of the embedded service, at each stage of a job."""

import contextlib
import json
import signal
import subprocess

import httpx
import psutil
import pytest

from benchmarks.service import environment_for
from tests.commands import TUNERY, have_ended, wait_for
from tests.faults.rig import CHILD, Rig

# Each with its gate.
STAGES = {
    "queued": "in queued",
    "starting": "in starting",
    "importing": "in importing",
    "tuning": "after a trial",
    "comparing": "in comparing",
    "building": "in building",
    "verifying": "in verifying",
    "storing": "in storing",
}
ALL, IN_THE_CHILD = list(STAGES), list(STAGES)[1:-1]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), TUNERY_ATTEMPTS="8") as rig:
        rig.serve()
        yield rig


def kill(processes):
    assert processes
    for action in (psutil.Process.suspend, psutil.Process.kill):  # So that none sees another go.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)
    wait_for(lambda: have_ended(*processes))


def kill_the_child(rig, waiting):
    kill([waiting])


def kill_the_worker(rig, waiting):
    kill([waiting.parent() if CHILD in waiting.cmdline() else waiting])


def kill_the_api(rig, waiting):
    kill(rig.processes("gunicorn"))


def kill_everything(rig, waiting):
    kill(rig.processes())


@pytest.mark.parametrize(
    ("fault", "stages"),
    [
        (kill_the_child, IN_THE_CHILD),
        (kill_the_api, ALL),
        (kill_the_worker, ALL),
        (kill_everything, ALL),
    ],
    ids=lambda case: getattr(case, "__name__", None) or f"at {len(case)} stages",
)
def test_one_job_outlives_a_kill_at_stage_after_stage(rig, fault, stages):
    rig.close_gates(*(STAGES[stage] for stage in stages))
    job, measured = rig.submit(trials=2), set()
    for stage in stages:
        waiting = rig.reach(STAGES[stage])
        wait_for(lambda stage=stage: rig.client.job(job).stage == stage)
        measured |= rig.records()

        fault(rig, waiting)

        rig.open_gate(STAGES[stage])
        if fault is kill_everything:
            rig.serve()
    ended = rig.assert_has_recovered(job, measured)
    broken_off = 0 if fault is kill_the_api else len(set(stages) - {"queued"})
    assert (ended.tuning.trials, ended.attempts) == (2, 1 + broken_off)
    assert (ended.tuning.tuned, ended.tuning.reused, ended.tuning.stopped) == (1, 0, "trials")


def test_a_job_that_keeps_crashing_fails_with_the_reason(rig):
    rig.close_gates("in starting")
    job = rig.submit()
    for _ in range(8):
        child = rig.reach("in starting")
        rig.close_gates("in starting")
        child.send_signal(signal.SIGSEGV)

    error = rig.ended(job).error
    rig.open_gate("in starting")
    assert error.code == "compiler_crashed" and "8 times" in error.message
    assert "SIGSEGV" in error.message
    rig.assert_is_tidy()


def test_an_upload_that_its_api_does_not_outlive_leaves_nothing(rig):
    def body():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
        yield bytes(2**20)
        wait_for(lambda: list(rig.home.glob("scratch/upload-*/*")))
        kill(rig.processes("gunicorn"))

    with pytest.raises(httpx.TransportError):
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        httpx.post(f"{rig.service.url}/v1/models", content=body(), headers=headers)
    rig.assert_is_tidy()
    assert rig.get("/readyz").status_code == 200


def test_the_next_command_clears_up_after_a_killed_compile(rig, tmp_path_factory):
    rig.new_request()
    temporary = tmp_path_factory.mktemp("t")
    environment = environment_for(rig.folder / "own") | rig.settings | {"TMPDIR": str(temporary)}
    rig.close_gates("after a trial")
    command = [TUNERY, "compile", rig.model, "-o", rig.folder / "out", "--tuner=random"]
    with subprocess.Popen(command, env=environment) as process:
        rig.reach("after a trial")
        process.kill()
    rig.open_gate("after a trial")
    assert list(temporary.iterdir())

    listed = subprocess.check_output([TUNERY, "records", "list", "--json"], env=environment)

    assert json.loads(listed)[0]["records"] == 1 and not list(temporary.iterdir())
    rig.assert_is_tidy()
