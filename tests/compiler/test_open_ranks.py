"""Ranks and sizes that depend on data, and branches that do not fit the shapes."""

import json

import numpy as np
import onnx
import pytest

import tunery
from tests.compiling import Notebook, build, operators, unverified
from tests.graphs import Graph, assert_matches_onnxruntime

FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64


def check_for_hits(g, outputs, folder, counts=(0, 1, 2, 5)):
    """`scores` has so many positive values."""
    path = g.save(folder / "m.onnx", *outputs)
    model = tunery.load(unverified(path, g.values, folder / "out"))
    for count in counts:
        scores = g.random.permutation(np.where(np.arange(8) < count, 1, -1)).astype(np.float32)
        inputs = g.values | {"scores": scores}
        assert_matches_onnxruntime(model.run(inputs), path, inputs)
    return model


def hits(g):
    """Their positions, in a shape of [1, count]."""
    return g.NonZero(g.Greater(g.input("scores", [8]), 0.0))


def test_a_squeeze_drops_an_axis_whose_size_happens_to_be_one(tmp_path):
    g = Graph()
    places = g.Squeeze(hits(g))
    boxes = g.Gather(g.input("boxes", [8, 4]), places)
    outputs = [
        places,
        g.Reshape(places, [-1]),
        g.Add(g.Sigmoid(boxes), g.MatMul(boxes, g.weights(4, 4))),
        g.ConstantOfShape(g.Shape(boxes)),
        g.Expand(2.0, g.Concat([3], g.Shape(places), axis=0)),
        g.Size(boxes),
    ]
    model = check_for_hits(g, outputs, tmp_path)
    assert [list(spec.shape) for spec in model.outputs[:3]] == [[None], [None], [None, 4]]


def test_a_squeeze_of_several_open_sizes(tmp_path):
    g = Graph()
    row = g.Cast(hits(g), to=FLOAT)
    table = g.Mul(g.Transpose(row), g.Slice(row, [1], [9], [1]))
    check_for_hits(g, [g.Neg(g.Squeeze(g.Unsqueeze(table, [1])))], tmp_path, counts=range(4))


def test_branches_may_differ_in_rank_as_pytorch_exports_squeeze(tmp_path):
    g = Graph()
    rows = g.Transpose(hits(g))
    is_one = g.Equal(g.Gather(g.Shape(rows), 0), 1)
    then, otherwise = g.body(lambda: [g.Squeeze(rows, [0])]), g.body(lambda: [rows])
    places = g.If(is_one, then_branch=then, else_branch=otherwise)
    again = g.If(
        is_one,
        then_branch=g.body(lambda: [g.Neg(places)]),
        else_branch=g.body(lambda: [g.Squeeze(places)]),
    )
    check_for_hits(g, [g.Gather(g.weights(8, 3), places), g.Cast(again, to=FLOAT)], tmp_path)


def test_a_loop_takes_and_squeezes_values_of_open_rank(tmp_path):
    g = Graph()
    row = hits(g)
    places = g.Squeeze(row)

    def step(number, going, total):
        own = g.Squeeze(g.Add(row, number))
        return [going, g.Add(total, g.Mul(own, places))]

    total = g.Loop(3, True, g.Reshape(row, [-1]), body=g.loop_body(step, "int64"))
    check_for_hits(g, [g.Cast(total, to=FLOAT)], tmp_path)


def test_a_rank_that_a_node_cannot_take_refuses_that_run_alone(tmp_path):
    g = Graph()
    joined = g.Concat(g.Squeeze(hits(g)), [7], axis=0, name="it")
    model = check_for_hits(g, [g.Cast(joined, to=FLOAT)], tmp_path, counts=[2])
    with pytest.raises(tunery.InputError, match="Concat node 'it' cannot take"):
        model.run({"scores": np.eye(8, dtype=np.float32)[0]})
    assert model.run({"scores": np.ones(8, np.float32)}).popitem()[1].tolist() == [*range(8), 7]


def test_expand_as_pytorch_exports_it_behind_an_open_size(tmp_path):
    g = Graph()
    places = g.Reshape(hits(g), [-1])
    rows = g.Gather(g.input("table", [8, 3]), places)
    column, shape = g.Unsqueeze(g.Cast(places, to=FLOAT), [1]), g.Shape(rows)
    wanted = g.Where(g.Equal(shape, [-1, -1]), [1, 1], shape)
    outputs = [g.Mul(g.Expand(column, wanted), rows), g.Expand(g.weights(1, 3), wanted)]
    outputs += [g.Expand(column, [2, 1, 3]), g.Expand(g.weights(2, 1, 1), shape)]
    check_for_hits(g, outputs, tmp_path)


@pytest.mark.parametrize("kind", [INT64, INT32, FLOAT])
def test_arithmetic_on_a_shape_of_which_a_part_is_known(kind, tmp_path):
    g = Graph()
    shape = g.Cast(g.Shape(g.Gather(g.weights(8, 3), g.Reshape(hits(g), [-1]))), to=kind)
    # In each result, the second element is known when the model is compiled.
    other = g.Add(shape, shape)
    binary = ["Equal", "Less", "GreaterOrEqual", "Sub", "Mul", "Div", "Max", "Min", "Pow"]
    results = [getattr(g, name)(shape, other) for name in binary]
    results += [getattr(g, name)(shape) for name in ("Abs", "Neg", "Sign")]
    results += [g.Mod(other, shape, fmod=1), g.Clip(shape, g.Gather(shape, 1))]
    results += [g.Xor(results[0], results[1]), g.Not(results[0]), g.Cast(shape, to=9)]
    results += [g.Equal(results[0], results[2]), g.Where(results[1], shape, other)]
    if kind == FLOAT:
        results += [g.IsInf(g.Div(shape, g.Sub(shape, shape))), g.IsNaN(shape), g.Floor(shape)]
    outputs = [
        g.Concat(*(g.Cast(each, to=INT64) for each in results[n : n + 4]), axis=0)
        for n in range(0, len(results), 4)
    ]
    check_for_hits(g, outputs, tmp_path, counts=[1, 3])


MISFITS = {
    "by inference": lambda g, x: g.MatMul(x, g.weights(16, 4), name="it"),
    "by a pass": lambda g, x: g.Conv(g.Reshape(x, [1, 32, 1, 1]), g.weights(4, 5, 1, 1), name="it"),
    "by its converter": lambda g, x: g.Gather(g.Relu(x), [0, 40], axis=1, name="it"),
    "in a loop": lambda g, x: g.Loop(
        2, True, x, body=g.loop_body(lambda _, go, y: [go, g.Gather(y, [9], name="it")], "f4")
    ),
}


def with_branches(fitting, misfitting):
    g = Graph()
    x = g.input("x", [1, 32], declared=["batch", "length"])
    is_usual = g.Equal(g.input("rate", [], "int64", values=16_000), 16_000)
    then, otherwise = g.body(lambda: [fitting(g, x)]), g.body(lambda: [misfitting(g, x)])
    return g, g.MatMul(g.If(is_usual, then_branch=then, else_branch=otherwise), g.weights(4, 8))


def dense(g, x):
    return g.MatMul(x, g.weights(32, 4))


@pytest.mark.parametrize("found", MISFITS)
def test_a_branch_that_does_not_fit_refuses_only_the_runs_that_take_it(found, tmp_path):
    g, y = with_branches(dense, MISFITS[found])
    path = g.save(tmp_path / "m.onnx", y)
    model = tunery.load(unverified(path, g.values, tmp_path / "out"))
    with pytest.raises(tunery.InputError, match=r"take a branch that cannot run\. .* node 'it'"):
        model.run(g.values | {"rate": np.array(8000)})
    first, second = (onnx.numpy_helper.to_array(g.initializers[n]) for n in (1, -1))
    expected = g.values["x"] @ first @ second
    np.testing.assert_allclose(model.run(g.values)[y], expected, rtol=1e-4, atol=1e-5)


def test_behind_a_branch_that_does_not_fit_sizes_are_fixed_and_kernels_tuned(tmp_path):
    g, y = with_branches(dense, MISFITS["by inference"])
    notebook = Notebook()
    folder = build(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out", notebook)
    assert notebook.verdict.status == "passed"  # The inputs that are made up take the other.
    calls = json.loads((folder / "graph.json").read_text())["variants"][0]["calls"]
    assert operators(calls).count("dense") == 2


@pytest.mark.parametrize("found", ["by inference", "by its converter"])
def test_a_model_is_invalid_if_no_branch_fits(found, tmp_path):
    g, y = with_branches(MISFITS[found], lambda g, x: g.Gather(x, [77], axis=1))
    with pytest.raises(tunery.InputError, match="cannot take") as caught:
        unverified(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out")
    assert caught.value.code == "invalid_model"
