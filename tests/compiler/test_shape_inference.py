"""At any sizes, inference gives the shapes that ONNX Runtime gives, and refuses what it refuses."""

import itertools
import os
import random

import pytest

from tests.compiling import open_source
from tests.graphs import Graph, run_onnxruntime
from tests.random_graphs import opened_graph, other_inputs
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import conditions_of
from tunery_compiler.graph.shape_rules import slice_span
from tunery_compiler.workloads import dims

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 25)))
SIZE, BOUND = (dims.named(dims.Symbol(name, 4)) for name in ("size", "bound"))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_have_the_shapes_that_a_run_gives(seed, tmp_path):
    path, values = opened_graph(seed, tmp_path)
    source = open_source(path, values)
    graph, draw = load_graph(source).graph, random.Random(seed)
    for inputs in (values, *(other_inputs(source, values, draw) for _ in range(4))):
        sizes = {
            size.name: own
            for spec in source.inputs
            for size, own in zip(spec.shape, inputs[spec.name].shape, strict=True)
            if not isinstance(size, int)
        }

        def value(size, sizes=sizes):
            is_known = size is not None and all(each.name in sizes for each in dims.symbols(size))
            return dims.evaluate(size, lambda each: sizes[each.name]) if is_known else None

        try:
            results = list(run_onnxruntime(path, inputs).values())
        except Exception:
            assert inputs is not values
            continue
        if all(result.size for result in results):
            for each in conditions_of(graph):
                excess = value(each.excess) or 0
                assert excess == 0 if each.is_exact else excess >= 0, (each, sizes)
            for output, result in zip(graph.outputs, results, strict=True):
                known = [] if output.shape is None else map(value, nodes.known_sizes(output))
                assert all(n in (None, own) for n, own in zip(known, result.shape, strict=False))


@pytest.mark.parametrize("step", [-2, -1, 1, 3])
def test_slices_with_open_bounds(step):
    bounds = [-(2**63), -3, -1, 0, 1, 4, 2**63 - 1, BOUND, -BOUND, BOUND - 2, SIZE - 1]
    for start, stop in itertools.product(bounds, repeat=2):
        span = slice_span(start, stop, step, SIZE)
        for size, bound in itertools.product(range(1, 6), range(4)):
            numbers = {"size": size, "bound": bound}
            first, length, low, high = (
                dims.evaluate(each, lambda symbol, numbers=numbers: numbers[symbol.name])
                for each in (*span, start, stop)
            )
            # ONNX moves a start that lies before the axis to its first element, also backwards.
            expected = list(range(size))[max(low, -size) : high : step]
            assert [first + n * step for n in range(length)] == expected


def test_dropping_the_first_and_the_last_token_leaves_equal_lengths():
    assert slice_span(1, 2**63 - 1, 1, SIZE)[1] == slice_span(0, -1, 1, SIZE)[1]


def test_an_exporters_arithmetic_on_shapes_leaves_no_node_that_reads_a_tensor(tmp_path):
    g = Graph()
    x = g.input("x", [2, 6, 8], declared=["batch", "length", 8])
    batch, length = (g.Unsqueeze(g.Gather(g.Shape(x), n), [0]) for n in (0, 1))
    wanted = g.Concat(g.Mul(batch, [2]), g.Div(g.Add(length, length), [2]), [-1], axis=0)
    heads = g.Reshape(x, g.Cast(g.Cast(wanted, to=6), to=7))
    listed = g.Concat([3], [-1], length, [-1], axis=0)
    result = g.Expand(heads, g.Where(g.Equal(listed, [-1]), [1], listed))

    graph = load_graph(open_source(g.save(tmp_path / "m.onnx", result), g.values)).graph

    assert [node.op_type for node in graph] == ["Sizes", "Reshape", "Sizes", "Expand"]
    assert list(map(str, nodes.shape(graph.outputs[0]))) == ["3", "2 * batch", "length", "4"]
