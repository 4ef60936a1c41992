"""Whatever befalls a tracker or a device, a job goes on or ends soon, and no kernel is blamed."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time

import pytest
from tvm import tirx

from tests.commands import TUNERY, wait_for
from tests.compiling import Notebook, build
from tests.graphs import small_cnn
from tests.open_workloads import symbol
from tunery import TuneryError
from tunery.documents import TuningOptions
from tunery.documents.waiting import WAITING_FOR_DEVICE as WAITING
from tunery_common.cores import Cores
from tunery_common.host_cpu import allowed_cores
from tunery_common.rpc.survey import listing
from tunery_common.settings import lock_dir
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.measuring.opening import open_executor
from tunery_compiler.measuring.runner import Timed
from tunery_compiler.tir.program import Program
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Dense

PROMISED_S = 30
TRIALS = 5
DEATH, FROST = pytest.param(signal.SIGKILL, id="dies"), pytest.param(signal.SIGSTOP, id="freezes")
TVMS_SERVER = (sys.executable, "-m", "tvm.exec.rpc_server", "--host=127.0.0.1")


class Saboteur(Notebook):
    """Strikes once, after the second record or when a stage begins."""

    def __init__(self, strike, when="tuning"):
        super().__init__()
        self._strike, self._when, self.struck_at = strike, when, None

    def add(self, record):
        super().add(record)
        if self._when == "tuning" and len(self.records) == 2:
            self._act()

    def stage(self, name):
        super().stage(name)
        if self._when == name != "tuning":
            self._act()

    def _act(self):
        if self.struck_at is None:
            self.struck_at = time.monotonic()
            self._strike()


def job(lab, target, notebook=None, trials=TRIALS):
    notebook = notebook or Notebook()
    path, inputs = small_cnn(lab.folder / "m.onnx")
    build(path, inputs, lab.folder / "out", notebook, trials=trials, target=target)
    return notebook


def refusal(lab, target, notebook=None):
    notebook, began = notebook or Notebook(), time.monotonic()
    with pytest.raises(TuneryError) as caught:
        job(lab, target, notebook)
    assert time.monotonic() - (getattr(notebook, "struck_at", None) or began) < PROMISED_S
    assert {record.status for record in notebook.records} <= {"ok"}
    assert notebook.verdict is None
    return f"{caught.value.code}: {caught.value.message}"


def assert_whole(notebook):
    assert notebook.summary.trials == TRIALS
    assert {record.status for record in notebook.records} == {"ok"}
    assert notebook.verdict.status == "passed"


@contextlib.contextmanager
def runner_for(target, **options):
    with (
        open_executor(target, Cores(lock_dir())) as executor,
        contextlib.closing(executor.runner(TuningOptions(**options))) as runner,
    ):
        yield runner, Task(Dense(rows=24, depth=32, columns=64), target, calls=1).default


def test_a_wrong_key_is_named_beside_those_that_exist(lab):
    lab.device(key="other")
    problem = refusal(lab, lab.target())
    assert problem.startswith("no_device") and lab.key in problem and "'other'" in problem


@pytest.mark.parametrize(
    "tracker", ["absent", pytest.param("frozen", marks=pytest.mark.own_tracker), "something else"]
)
def test_a_tracker_that_does_not_answer_is_named(lab, closed_port, tracker):
    address = f"127.0.0.1:{closed_port}" if tracker == "absent" else str(lab.address)
    if tracker == "frozen":
        lab.tracker.signal(signal.SIGSTOP)
    if tracker == "something else":
        address = str(lab.device().address)
    problem = refusal(lab, lab.target(tracker=address))
    assert problem.startswith("tracker_unreachable") and address in problem


def test_a_device_of_another_architecture_is_named(lab):
    device = lab.device()
    problem = refusal(lab, lab.target(preset="raspberry-pi-4"))
    assert problem.startswith("wrong_device")
    assert f"{device.address} is x86_64, but the target is aarch64" in problem
    wait_for(lambda: lab.states() == ["free"])


def test_a_device_with_too_few_cores_or_no_gpu_is_named(lab):
    lab.device()
    threads = allowed_cores() + 1
    assert f"of the job's {threads} threads" in refusal(lab, lab.target(threads, cores=threads))
    assert "has no opencl GPU" in refusal(lab, lab.target(preset="opencl"))


@pytest.mark.parametrize("ending", [DEATH, FROST])
def test_the_loss_of_the_only_device_ends_the_job_and_keeps_its_records(lab, ending):
    device = lab.device()
    notebook = Saboteur(lambda: device.signal(ending))

    problem = refusal(lab, lab.target(), notebook)  # With the default patience.

    assert problem.startswith("device_lost") and str(device.address) in problem
    assert len(notebook.records) == 2 and lab.states() == ["gone"]


def test_a_device_that_froze_before_the_job_is_not_taken_for_busy(lab):
    lab.device().signal(signal.SIGSTOP)
    notebook = Notebook()
    assert refusal(lab, lab.target(), notebook).startswith("device_lost")
    assert WAITING not in notebook.stages


@pytest.mark.parametrize("ending", [DEATH, FROST])
def test_other_devices_take_over_in_tuning_and_in_verification(lab, ending):
    devices = {str(device.address): device for device in [lab.device() for _ in range(3)]}

    def strike_one_in_use():
        devices.pop(next(name for name, each in devices.items() if each.sessions())).signal(ending)

    class Twice(Saboteur):
        def stage(self, name):
            if name == "verifying" and len(devices) == 2:
                strike_one_in_use()

    notebook = job(lab, lab.target(patience_s=3), Twice(strike_one_in_use))

    assert_whole(notebook)
    assert [notebook.verdict.device] == list(devices)
    assert len({record.device for record in notebook.records}) > 1


@pytest.mark.parametrize("ending", [DEATH, FROST])
def test_a_device_that_fails_within_a_trial_leaves_no_verdict_on_the_kernel(lab, ending):
    first = lab.device()
    with runner_for(lab.target(patience_s=5), min_repeat_ms=300) as (runner, candidate):
        assert runner.check(candidate, 60).device == str(first.address)
        second = lab.device()
        threading.Timer(0.3, first.signal, [ending]).start()
        outcome = runner.measure(candidate, None, timeout_s=4)  # It ends before the patience.
    assert (outcome.status, outcome.device) == ("ok", str(second.address))


@pytest.mark.parametrize("ending", [DEATH, FROST])
def test_a_session_that_is_ended_from_outside_is_replaced(lab, ending):
    device = lab.device()
    notebook = Saboteur(lambda: os.kill(device.sessions()[0], ending))
    assert_whole(job(lab, lab.target(), notebook))


@pytest.mark.own_tracker
def test_a_job_outlives_its_tracker_and_devices_return_to_a_new_one(lab):
    lab.device()
    assert_whole(job(lab, lab.target(), Saboteur(lab.tracker.kill)))
    assert lab.start(TUNERY, "tracker", "--port", lab.address.port).address == lab.address
    wait_for(lambda: lab.states() == ["free"])


def test_a_job_waits_for_a_busy_device_longer_than_for_a_lost_one_and_says_so(lab):
    lab.device()
    target = lab.target(patience_s=1)
    holder = lab.other_client()

    notebook = job(lab, target, Saboteur(threading.Timer(7, holder.kill).start, when=WAITING))

    assert_whole(notebook)
    waited = notebook.stages.index(WAITING)
    assert notebook.stages[waited - 1 : waited + 2] == ["tuning", WAITING, "tuning"]


def test_a_job_stops_waiting_when_the_busy_device_freezes(lab):
    device = lab.device()
    lab.other_client()
    notebook = Saboteur(lambda: device.signal(signal.SIGSTOP), when=WAITING)
    assert refusal(lab, lab.target(), notebook).startswith("device_lost")


@pytest.mark.parametrize(
    ("call", "status"), [("abort", "error"), ("pause", "timeout"), ("getpid", "wrong")]
)
def test_a_faulty_kernel_is_blamed_itself_and_the_device_serves_on(lab, monkeypatch, call, status):
    def faulty(_template, name, signature, _knobs):
        program = Program(threaded=False)
        for number, tensor in enumerate(signature):
            program.parameter(f"tensor{number}", tensor.shape)
        program.add(tirx.Evaluate(tirx.call_extern("int32", call)))
        return program.finish(name)

    lab.device()
    target = lab.target(patience_s=2)
    with monkeypatch.context() as patch, runner_for(target) as (runner, candidate):
        patch.setattr(DenseTemplate, "function", faulty)
        assert runner.measure(candidate, None, timeout_s=4).status == status
    with runner_for(target) as (runner, candidate):
        assert runner.measure(candidate, None, timeout_s=60).status == "ok"


def test_kernels_of_open_sizes_are_checked_and_timed_there(lab):
    lab.device()
    work, target = Dense(rows=symbol("rows", 8), depth=16, columns=8), lab.target()
    first, second = (
        Task(work, target, calls=1).candidates[0],
        Task(work, target, calls=1).candidates[1],
    )
    with runner_for(target, min_repeat_ms=0) as (runner, _):
        alone = runner.measure(first, None, timeout_s=60)
        beside = runner.measure(second, Timed(first, alone.seconds), timeout_s=60)
    assert (alone.status, beside.status) == ("ok", "ok")


def test_stray_connections_stop_neither_tracker_nor_device(lab):
    device = lab.device()
    for address in (lab.address, device.address):
        for message in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\x71\xf2\x0f\x00\xff\xff\xff\xff"):
            with socket.create_connection(address) as connection:
                connection.sendall(message)
    assert job(lab, lab.target(), trials=0).verdict.status == "passed"


@pytest.mark.parametrize("ending", [DEATH, FROST])
def test_tvms_own_server_serves_and_its_loss_is_named(lab, ending):
    server = lab.start(*TVMS_SERVER, "--key", lab.key, "--tracker", lab.address)
    wait_for(lambda: listing(lab.address, lab.key).free)
    target = lab.target(patience_s=3)
    assert_whole(job(lab, target))
    assert refusal(lab, target, Saboteur(lambda: server.signal(ending))).startswith("device_lost")
