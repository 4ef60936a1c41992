"""One artifact for many sizes: its answers, its kernels, and the sizes that it refuses."""

import os
import random

import numpy as np
import pytest

import tunery
from tests.compiling import HOST, open_source, operators, unverified_source
from tests.graphs import Graph, assert_matches_onnxruntime, run_onnxruntime
from tests.open_models import Built
from tests.random_graphs import opened_graph, other_inputs
from tunery.errors import InputError
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph.nodes import kernel_of
from tunery_compiler.graph.passes import optimise

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 10)))
LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_at_other_sizes(seed, tmp_path):
    path, values = opened_graph(seed, tmp_path)
    source, draw = open_source(path, values), random.Random(seed)
    model = tunery.load(unverified_source(source, tmp_path / "out", threads=1 + seed % 2))
    assert_matches_onnxruntime(model.run(values), path, values)
    for _ in range(8):
        inputs = other_inputs(source, values, draw)
        try:
            outputs = model.run(inputs)
        except InputError:
            outputs = None
        try:
            expected = run_onnxruntime(path, inputs)
        except Exception:
            continue
        if all(array.size for array in expected.values()):
            assert outputs, {name: array.shape for name, array in inputs.items()}
            assert_matches_onnxruntime(outputs, path, inputs)


def encoder_layer(g, mask_names=("batch", "length")):
    x = g.input("x", [2, 9, 24], declared=["batch", "length", 24])
    mask = g.input("mask", [2, 9], declared=list(mask_names))
    leading = g.Slice(g.Shape(x), [0], [2])

    def heads(order):
        projected = g.Add(g.MatMul(x, g.weights(24, 24)), g.weights(24))
        return g.Transpose(g.Reshape(projected, g.Concat(leading, [3, 8], axis=0)), perm=order)

    scores = g.Div(g.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 3.0)
    weights = g.Softmax(g.Add(scores, g.Unsqueeze(mask, [1, 2])))
    mixed = g.Transpose(g.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    result = g.Add(g.MatMul(g.Reshape(mixed, [0, 0, 24]), g.weights(24, 24)), x)
    return g.LayerNormalization(result, g.weights(24), g.weights(24))


def test_a_transformer_keeps_its_fusions_and_computes_its_sizes_in_one_call(tmp_path):
    g = Graph()
    built = Built(g, [encoder_layer(g)], tmp_path)
    assert built.calls[0]["kernel"].startswith("sizes")
    assert operators(built.calls[1:]) == [*["dense"] * 3, "attention", "dense", "normalise"]
    assert built.model.outputs[0].shape == ["batch", "length", 24]
    for batch, length in [(1, 1), (3, 2), (1, 37), (5, 130)]:
        built.check(x=(batch, length, 24), mask=(batch, length))


def test_a_mask_with_other_names_for_its_sizes_is_fused_and_may_be_broadcast(tmp_path):
    g = Graph()
    built = Built(g, [encoder_layer(g, mask_names=("rows", "columns"))], tmp_path)
    assert "attention" in built.kernels and "softmax" not in built.kernels
    for x, mask in [((3, 7), (3, 7)), ((3, 7), (1, 7)), ((1, 7), (3, 7)), ((2, 5), (2, 1))]:
        built.check(x=(*x, 24), mask=mask)
    for x, mask in [((3, 7), (3, 8)), ((3, 7), (2, 7)), ((3, 1), (3, 4))]:
        with pytest.raises(InputError, match="cannot take its inputs"):
            built.model.run(built.inputs(x=(*x, 24), mask=mask))


def test_a_decoder_step_reads_a_cache_of_any_length(tmp_path):
    g = Graph()
    x = g.input("x", [1, 2, 5, 8], declared=[1, 2, "new", 8])
    keys = g.Concat(g.input("past", [1, 2, 7, 8], declared=[1, 2, "old", 8]), x, axis=2)
    new, total = (g.Gather(g.Shape(value), [2]) for value in (x, keys))
    rows = g.Slice(np.tri(64, dtype=bool), g.Sub(total, new), total, [0])
    scores = g.MatMul(x, g.Transpose(keys, perm=[0, 1, 3, 2]))
    weights = g.Softmax(g.Where(g.Slice(rows, [0], total, [1]), scores, LOWEST))
    built = Built(g, [g.MatMul(weights, keys), keys], tmp_path)
    assert "attention" in built.kernels
    for new, old in [(6, 0), (1, 6), (1, 63), (20, 31)]:
        built.check(x=(1, 2, new, 8), past=(1, 2, old, 8))
    with pytest.raises(InputError, match="cannot be broadcast"):
        built.model.run(built.inputs(x=(1, 2, 5, 8), past=(1, 2, 60, 8)))


def test_an_image_model_stays_channels_last_and_refuses_sizes_that_do_not_fit(tmp_path):
    g = Graph()
    x = g.input("x", [1, 3, 16, 16], declared=["batch", "channels", "height", "width"])
    fine = g.Relu(g.Conv(x, g.weights(8, 3, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"))
    fine = g.Add(g.Conv(fine, g.weights(8, 1, 3, 3), pads=[1] * 4, group=8), fine)
    coarse = g.MaxPool(fine, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    restored = g.Resize(coarse, "", np.float32([1, 1, 2, 2]))
    joined = g.Conv(g.Concat(fine, restored, axis=1), g.weights(8, 16, 1, 1), name="Last")
    built = Built(g, [g.Flatten(g.GlobalAveragePool(joined))], tmp_path, threads=2)
    assert built.kernels == ["conv", "conv", "max_pool", "concatenate", "dense", "average_pool"]
    for shape in [(1, 3, 3, 4), (2, 3, 7, 24), (3, 3, 40, 11)]:
        built.check(x=shape)
    assert built.model.run(built.inputs(x=(0, 3, 8, 8))).popitem()[1].shape == (0, 8)
    for shape, cause in [
        ((1, 3, 10, 8), "Concat node .* the parts differ"),
        ((1, 4, 8, 8), "the channels do not match"),
        ((1, 3, 0, 8), "the window exceeds the input"),
    ]:
        with pytest.raises(InputError, match=cause):
            built.model.run(built.inputs(x=shape))


def test_work_behind_a_filter_gets_templates_even_if_nothing_passes(tmp_path):
    g = Graph()
    rows = g.Compress(g.input("x", [50, 16]), g.Greater(g.input("score", [50]), 0.0), axis=0)
    hidden = g.Relu(g.Gemm(rows, g.weights(24, 16), g.weights(24), transB=1))
    built = Built(g, [g.Softmax(g.MatMul(hidden, g.weights(24, 8)))], tmp_path)
    assert built.kernels == ["dense", "dense", "softmax"]
    for passing in (0, 1, 17, 50):
        inputs = built.inputs(x=(50, 16)) | {"score": np.float32(passing - np.arange(50))}
        assert_matches_onnxruntime(built.model.run(inputs), built.path, inputs)


def test_work_behind_a_shape_that_is_an_input_gets_templates_in_an_old_opset(tmp_path):
    g = Graph(opset=11)
    rows = g.Reshape(g.input("x", [48]), g.input("sizes", [2], "int64", values=[3, 16]))
    built = Built(g, [g.MatMul(rows, g.weights(16, 8))], tmp_path)
    assert built.kernels == ["dense"]
    assert_matches_onnxruntime(built.model.run(g.values), built.path, g.values)


@pytest.mark.parametrize(
    ("rows", "divisor", "operation"),
    [("rows", 6, "multiply"), ("rows", 1e-30, "divide"), (5, 6, "divide")],
)
def test_an_epilogue_multiplies_by_the_reciprocal_of_a_one_element_divisor(
    rows, divisor, operation, tmp_path
):
    g = Graph()
    x = g.MatMul(g.input("x", [5, 16], declared=[rows, 16]), g.weights(16, 24))
    built = Built(g, [g.Div(g.Relu(x), np.float32([divisor]))], tmp_path)
    built.check(x=(5, 16))

    graph = load_graph(open_source(built.path, g.values)).graph
    optimise(graph, HOST)
    (kernel,) = filter(None, map(kernel_of, graph))
    assert [step.operation for step in kernel.workload.epilogue.steps] == ["at_least", operation]


def test_squeezing_all_axes_of_size_one_follows_each_runs_sizes(tmp_path):
    g = Graph()
    x = g.input("x", [2, 1, 8], declared=["batch", 1, 8])
    built = Built(g, [g.Squeeze(g.MatMul(x, g.weights(8, 8)))], tmp_path)
    for batch in (1, 3):
        built.check(x=(batch, 1, 8))


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_a_lone_pooling_window_may_overhang_as_at_fixed_sizes(operator, tmp_path):
    g = Graph()
    x = g.input("x", [1, 8, 9, 9], declared=[1, 8, "height", "width"])
    built = Built(g, [getattr(g, operator)(x, kernel_shape=[3, 4], strides=[2, 4])], tmp_path)
    for sides in [(2, 1), (3, 3), (2, 9), (8, 2)]:
        built.check(x=(1, 8, *sides))
    with pytest.raises(InputError, match="the window exceeds the input"):
        built.model.run(built.inputs(x=(1, 8, 1, 4)))


def test_prelu_broadcasts_an_input_of_size_one_to_its_slopes(tmp_path):
    g = Graph()
    x = g.input("x", [2, 6], declared=["rows", "columns"])
    built = Built(g, [g.PRelu(x, g.weights(6))], tmp_path)
    for shape in [(3, 6), (3, 1)]:
        built.check(x=shape)
    with pytest.raises(InputError, match="cannot be broadcast"):
        built.model.run(built.inputs(x=(3, 4)))
