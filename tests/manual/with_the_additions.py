"""`test_contributor_examples.py` runs these on a compiler that has the manual's additions."""

import numpy as np
import pytest

import tunery
from tests.compiling import HOST, Notebook, check_graph, covered, unverified
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.kernels import at_level
from tests.microkernels import NESTS, check_microkernel, typed_for
from tests.tuning import SMALL, SimulatedMachine, tune
from tests.workloads import RESIDUAL
from tunery_compiler.codegen.native import compile_kernel
from tunery_compiler.kernels.micro import MICROKERNELS
from tunery_compiler.measuring.kernel_bench import CheckedKernel
from tunery_compiler.measuring.trial_data import TrialData, trial_function
from tunery_compiler.target import Target
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Dense


def test_the_kernel():
    task = Task(Dense(rows=1, depth=40, columns=77, epilogue=RESIDUAL), HOST, 1)
    ours = [each for each in task.candidates if each.template.name == "row_dense"]
    assert len(ours) == 3 and task.default not in ours
    for candidate in ours:
        CheckedKernel(candidate, TrialData(task.workload))


def test_the_microkernel():
    (added,) = (each for each in MICROKERNELS if each.name == "ssse3_pairs")
    for seed, nest in enumerate(nest for nest in 2 * NESTS if nest.name != "matmul"):
        check_microkernel(added, nest, seed)
        check_microkernel(added.portable, nest, seed)
    if old := at_level("x86-64-v2"):
        task = Task(typed_for(added, SMALL.workload), Target(old, 1), 1)
        kernel = compile_kernel(trial_function(task.default), task.target)
        assert "pmaddubsw" in kernel.inspect_source("s")


def test_the_pass(tmp_path):
    graph = Graph()
    y = graph.Neg(graph.MatMul(graph.input("x", [8, 16]), graph.weights(16, 16)))
    assert covered(check_graph(graph, [y], tmp_path)) == [["MatMul", "Neg"]]


def test_the_tuner():
    machine = SimulatedMachine()
    tune([SimulatedMachine.task()], Notebook(), machine, tuner="climb", trials=8)
    assert len(machine.measured) == 8
    for count, candidate in enumerate(machine.measured[1:], 1):
        assert any(candidate in earlier.neighbours() for earlier in machine.measured[:count])


def test_the_operator(tmp_path):
    graph = Graph()
    size = graph.input("size", [], "int64", values=12)
    path = graph.save(
        tmp_path / "m.onnx", graph.HannWindow(size), graph.HannWindow(size, periodic=0)
    )
    model = tunery.load(unverified(path, graph.values, tmp_path / "out"))
    assert_matches_onnxruntime(model.run(graph.values), path, graph.values)
    with pytest.raises(tunery.InputError, match="the window is too short"):
        model.run({"size": np.array(1)})
