import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tunery
from tests.compiling import build
from tests.graphs import Graph, assert_matches_onnxruntime, small_cnn
from tests.repository import CHECKOUT, run
from tunery.native import binding
from tunery_common.host_cpu import allowed_cores


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    """The model, its inputs, and its artifacts by thread count."""
    folder = tmp_path_factory.mktemp("cnn")
    path, inputs = small_cnn(folder / "m.onnx")
    return path, inputs, {n: build(path, inputs, folder / str(n), threads=n) for n in (1, 2, 64)}


@pytest.fixture
def copy(cnn, tmp_path):
    return shutil.copytree(cnn[2][1], tmp_path / "copy")


def test_thread_counts_share_a_process_and_leave_it_as_it_was(cnn):
    path, inputs, artifacts = cnn
    before = os.sched_getaffinity(0), dict(os.environ)
    models = {threads: tunery.load(folder) for threads, folder in artifacts.items()}
    for model in models.values():
        assert_matches_onnxruntime(model.run(inputs), path, inputs)
    assert (os.sched_getaffinity(0), dict(os.environ)) == before
    assert models[1].threads == 1 and models[64].threads <= len(before[0])


SCRIPT = """
import os, sys, numpy, tunery
{before}
model = tunery.load(sys.argv[1])
idle = set(os.listdir("/proc/self/task"))
model.run({{"image": numpy.ones((1, 3, 12, 12), "float32")}})
started = set(os.listdir("/proc/self/task")) - idle
print(len(started), all(os.sched_getaffinity(int(t)) == os.sched_getaffinity(0) for t in started))
{after}
"""


@pytest.mark.parametrize(
    ("threads", "before", "after", "started"),
    [
        (1, "", "assert 'tvm_ffi' not in sys.modules; import tvm", 0),
        (2, "import tvm", "", 1),
        (2, "os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])", "", 0),
    ],
    ids=["one thread, tvm later", "two threads, tvm first", "two threads on one core"],
)
def test_a_fresh_process_starts_the_right_threads_unpinned(cnn, threads, before, after, started):
    command = [sys.executable, "-c", SCRIPT.format(before=before, after=after), cnn[2][threads]]
    expected = min(started, allowed_cores() - 1)
    assert subprocess.check_output(command, text=True) == f"{expected} True\n"


@pytest.mark.network
def test_the_client_works_alone_and_runs_an_artifact_with_its_extra(cnn, tmp_path):
    path, inputs, artifacts = cnn
    np.savez(tmp_path / "x.npz", **inputs)
    uv, environment = [sys.executable, "-m", "uv"], tmp_path / "venv"
    python = [environment / "bin/python", "-I", "-c"]
    install = [*uv, "pip", "install", "--python", environment]
    install += ["--constraints", CHECKOUT / "requirements.lock"]
    run(*uv, "venv", "--python", sys.executable, environment)
    run(*install, CHECKOUT / "sdk")
    script = "import tunery; tunery.Client('http://127.0.0.1'), tunery.Gates(); tunery.load"
    refused = subprocess.run([*python, script], capture_output=True, text=True)
    assert "tunery.load needs the `run` extra" in refused.stderr

    run(*install, f"{CHECKOUT / 'sdk'}[run]")
    assert not [*environment.glob("lib/*/site-packages/*tvm*"), *environment.rglob("zig")]
    script = "import sys, numpy as np; from tunery import *\n"
    script += "np.savez('y.npz', **load(sys.argv[1]).run(dict(np.load('x.npz'))))"
    run(*python, script, artifacts[2], cwd=tmp_path)
    assert_matches_onnxruntime(dict(np.load(tmp_path / "y.npz")), path, inputs)


def test_a_new_library_at_a_loaded_path_is_the_new_code(tmp_path):
    models, x = [], {"x": np.array([-2.0], np.float32)}
    for op_type in ("Abs", "Relu"):
        graph = Graph()
        y = getattr(graph, op_type)(graph.input("x", [1]), output="y")
        models.append(tunery.load(build(graph.save(tmp_path / "m.onnx", y), x, tmp_path / "out")))
    assert [model.run(x)["y"][0] for model in models] == [2, 0]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "inputs are 'image', but it got none"),
        ({"image": np.zeros((1, 3, 12, 12)), "extra": 1}, "'extra'"),
        ({"image": np.zeros((1, 3, 12, 12))}, "but it is float64"),
        ({"image": np.zeros((3, 12, 12), np.float32)}, r"must be float32\[1, 3, 12, 12\]"),
    ],
)
def test_wrong_inputs_are_named(cnn, inputs, message):
    with pytest.raises(tunery.InputError, match=message):
        tunery.load(cnn[2][1]).run(inputs)


@pytest.mark.parametrize("name", ["model.so", "model.params", "graph.json", "manifest.json"])
@pytest.mark.parametrize("harm", ["removed", "cut off"])
def test_a_damaged_file_is_named(copy, name, harm):
    if harm == "removed":
        (copy / name).unlink()
    else:
        (copy / name).write_bytes((copy / name).read_bytes()[:-2])
    with pytest.raises(tunery.InputError, match=name):
        tunery.load(copy)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("versions", {"tvm": "0.1"}, "built with TVM 0.1"),
        ("target", {"triple": "riscv64-linux-gnu"}, "built for riscv64"),
        ("target", {"features": ["avx9000"]}, "lacks: avx9000"),
        (None, {"format": 2}, "later Tunery"),
    ],
)
def test_an_artifact_for_another_host_is_refused(copy, section, change, message):
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest.get(section, manifest).update(change)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(tunery.InputError, match=message):
        tunery.load(copy)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_profile_names_each_kernel_and_leaves_the_model_usable(cnn, threads):
    path, inputs, artifacts = cnn
    model = tunery.load(artifacts[threads])
    calls = json.loads((artifacts[threads] / "graph.json").read_text())["variants"][0]["calls"]

    seconds = model.profile(inputs)

    assert seconds.keys() == {call["kernel"] for call in calls}
    assert list(seconds.values()) == sorted(seconds.values(), reverse=True)
    assert_matches_onnxruntime(model.run(inputs), path, inputs)


IDLE_SCRIPT = """
import sys, time, numpy, tunery
model = tunery.load(sys.argv[1])
model.run({"image": numpy.zeros((1, 3, 12, 12), "float32")})
before = time.process_time()
time.sleep(1)
print(time.process_time() - before)
"""


def test_an_idle_model_gives_up_its_cores(cnn):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Its own threads spin at the start.
    command = [sys.executable, "-c", IDLE_SCRIPT, cnn[2][2]]
    assert float(subprocess.check_output(command, env=environment)) < 0.03


def test_a_file_that_is_replaced_between_its_check_and_its_load_is_refused(copy, monkeypatch):
    def replacing(path, opened=binding._open):
        weights = (copy / "model.params").read_bytes()
        (copy / "new").write_bytes(weights[:-4] + bytes(4))
        (copy / "new").replace(copy / "model.params")
        return opened(path)

    monkeypatch.setattr(binding, "_open", replacing)
    with pytest.raises(tunery.InputError, match="changed during the load"):
        tunery.load(copy)
