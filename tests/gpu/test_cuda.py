"""What needs an NVIDIA GPU. With none these skip, and `test_emulated.py` runs them.

A process that has used CUDA cannot fork to tune, so each artifact is run by a command.
"""

import itertools
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import tunery_compiler
from tests.awkward_model import awkward_model
from tests.commands import tunery_command
from tests.compiling import HOST, Notebook, build, unverified
from tests.devices import around_one_copy
from tests.graphs import SMALL_CNN_KERNELS, Graph, assert_matches_onnxruntime, small_cnn
from tests.tar_files import untar
from tests.workloads import FLOAT_TEMPLATES, RESIDUAL, axis, workload_for
from tunery import TuneryError, TuningOptions
from tunery.hardware.gpus import cuda_package_files
from tunery_common.cores import Cores
from tunery_common.gpus import detect_gpu
from tunery_common.settings import lock_dir
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.scheduled.gpu_tiles import GpuTilesTemplate
from tunery_compiler.measuring.opening import open_executor
from tunery_compiler.target import Target
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Conv, Dense, MatMul, Normalise, Pool, Softmax
from tunery_compiler.workloads.dtypes import DTypes

GPU = detect_gpu()
pytestmark = pytest.mark.skipif(GPU is None, reason="This machine has no NVIDIA GPU.")

_POINT = dict.fromkeys("yx", axis(random.Random(0), kernel=1)) | {"batch": 1, "epilogue": RESIDUAL}
REDUCTIONS_OF_ONE_TERM = [
    Dense(rows=3, depth=1, columns=5, epilogue=RESIDUAL),
    MatMul(batch=2, rows=8, depth=1, columns=8, epilogue=RESIDUAL),
    Conv(channels=3, filters=3, groups=3, **_POINT),
    Pool(operator="max_pool", channels=3, **_POINT),
    Pool(operator="average_pool", channels=3, **_POINT),
    Normalise(rows=4, channels=1, centres=False, epsilon=0.1, epilogue=RESIDUAL),
    Softmax(rows=4, channels=1, epilogue=RESIDUAL),
]


def on_gpu(precision="float32"):
    return Target(HOST.hardware.launching(GPU), 1, precision=precision)


def run(artifact, inputs):
    np.savez(given := artifact / "x.npz", **inputs)
    files = "--inputs", given, "--outputs", artifact / "y.npz"
    done = tunery_command(artifact, "run", artifact, *files)
    return dict(np.load(artifact / "y.npz")) if done.returncode == 0 else done.stderr


def assert_are_right(candidates, target):
    with open_executor(target, Cores(lock_dir())) as executor:
        runner = executor.runner(TuningOptions())
        runner.prepare(candidates, 600)
        faults = [(each.template.workload, runner.check(each, 60).error) for each in candidates]
        runner.close()
    assert [fault for fault in faults if fault[1]] == []


def test_a_job_tunes_verifies_and_runs_and_each_precision_has_its_own_records(tmp_path):
    path, inputs = small_cnn(tmp_path / "m.onnx")

    def job(*options):
        arguments = "compile", path, "-o", tmp_path / "out", "--target=cuda", "--json", *options
        done = tunery_command(tmp_path / "home", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    full = job("--trials=6")
    assert (full["tuning"]["trials"], full["verification"]["status"]) == (6, "passed")
    assert_matches_onnxruntime(run(tmp_path / "out", inputs), path, inputs)
    untar(tmp_path / "out/bundle.tar.gz", tmp_path / "model")
    command = [sys.executable, "model/run.py", "--inputs=out/x.npz", "--outputs=y.npz"]
    folders = [str(file.parent) for file in cuda_package_files("lib/libcudart.so.13")]
    search = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    subprocess.run(command, cwd=tmp_path, env={"LD_LIBRARY_PATH": search}, check=True)
    assert_matches_onnxruntime(dict(np.load(tmp_path / "y.npz")), path, inputs)
    records = tunery_command(tmp_path / "home", "records", "export").stdout.splitlines()
    templates = {json.loads(line).get("template") for line in records}
    assert "metaschedule" in templates and templates & {"gpu_tiles", "dlight"}  # A default first.

    half = job("--trials=0", "--precision=float16")
    assert (half["cache"], half["tuning"]["default"]) == ("miss", SMALL_CNN_KERNELS)
    assert full["verification"]["max_error"] < 1e-5 < half["verification"]["max_error"] < 1e-2
    assert run(tmp_path / "out", inputs)["logits"].dtype == np.float32


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_default_kernel_of_every_kind_of_workload_is_right(precision):
    target, seed = on_gpu(precision), random.Random(precision)
    workloads = [workload_for(template.name, seed) for template in FLOAT_TEMPLATES]
    workloads.append(workload_for("attention_step", seed))
    workloads += REDUCTIONS_OF_ONE_TERM if precision == "float32" else []
    tasks = [
        Task(each.model_copy(update={"dtypes": DTypes.all(precision)}), target, 1)
        for each in workloads
    ]
    assert_are_right([task.default for task in tasks], target)


def test_every_size_of_tile_is_right_where_nothing_divides_by_it():
    target, seed = on_gpu(), random.Random(0)
    window = {"batch": 2, "y": axis(seed, kernel=3), "x": axis(seed, kernel=3)}
    workloads = itertools.cycle(
        [
            Dense(rows=70, depth=150, columns=67, epilogue=RESIDUAL),
            MatMul(batch=2, rows=33, depth=37, columns=70),
            Conv(channels=9, filters=35, epilogue=RESIDUAL, **window),
        ]
    )
    settings = GpuTilesTemplate(next(workloads), target).settings
    tiles = [Candidate(GpuTilesTemplate(next(workloads), target), knobs) for knobs in settings]
    assert_are_right(tiles, target)


def test_loops_checks_and_sizes_that_depend_on_data_pass_between_gpu_and_host(tmp_path):
    graph = Graph()
    x, ids = graph.input("x", [6, 8]), graph.input("ids", [3], "int64", values=[5, 0, 2])
    weights = graph.weights(8, 8)
    body = graph.loop_body(lambda _, go, y: [go, graph.Tanh(graph.MatMul(y, weights))], "float32")
    y = graph.Gather(graph.Loop(np.int64(3), np.bool_(True), x, body=body), ids)
    first = graph.Squeeze(graph.NonZero(graph.Equal(ids, 5)))  # Of rank 0, for these ids.
    outputs = graph.NonZero(graph.Relu(y)), graph.CumSum(y, np.int64(1)), graph.Gather(y, first)
    path = graph.save(tmp_path / "m.onnx", *outputs)

    artifact = build(path, graph.values, tmp_path / "out", target=on_gpu())

    assert_matches_onnxruntime(run(artifact, graph.values), path, graph.values)
    assert "Gather" in run(artifact, graph.values | {"ids": np.array([6, 0, 0])})


def test_nan_spreads_and_sums_hold_as_on_a_cpu(tmp_path):
    path, inputs, check = awkward_model(tmp_path / "m.onnx")
    check(run(unverified(path, inputs, tmp_path / "out", target=on_gpu()), inputs))


def test_a_model_that_outgrows_float16_fails_and_is_not_published(tmp_path):
    graph = Graph()
    y = graph.MatMul(graph.input("x", [4, 64]), 1000 * graph.weights(64, 64))
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(y, 1000 * graph.weights(64, 64)))
    model = tunery_compiler.import_model(path, target="cuda", precision="float16")
    choices = tunery_compiler.apply_history_best(model, tunery_compiler.RecordFile(tmp_path / "r"))
    with pytest.raises(TuneryError, match="disagrees"):
        tunery_compiler.build(model, choices, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_gpu_behind_a_tracker_tunes_and_verifies_and_another_kind_is_named(lab, tmp_path):
    device, notebook = lab.device(), Notebook()
    path, inputs = small_cnn(tmp_path / "m.onnx")
    target = lab.target(precision="float16", gpu="cuda", arch=GPU.arch)

    build(path, inputs, tmp_path / "out", notebook, trials=2, target=target)

    assert (notebook.summary.trials, notebook.verdict.device) == (2, str(device.address))
    build(*around_one_copy(tmp_path / "large.onnx"), tmp_path / "large", notebook, target=target)
    assert notebook.verdict.status == "passed"
    other = "sm_75" if GPU.arch != "sm_75" else "sm_80"
    with pytest.raises(TuneryError, match=f"has an {GPU.arch} GPU, but the target is {other}"):
        build(path, inputs, tmp_path / "out", target=lab.target(gpu="cuda", arch=other))
