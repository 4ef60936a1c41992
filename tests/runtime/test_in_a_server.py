"""Threads, forks, signals and unloading. A call with endless `rounds` stands for a long one."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import tunery
from tests.compiling import unverified
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.memory import in_new_process
from tests.tar_files import untar
from tunery.native.library import own_library
from tunery_common.host_cpu import allowed_cores

LOADERS = {
    "tunery.load": "import tunery; model = tunery.load('.')",
    "run.Model": "import run; model = run.Model()",
}
PROLOGUE = """
import os, signal, threading, time, numpy
{loader}
inputs = dict(numpy.load({inputs!r}))
endless = inputs | {{"rounds": numpy.array(2**60)}}
expected = model.run(inputs)["y"]

def is_right():
    return (model.run(inputs)["y"] == expected).all()

def start_an_endless_call():
    threading.Thread(target=model.run, args=[endless], daemon=True).start()
    start = time.process_time()
    while time.process_time() < start + 0.05:
        time.sleep(0.01)
"""


@pytest.fixture(params=[(name, n) for name in LOADERS for n in (1, 2)], ids=str)
def server(request, looping, tmp_path):
    """Runs a script in a process that has loaded the model, and returns what it prints."""
    (loader, threads), (path, _, artifacts) = request.param, looping
    folder = untar(artifacts[threads] / "bundle.tar.gz", tmp_path)
    prologue = PROLOGUE.format(loader=LOADERS[loader], inputs=str(path.with_name("x.npz")))
    return lambda script: subprocess.check_output(
        [sys.executable, "-Wignore", "-c", prologue + script], cwd=folder, text=True, timeout=120
    )


def test_calls_and_forks_go_on_while_another_thread_is_inside_a_call(server):
    script = """
start_an_endless_call()
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(60)
        is_alone = len(os.listdir("/proc/self/task")) == 1
        works = is_right() and len(os.listdir("/proc/self/task")) == model.threads
        model.close()
        os._exit(0 if is_alone and works else 1)
    print(os.waitpid(child, 0)[1], is_right())
"""
    assert server(script) == "0 True\n" * 20


def test_ctrl_c_interrupts_a_call_and_a_handler_that_returns_does_not(server):
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
def handler(*_):
    print(is_right())
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.1)
try:
    model.run(endless)
except KeyboardInterrupt:
    print("interrupted", is_right())
"""
    assert server(script) == "True\ninterrupted True\n"


@pytest.mark.parametrize("threads", [1, 2])
def test_many_callers_get_exactly_what_one_would(looping, threads):
    path, inputs, artifacts = looping
    model = tunery.load(artifacts[threads])
    feeds = [{"x": inputs["x"] * n / 100, "rounds": np.array(n % 7)} for n in range(300)]
    alone = [tunery.load(artifacts[threads], threads=1).run(feed)["y"] for feed in feeds[:8]]
    expected = [model.run(feed)["y"] for feed in feeds]

    with ThreadPoolExecutor(6) as pool:
        results = [outputs["y"] for outputs in pool.map(model.run, feeds)]

    assert np.array_equal(results, expected) and np.array_equal(alone, expected[:8])
    assert_matches_onnxruntime({"y": results[-1]}, path, feeds[-1])


def test_a_model_that_is_closed_finishes_its_calls_and_leaves_its_results(looping):
    _, inputs, artifacts = looping
    with ThreadPoolExecutor(3) as pool, tunery.load(artifacts[2]) as model:
        first = model.run(inputs)["y"]
        kept = first.copy()
        calls = [pool.submit(model.run, inputs | {"rounds": np.array(3)}) for _ in range(500)]
        calls[20].result()
    for call in calls:
        error = call.exception()
        assert error.code == "model_closed" if error else (call.result()["y"] == kept).all()
    assert (first == kept).all()
    for use in (lambda: model.run(inputs), lambda: model.reseed(1)):
        with pytest.raises(tunery.InputError, match="has been closed"):
            use()


def left_behind(artifact, inputs):
    gc.disable()
    process = psutil.Process()

    def used_after(loads):
        for _ in range(loads):
            tunery.load(artifact).run(inputs)
        maps = Path("/proc/self/maps").read_text().count("\n")
        return np.array([process.num_threads(), process.num_fds(), maps, process.memory_info().rss])

    before = used_after(20)
    return used_after(400) - before


def test_unloading_frees_everything(looping):
    threads, files, maps, memory = in_new_process(left_behind, looping[2][2], looping[1])
    assert (threads, files) == (0, 0) and maps < 5 and memory < 2**20


def test_many_models_live_in_one_process_and_hold_no_file_open(tmp_path):
    artifacts, x = {}, {"x": np.array([-2.0], np.float32)}
    for op_type, result in {"Abs": 2, "Relu": 0}.items():
        g = Graph()
        path = g.save(tmp_path / "m.onnx", getattr(g, op_type)(g.input("x", [1]), output="y"))
        artifacts[result] = unverified(path, x, tmp_path / op_type)
    gc.collect()
    files = psutil.Process().num_fds()
    models = [(result, tunery.load(folder)) for result, folder in [*artifacts.items()] * 100]
    assert psutil.Process().num_fds() <= files
    assert all(model.run(x)["y"] == result for result, model in models)


def test_the_thread_count_is_set_at_load_within_the_cores(looping):
    artifacts, cores = looping[2], allowed_cores()
    counts = [tunery.load(artifacts[2], threads=n).threads for n in (None, 1, 2, 10**6)]
    assert counts == [min(2, cores), 1, min(2, cores), min(cores, 256)]
    assert tunery.load(artifacts[1], threads=2).threads == 1
    for wrong in (0, -1, 1.5, "2"):
        with pytest.raises(tunery.InputError, match="A thread count is a whole number from 1"):
            tunery.load(artifacts[2], threads=wrong)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "5000 100000"}, 1),
        ("0::/a", {"b/cpu.max": "100000 100000"}, None),
        ("2:memory:/x\n1:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("1:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_a_containers_cpu_limit_is_found(groups, files, limit, tmp_path):
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000", "../../../proc/self/cgroup": groups}
    for name, content in files.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    found = own_library().tunery_cpu_limit(os.fsencode(tmp_path))
    assert found == (limit or 2**31 - 1)
