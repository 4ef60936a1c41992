"""Graphs on which TVM's or LLVM's time would grow much faster than their size."""

import pytest

import tunery
from tests.compiling import HOST, check_graph, source_of, unverified
from tests.graphs import Graph, assert_matches_onnxruntime
from tunery_compiler.building.program import ProgramWriter
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph import nodes
from tunery_compiler.graph.passes import optimise


def test_nested_sigmoids(tmp_path):
    """Written as one expression, each would multiply the time to build by fifteen."""
    g = Graph()
    y = g.MatMul(g.input("x", [16, 64]), g.weights(64, 64))
    outputs = []
    for count in (4, 40):
        for _ in range(count):
            y = g.Sigmoid(g.Mul(y, 3.0) if count == 4 else y)
        outputs.append(y)
    check_graph(g, outputs, tmp_path)


def test_an_epilogue_stays_small_as_a_single_expression(tmp_path):
    g = Graph(20)
    y = g.MatMul(g.input("x", [16, 64]), g.weights(64, 64))
    for _ in range(16):
        y = g.Gelu(y, approximate="tanh")
    model = load_graph(source_of(g.save(tmp_path / "m.onnx", y), g.values))
    optimise(model.graph, HOST)
    (kernel,) = filter(None, map(nodes.kernel_of, model.graph))
    assert len(kernel.workload.epilogue.steps) == 3  # Which name the product 125 times.


@pytest.mark.parametrize(
    ("operator", "width", "count"),
    [("Concat", 1, 1000), ("Concat", 8, 130), ("Sum", 2, 300), ("Mean", 2, 33), ("Max", 2, 300)],
)
def test_a_node_with_many_inputs_has_kernels_with_few(operator, width, count, tmp_path):
    g = Graph()
    inputs = [g.input(f"x{n}", [8, width]) for n in range(count)]
    y = getattr(g, operator)(*inputs, **({"axis": 1} if operator == "Concat" else {}))
    path = g.save(tmp_path / "m.onnx", y)
    writer, model = ProgramWriter(HOST), load_graph(source_of(path, g.values))
    optimise(model.graph, HOST)
    writer.add(model)
    templates = {kernel.workload for kernel in map(nodes.kernel_of, model.graph) if kernel}
    arguments = sum(len(kernel.params) for kernel in writer.default_kernels())
    assert 0 < arguments + sum(len(each.input_shapes) for each in templates) < 80

    outputs = tunery.load(unverified(path, g.values, tmp_path / "out")).run(g.values)
    assert_matches_onnxruntime(outputs, path, g.values)
