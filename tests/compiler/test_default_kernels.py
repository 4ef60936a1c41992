"""Operators with no template."""

import re

import pytest

from tests.compiling import HOST, check_graph, open_source
from tests.graphs import Graph
from tests.open_models import Built
from tunery_compiler.building.program import ProgramWriter
from tunery_compiler.codegen.native import compile_kernel
from tunery_compiler.frontend.loading import load_graph

OPERATORS = {
    "argmax": lambda g, x: g.ArgMax(x, axis=-1),
    "comparison": lambda g, x: g.Where(g.Less(x, 0.0), g.Exp(x), g.Sqrt(g.Abs(x))),
    "conv_with_run_time_weights": lambda g, x: g.Conv(x, g.input("w", [3, 40, 3])),
    "cumsum": lambda g, x: g.CumSum(x, 1),
    "layer_norm": lambda g, x: g.LayerNormalization(x, g.weights(g.values["x"].shape[-1])),
    "layer_norm_of_planes": lambda g, x: g.LayerNormalization(
        x, g.weights(*g.values["x"].shape[1:]), axis=1
    ),
    "log_softmax": lambda g, x: g.LogSoftmax(x, axis=1),
    "lp_pool": lambda g, x: g.LpPool(x, kernel_shape=[3], pads=[1, 1]),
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


AT_OPEN_SIZES = {
    "element_wise": lambda g, x: g.Tanh(g.Mul(x, x)),
    "max_of_columns": OPERATORS["max_of_columns"],
    "max_of_rows": lambda g, x: g.ReduceMax(x, axes=[2]),
    "mean_of_rows": OPERATORS["mean_of_rows"],
    "mean_of_tokens": lambda g, x: g.ReduceMean(x, axes=[1]),
    "sum_of_all": OPERATORS["sum_of_all"],
}


@pytest.mark.parametrize("threads", [1, 2])
def test_default_schedules_keep_the_result_at_any_size(threads, tmp_path):
    graph = Graph()
    x = graph.input("x", [2, 5, 9], declared=["batch", "length", "width"])
    outputs = [each(graph, x) for each in (*AT_OPEN_SIZES.values(), OPERATORS["argmax"])]
    built = Built(graph, outputs, tmp_path, threads)
    for shape in [[1, 1, 1], [2, 3, 7], [1, 9, 16], [3, 2, 17], [1, 40, 39], [3, 90, 101]]:
        built.check(x=shape)


def test_sizes_that_may_be_broadcast_keep_the_result(tmp_path):
    graph = Graph()
    x, y = (graph.input(name, [3, 9], declared=[3, name]) for name in "xy")
    built = Built(graph, [graph.Tanh(graph.Sub(x, y))], tmp_path)
    for widths in [(19, 19), (1, 19), (19, 1), (1, 1), (5, 5)]:
        built.check(x=[3, widths[0]], y=[3, widths[1]])


def compiled_text(operator, tmp_path, declared=None):
    graph = Graph()
    x = graph.input("x", [12, 40, 64], declared=declared)
    path = graph.save(tmp_path / "m.onnx", (OPERATORS | AT_OPEN_SIZES)[operator](graph, x))
    writer = ProgramWriter(HOST)
    writer.add(load_graph(open_source(path, graph.values)))
    return "".join(compile_kernel(f, HOST).inspect_source("ll") for f in writer.default_kernels())


def widest_load(text):
    return max(map(int, re.findall(r"load <(\d+) x float>", text)), default=1)


@pytest.mark.parametrize("operator", ["softmax", "mean_of_rows", "max_of_columns", "layer_norm"])
def test_default_kernels_use_the_targets_vectors(operator, tmp_path):
    assert widest_load(compiled_text(operator, tmp_path)) >= HOST.lanes


@pytest.mark.parametrize("operator", AT_OPEN_SIZES)
def test_they_do_so_at_open_sizes_too(operator, tmp_path):
    assert widest_load(compiled_text(operator, tmp_path, ["a", "b", "c"])) >= HOST.lanes


@pytest.mark.parametrize("operator", ["cumsum", "softmax"])
def test_a_build_for_one_thread_starts_no_pool(operator, tmp_path):
    assert "ParallelLaunch" not in compiled_text(operator, tmp_path)
