"""Inputs are read where they lie, and each output is the caller's alone."""

import pickle
import resource

import numpy as np
import pytest

import tunery
from tests.compiling import open_source, unverified, unverified_source
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.memory import in_new_process

TYPES = ["bool", "uint8", "int16", "float16", "int32", "float32", "int64", "float64"]
LARGE = 2**26  # Bytes.


def any_view(dtype, shape, random):
    """At any address, in any order of axes, and with gaps, reversals or repeats."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 2, -1], len(shape))
    stored = [shape[axis] * abs(steps[axis]) for axis in order]
    values = random.integers(0, 2 if dtype == "bool" else 100, stored).astype(dtype)
    offset = random.integers(9)
    moved = np.frombuffer(bytes(int(offset)) + values.tobytes(), dtype, offset=offset)
    view = moved.reshape(stored).transpose(np.argsort(order))
    view = view[tuple(slice(None, None, step) for step in steps)]
    return np.broadcast_to(view[:, :1], shape) if shape[1] and random.random() < 0.2 else view


def test_any_layout_of_any_type_gives_what_a_plain_copy_would(tmp_path):
    g = Graph()
    for dtype in TYPES:
        g.input(dtype, [2, 3, 32], dtype, declared=["a", "b", "c"])
    path = g.save(tmp_path / "m.onnx", *(g.Concat(name, name, axis=0) for name in TYPES))
    model = tunery.load(unverified_source(open_source(path, g.values), tmp_path / "out"))
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = tuple(random.choice([0, 1, 2, 5, 32], 3, p=[0.05, 0.25, 0.2, 0.2, 0.3]))
        feed = {dtype: any_view(dtype, shape, random) for dtype in TYPES}
        for given, result in zip(feed.values(), model.run(feed).values(), strict=True):
            np.testing.assert_array_equal(result, np.concatenate([given, given]), strict=True)

    expected = model.run(g.values)
    for change in (
        lambda array: pickle.loads(pickle.dumps(array)),
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        np.ma.asarray,
    ):
        results = model.run({name: change(array) for name, array in g.values.items()})
        np.testing.assert_equal(results, expected)


def test_vector_kernels_read_an_input_at_any_element(tmp_path):
    g = Graph()
    x, image = g.input("x", [32, 64]), g.input("image", [1, 16, 16, 16])
    outputs = [g.Relu(x), g.Softmax(x), g.ReduceSum(x), g.Add(g.MatMul(x, g.weights(64, 64)), x)]
    outputs += [g.MatMul(g.weights(8, 32), x), g.Conv(image, g.weights(16, 16, 3, 3))]
    path = g.save(tmp_path / "m.onnx", *outputs)
    model = tunery.load(unverified(path, g.values, tmp_path / "out"))
    for start in range(16):
        feed = {
            name: np.pad(array.ravel(), (start, 0))[start:].reshape(array.shape)
            for name, array in g.values.items()
        }
        assert_matches_onnxruntime(model.run(feed), path, g.values)


def test_no_output_shares_memory_with_an_input_a_weight_or_another_output(tmp_path):
    g = Graph()
    x = g.input("x", [40, 50])
    y, table = g.Neg(x), g.Identity(g.weights(40, 50))
    either = g.If(
        g.input("flag", [], "bool", values=1),
        then_branch=g.body(lambda: [y]),
        else_branch=g.body(lambda: [x]),
    )
    outputs = g.Identity(x), y, g.Identity(y), g.Reshape(y, [-1]), table, either
    path = g.save(tmp_path / "m.onnx", *outputs)
    model = tunery.load(unverified(path, g.values, tmp_path / "out"))
    for flag in (True, False, True):
        feed = g.values | {"flag": np.array(flag)}
        results = model.run(feed)
        assert_matches_onnxruntime(results, path, feed)
        arrays = [feed["x"], *results.values()]
        assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
        for result in results.values():
            result.fill(np.nan)


def pages_touched(artifact, calls):
    model, x = tunery.load(artifact), np.ones(LARGE // 4, np.float32)
    before = resource.getrusage(resource.RUSAGE_SELF)
    for _ in range(calls):
        model.run({"x": x})
    after = resource.getrusage(resource.RUSAGE_SELF)
    return after.ru_minflt - before.ru_minflt


@pytest.mark.parametrize(("op_type", "arrays"), [("ReduceSum", 0), ("Neg", 1)])
def test_calls_touch_no_new_memory_but_that_of_one_output(op_type, arrays, tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", getattr(g, op_type)(g.input("x", [64], declared=["n"])))
    artifact = unverified_source(open_source(path, g.values), tmp_path / "out")
    pages = in_new_process(pages_touched, artifact, 3)
    assert pages * resource.getpagesize() < (arrays + 0.1) * LARGE
