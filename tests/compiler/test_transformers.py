"""Attention and normalisation, in the forms that exporters write."""

import numpy as np
import pytest

import tunery
from tests.compiling import check_graph, operators
from tests.graphs import Graph, run_onnxruntime

BATCH, HEADS, LENGTH, DEPTH = 2, 3, 21, 8
LOWEST = float(np.finfo(np.float32).min)


def heads_of(g, x):
    return g.Transpose(g.Reshape(x, [BATCH, LENGTH, HEADS, DEPTH]), perm=[0, 2, 1, 3])


def separate(g):
    return [heads_of(g, g.input(name, [BATCH, LENGTH, HEADS * DEPTH])) for name in "qkv"]


def split(g):
    joined = g.input("x", [BATCH, LENGTH, 3 * HEADS * DEPTH])
    return [heads_of(g, part) for part in g.Split(joined, axis=2, outputs=3)]


def gathered(g):
    stacked = g.Transpose(g.input("x", [BATCH, LENGTH, 3, HEADS, DEPTH]), perm=[2, 0, 3, 1, 4])
    return [g.Gather(stacked, n, axis=0) for n in range(3)]


def one_key_head(g):
    shared = [g.input(name, [BATCH, 1, LENGTH, DEPTH]) for name in "kv"]
    return [g.input("q", [BATCH, HEADS, LENGTH, DEPTH]), *shared]


def channels_first(g):
    planes = [g.input(name, [BATCH, HEADS, DEPTH, LENGTH]) for name in "qkv"]
    return [g.Transpose(plane, perm=[0, 1, 3, 2]) for plane in planes]


def attend(g, projections=separate, scores=lambda g, x: x, weights=lambda g, x: x):
    q, k, v = projections(g)
    product = g.MatMul(g.Mul(q, 0.5), g.Mul(g.Transpose(k, perm=[0, 1, 3, 2]), 0.7))
    mixed = g.MatMul(weights(g, g.Softmax(scores(g, product))), v)
    return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [BATCH, LENGTH, HEADS * DEPTH])


def zero_if_nan(g, x):
    return g.Where(g.IsNaN(x), 0.0, x)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("projections", [separate, split, gathered, one_key_head])
def test_attention_reads_and_writes_in_place(projections, threads, tmp_path):
    graph = Graph()
    calls = check_graph(graph, [attend(graph, projections)], tmp_path, threads=threads)
    assert operators(calls) == ["attention"]


def test_attention_gets_copies_of_what_it_cannot_read_in_place(tmp_path):
    graph = Graph()
    assert (
        operators(check_graph(graph, [attend(graph, channels_first)], tmp_path))[-1] == "attention"
    )


CAUSAL = np.tri(LENGTH, dtype=bool)
SCORES = {
    "divided": (True, lambda g, x: g.Div(x, 3.0)),
    "padding": (True, lambda g, x: g.Add(g.Mul(x, 2.0), g.input("m", [BATCH, 1, 1, LENGTH]))),
    "mask_first": (True, lambda g, x: g.Add(g.input("m", [LENGTH, LENGTH]), x)),
    "mask_of_one_axis": (True, lambda g, x: g.Add(x, g.input("m", [LENGTH]))),
    "mask_by_query": (True, lambda g, x: g.Add(x, g.input("m", [LENGTH, 1]))),
    "bias_and_causal": (
        True,
        lambda g, x: g.Where(CAUSAL, g.Add(x, g.weights(HEADS, LENGTH, LENGTH)), LOWEST),
    ),
    "filled": (True, lambda g, x: g.Where(~CAUSAL, -np.inf, x)),
    "capped": (True, lambda g, x: g.Where(CAUSAL, g.Mul(g.Tanh(g.Div(x, 2.0)), 2.0), LOWEST)),
    "capped_after_masking": (False, lambda g, x: g.Tanh(g.Where(CAUSAL, x, LOWEST))),
    "filled_with_little": (False, lambda g, x: g.Where(CAUSAL, x, -2.0)),
    "scaled_after_masking": (False, lambda g, x: g.Mul(g.Add(x, g.input("m", [LENGTH])), 2.0)),
    "divisor": (False, lambda g, x: g.Div(1.0, g.Add(g.Abs(x), 1.0))),
    "doubled": (False, lambda g, x: g.Add(x, x)),
}


@pytest.mark.parametrize("form", SCORES)
def test_only_scaling_and_masking_join_attention(form, tmp_path):
    graph, (fuses, scores) = Graph(), SCORES[form]
    calls = check_graph(graph, [attend(graph, scores=scores)], tmp_path)
    assert ("attention" in operators(calls)) == fuses != ("softmax" in operators(calls))


@pytest.mark.parametrize("hook", ["scores", "weights"])
def test_scores_and_weights_that_the_caller_wants_are_kept(hook, tmp_path):
    graph, wanted = Graph(), []
    result = attend(graph, **{hook: lambda _, x: wanted.append(x) or x})
    assert "attention" not in operators(check_graph(graph, [result, *wanted], tmp_path))


@pytest.mark.parametrize("weights", [lambda g, x: x, zero_if_nan], ids=["plain", "guarded"])
@pytest.mark.parametrize("filler", [-np.inf, LOWEST, np.nan, 1e4])
def test_extreme_masks_give_what_a_softmax_gives(filler, weights, tmp_path):
    graph = Graph()
    result = attend(graph, separate, lambda g, x: g.Add(x, g.input("m", [LENGTH] * 2)), weights)
    assert "attention" in operators(check_graph(graph, [result], tmp_path))
    mask = np.zeros((LENGTH, LENGTH), np.float32)
    mask[0, 3], mask[1, :-1], mask[2] = filler, filler, filler
    inputs = graph.values | {"m": mask}

    actual = tunery.load(tmp_path / "out").run(inputs)[result]

    exact = Graph()  # ONNX Runtime's own softmax hides a NaN on some CPUs.
    scores = exact.Add(exact.input("scores", [BATCH, HEADS, LENGTH, LENGTH]), mask)
    powers = exact.Exp(exact.Sub(scores, exact.ReduceMax(scores, axes=[-1])))
    shares = weights(exact, exact.Div(powers, exact.ReduceSum(powers, [-1])))
    q, k, v = (inputs[n].reshape(BATCH, LENGTH, HEADS, DEPTH).swapaxes(1, 2) for n in "qkv")
    path = exact.save(tmp_path / "exact.onnx", shares)
    expected = run_onnxruntime(path, {"scores": 0.35 * q @ k.swapaxes(2, 3)})[shares] @ v
    np.testing.assert_allclose(actual, expected.swapaxes(1, 2).reshape(actual.shape), atol=2e-3)


@pytest.mark.parametrize("causal_first", [False, True])
def test_a_query_hidden_by_two_masks_at_once_sees_what_it_would_unfused(causal_first, tmp_path):
    graph = Graph()
    padding = np.where(np.arange(LENGTH) < 5, LOWEST, 0).astype(np.float32)

    def scores(g, x):
        if causal_first:
            return g.Add(g.Where(CAUSAL, x, LOWEST), padding)
        return g.Where(CAUSAL, g.Add(x, padding), LOWEST)

    assert operators(check_graph(graph, [attend(graph, scores=scores)], tmp_path)) == ["attention"]


def mean(g, x):
    return g.ReduceMean(x, [-1])


def root(g, squares):
    return g.Sqrt(g.Add(mean(g, squares), 1e-5))


def spelled_out(g, x):
    centred = g.Sub(x, mean(g, x))
    return g.Add(g.Mul(g.Div(centred, root(g, g.Pow(centred, 2.0))), g.weights(37)), g.weights(37))


NORMALISATIONS = {
    "layer": lambda g, x: g.LayerNormalization(x, g.weights(37), g.weights(37)),
    "layer_spelled_out": spelled_out,
    "rms": lambda g, x: g.RMSNormalization(x, g.weights(37)),
    "rms_by_reciprocal": lambda g, x: g.Mul(g.Reciprocal(root(g, g.Pow(x, 2.0))), x),
    "rms_by_one_over": lambda g, x: g.Mul(x, g.Div(1.0, root(g, g.Mul(x, x)))),
}


@pytest.mark.parametrize("form", NORMALISATIONS)
def test_a_normalisation_is_one_kernel(form, tmp_path):
    graph = Graph(opset=23)
    y = NORMALISATIONS[form](graph, graph.input("x", [2, 5, 37]))
    assert operators(check_graph(graph, [y], tmp_path)) == ["normalise"]


LOOK_ALIKES = {
    "another_centre": lambda g, x: g.Div(d := g.Sub(x, mean(g, g.Abs(x))), root(g, g.Mul(d, d))),
    "another_numerator": lambda g, x: g.Div(g.Abs(x), root(g, g.Mul(x, x))),
    "centred_by_column": lambda g, x: g.Div(
        d := g.Sub(x, g.ReduceMean(x, [1])), root(g, g.Mul(d, d))
    ),
    "fourth_power": lambda g, x: g.Div(x, root(g, g.Pow(x, 4.0))),
    "instances": lambda g, x: g.InstanceNormalization(x, g.weights(16), g.weights(16)),
    "two_over": lambda g, x: g.Mul(x, g.Div(2.0, root(g, g.Mul(x, x)))),
    "without_keepdims": lambda g, x: g.Div(
        x, g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1], keepdims=0), 1e-5))
    ),
}


@pytest.mark.parametrize("form", LOOK_ALIKES)
def test_what_resembles_a_layer_norm_keeps_its_own_result(form, tmp_path):
    graph = Graph(opset=18)
    assert check_graph(graph, [LOOK_ALIKES[form](graph, graph.input("x", [16] * 3))], tmp_path)


def test_layer_norm_is_accurate_on_rows_far_from_zero(tmp_path):
    graph = Graph()
    y = graph.LayerNormalization(graph.input("x", [3, 100]), np.ones(100, np.float32))
    check_graph(graph, [y], tmp_path)
    x = graph.values["x"] + 1000
    centred = x - x.astype(float).mean(1, keepdims=True)
    actual = tunery.load(tmp_path / "out").run({"x": x})[y]
    np.testing.assert_allclose(actual, centred / centred.std(1, keepdims=True), atol=1e-3)


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_its_opsets_axes(opset, axis, tmp_path):
    graph = Graph(opset)
    assert check_graph(graph, [graph.Softmax(graph.input("x", [2, 9, 8, 11]), axis=axis)], tmp_path)
