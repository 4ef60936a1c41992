"""Operators with no template."""

import pytest

from tests.compiling import HOST, check_graph, source_of
from tests.graphs import Graph
from tunery_compiler.building.program import ProgramWriter
from tunery_compiler.codegen.native import compile_kernel
from tunery_compiler.frontend.loading import load_graph

OPERATORS = {
    "argmax": lambda g, x: g.ArgMax(x, axis=-1),
    "comparison": lambda g, x: g.Where(g.Less(x, 0.0), g.Exp(x), g.Sqrt(g.Abs(x))),
    "conv_with_run_time_weights": lambda g, x: g.Conv(x, g.input("w", [3, 40, 3])),
    "conv_transpose": lambda g, x: g.ConvTranspose(
        x, g.input("w", [40, 3, 2]), strides=[2], group=2
    ),
    "cumsum": lambda g, x: g.CumSum(x, 1),
    "layer_norm": lambda g, x: g.LayerNormalization(x, g.weights(g.values["x"].shape[-1])),
    "layer_norm_of_planes": lambda g, x: g.LayerNormalization(
        x, g.weights(*g.values["x"].shape[1:]), axis=1
    ),
    "log_softmax": lambda g, x: g.LogSoftmax(x, axis=1),
    "mean_of_rows": lambda g, x: g.ReduceMean(g.Pow(x, 2.0), axes=[-1]),
    "max_of_columns": lambda g, x: g.ReduceMax(x, axes=[1]),
    "padded_sigmoid": lambda g, x: g.Pad(g.Sigmoid(x), [0, 50, 8, 0, 50, 8]),
    "softmax": lambda g, x: g.Softmax(x),
    "sum_of_all": lambda g, x: g.ReduceSum(g.Abs(x)),
    "transposed_tanh": lambda g, x: g.Tanh(g.Transpose(x, perm=[2, 0, 1])),
}


@pytest.mark.parametrize(("width", "threads"), [(64, 1), (37, 2), (64, 2)])
@pytest.mark.parametrize("operator", OPERATORS)
def test_default_schedules_keep_the_result(operator, width, threads, tmp_path):
    graph = Graph()
    y = OPERATORS[operator](graph, graph.input("x", [12, 40, width]))
    assert check_graph(graph, [y], tmp_path, threads=threads)


def compiled_text(operator, tmp_path):
    graph = Graph()
    path = graph.save(
        tmp_path / "m.onnx", OPERATORS[operator](graph, graph.input("x", [12, 40, 64]))
    )
    writer = ProgramWriter(HOST)
    writer.add(load_graph(source_of(path, graph.values)))
    return "".join(compile_kernel(f, HOST).inspect_source("ll") for f in writer.default_kernels())


@pytest.mark.parametrize("operator", ["softmax", "mean_of_rows", "max_of_columns", "layer_norm"])
def test_default_kernels_use_the_targets_vectors(operator, tmp_path):
    assert f"<{HOST.lanes} x float>" in compiled_text(operator, tmp_path)


@pytest.mark.parametrize("operator", ["cumsum", "softmax"])
def test_a_build_for_one_thread_starts_no_pool(operator, tmp_path):
    assert "ParallelLaunch" not in compiled_text(operator, tmp_path)
