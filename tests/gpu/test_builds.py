"""What needs no GPU: NVIDIA's own compiler takes the generated CUDA, and other GPUs' code links."""

import itertools
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import tunery
from tests.compiling import Notebook, build, calls_of, covered, unverified
from tests.devices import preset
from tests.graphs import Graph, small_cnn
from tests.workloads import workload_for
from tunery import InputError, TuneryError
from tunery_common.gpus import detect_gpu
from tunery_common.presets import PRESETS
from tunery_compiler.codegen.tools import compile_cuda
from tunery_compiler.kernels.scheduled.gpu_tiles import GpuTilesTemplate
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads.dtypes import DTypes

SAMPLED = 2
FATBIN, CUBIN = b"\x50\xed\x55\xba", b"\x7fELF"
CUDA_PRESETS = [name for name, fields in PRESETS.items() if fields.get("gpu") == "cuda"]


@pytest.fixture(autouse=True)
def _nvcc_of_the_extra(monkeypatch):
    """And not one that the machine happens to have."""
    monkeypatch.setattr("tunery_compiler.codegen.tools.shutil.which", lambda _: None)


def encoder(path):
    graph = Graph()
    x = graph.Gather(graph.weights(50, 32), graph.input("ids", [1, 16], "int64", values=range(16)))
    x = graph.LayerNormalization(x, graph.weights(32), graph.weights(32))
    scores = graph.Softmax(graph.MatMul(x, graph.Transpose(x, perm=[0, 2, 1])))
    y = graph.Erf(graph.MatMul(graph.MatMul(scores, x), graph.weights(32, 24)))
    return graph.save(path, y, graph.ArgMax(y, axis=2)), graph.values


@pytest.mark.parametrize(
    ("model", "name", "precision"),
    [(encoder, "cuda-sm90", "float32"), (small_cnn, "jetson-orin", "float16")],
)
def test_nvcc_compiles_a_whole_model(tmp_path, model, name, precision):
    notebook, target = Notebook(), preset(name, precision=precision)

    artifact = build(*model(tmp_path / "m.onnx"), tmp_path / "out", notebook, target=target)

    library = (artifact / "model.so").read_bytes()
    assert FATBIN in library and b"__global__" not in library
    described = json.loads((artifact / "manifest.json").read_text())["target"]
    assert (described["gpu"]["arch"], described["precision"]) == (PRESETS[name]["arch"], precision)
    assert notebook.verdict.status == "not_run"
    if name == "cuda-sm90" and detect_gpu() is None:
        with pytest.raises(InputError, match=r"needs an NVIDIA GPU \(sm_90\)"):
            tunery.load(artifact)


@pytest.mark.parametrize("shape", [(9, 2, 5), (3, 7, 1), (12, 6, 10), (100, 33, 2)])
def test_a_sum_that_dlight_schedules_badly_still_builds(tmp_path, shape):
    graph = Graph()
    x = graph.input("x", [1, 1, *shape[1:]])
    sums = graph.ReduceSum(graph.input("y", shape), [0])
    path = graph.save(
        tmp_path / "m.onnx", graph.ConvTranspose(x, graph.input("w", [1, 2, 3, 3])), sums
    )
    artifact = unverified(path, graph.values, tmp_path / "out", target=preset("opencl"))
    assert b"__kernel void" in (artifact / "model.so").read_bytes()


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("kind", ["dense", "matmul", "direct_conv", "attention"])
def test_products_get_tiles_and_not_the_slow_schedule_that_any_function_can_have(kind, precision):
    target, seed = preset("cuda-sm90", precision=precision), random.Random(kind)
    drawn = (workload_for(kind, seed) for _ in range(200))
    workloads = list(itertools.islice(filter(GpuTilesTemplate.accepts, drawn), SAMPLED))
    assert len(workloads) == SAMPLED
    for workload in workloads:
        task = Task(workload.model_copy(update={"dtypes": DTypes.all(precision)}), target, 1)
        assert "_shared" in task.default.template.scheduled(task.default.knobs).script(), workload


def test_a_long_chain_of_sizes_that_depend_on_data_builds(tmp_path):
    """Each size follows from the one before, and uses it twice."""
    graph = Graph()
    x = graph.input("x", [6], values=[1, 0, 2, 0, 0, 3])
    y, other = (graph.Compress(x, graph.Greater(x, np.float32(bound))) for bound in (0, 0.5))
    for _ in range(12):
        y = graph.Mul(graph.Add(y, other), other)
    path = graph.save(tmp_path / "m.onnx", y)
    artifact = unverified(path, graph.values, tmp_path / "out", target=preset("cuda-sm90"))
    assert "Mul" in covered(calls_of(artifact))[-1]


@pytest.mark.parametrize("name", CUDA_PRESETS)
def test_nvcc_knows_every_presets_architecture(name):
    assert CUBIN in compile_cuda("__global__ void nothing() {}", preset(name))


def test_nvccs_complaint_and_its_absence_are_named(monkeypatch):
    with pytest.raises(TuneryError, match='identifier "absent" is undefined'):
        compile_cuda("__global__ void faulty() { absent(); }", preset("cuda-sm80"))
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(TuneryError, match=r"needs g\+\+"):
        compile_cuda("", preset("cuda-sm80"))
    monkeypatch.setattr("tunery_compiler.codegen.tools.cuda_package_files", lambda _: iter(()))
    with pytest.raises(TuneryError, match="`cuda` extra"):
        compile_cuda("", preset("cuda-sm80"))


@pytest.mark.parametrize(
    ("name", "magic", "kernel"),
    [
        ("opencl", b"\x7fELF", b"__kernel void"),
        ("android-opencl", b"\x7fELF", b"__kernel void"),
        ("metal", b"\xcf\xfa\xed\xfe", b"#include <metal_stdlib>"),
    ],
)
def test_opencl_and_metal_libraries_hold_their_kernels_source(tmp_path, name, magic, kernel):
    for number, model in enumerate((encoder, small_cnn)):
        artifact = unverified(*model(tmp_path / "m.onnx"), tmp_path / str(number), 1, preset(name))
        library = (artifact / "model.so").read_bytes()
        assert library.startswith(magic) and kernel in library


@pytest.mark.parametrize("module", ["tunery_compiler", "tunery_common.rpc.device"])
def test_an_installed_pytorch_is_not_asked_to_start_cuda_before_the_forks(tmp_path, module):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").touch()
    (tmp_path / "torch/__init__.py").write_text(
        "import os\n"
        "class Tensor: __dlpack_c_exchange_api__ = None\n"
        "def __getattr__(name): return type(name, (), {})\n"
        "class cuda: is_available = lambda: os._exit(7)\n"
    )
    environment = {name: value for name, value in os.environ.items() if "TORCH" not in name}

    def status(imports):
        command = [sys.executable, "-c", f"import {imports}"]
        return subprocess.run(command, cwd=tmp_path, env=environment).returncode

    assert (status("tvm_ffi"), status(f"{module}, tvm_ffi")) == (7, 0)
