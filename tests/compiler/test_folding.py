"""Folding gives what running gives. The conformance tests check the same for every operator."""

import itertools

import numpy as np
import onnx
import pytest

import tunery
from tests.compiling import build, source_of, unverified
from tests.graphs import Graph, assert_matches_onnxruntime, run_onnxruntime
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph import nodes

NUMBERS = ["uint8", "int8", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32"]


def folded(path):
    graph = load_graph(source_of(path, {})).graph
    assert list(graph) == []
    return [nodes.constant(value) for value in graph.outputs]


def both_ways(write, arrays, folder, opset=17):
    """The outputs of `write(graph, *arrays)` on constants, and on inputs."""
    fixed, open_ = Graph(opset), Graph(opset)
    inputs = [open_.input(f"x{n}", a.shape, a.dtype, values=a) for n, a in enumerate(arrays)]
    path = open_.save(folder / "open.onnx", *write(open_, *inputs))
    ran = tunery.load(unverified(path, open_.values, folder / "out")).run(open_.values)
    results = folded(fixed.save(folder / "fixed.onnx", *write(fixed, *arrays)))
    return zip(results, ran.values(), strict=True)


def _gru(g, x):
    weights = g.weights(1, 12, 5), g.weights(1, 12, 4), g.weights(1, 24)
    settings = {"hidden_size": 4, "activations": ["HardSigmoid", "Relu"], "direction": "reverse"}
    return g.GRU(g.Reshape(x, [10, 2, 5]), *weights, outputs=2, **settings)[0]


def _lstm(g, x):
    weights, lengths = (g.weights(1, 16, 5), g.weights(1, 16, 4)), np.array([10, 3], np.int32)
    return g.LSTM(g.Reshape(x, [10, 2, 5]), *weights, "", lengths, hidden_size=4, clip=0.3)


def _roi_align(g, x):
    boxes = np.array([[0.3, 0.2, 3.1, 4.4], [-2, 1, 2, 8]], np.float32)
    return g.RoiAlign(x, boxes, [0, 0], output_height=2, output_width=3)


# Those on which ONNX's evaluator and the runtimes differ.
LAYERS = {
    "old batch norm": (11, lambda g, x: g.batch_norm(x, 4)),
    "grouped transposed": (
        17,
        lambda g, x: g.ConvTranspose(x, g.weights(4, 3, 2, 2), g.weights(6), group=2),
    ),
    "old RoiAlign": (11, _roi_align),
    "GRU": (14, _gru),
    "LSTM": (14, _lstm),
    "ceil mode": (
        17,
        lambda g, x: g.AveragePool(
            x, kernel_shape=[3, 3], strides=[3, 3], pads=[1] * 4, ceil_mode=1, count_include_pad=1
        ),
    ),
    "saturating": (13, lambda g, x: g.QuantizeLinear(x, 1e-12, np.uint8(128))),
    "old softmax": (11, lambda g, x: g.Softmax(x, axis=1)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_on_constants_folds_to_what_onnxruntime_computes(name, tmp_path):
    opset, write = LAYERS[name]
    g = Graph(opset)
    path = g.save(tmp_path / "m.onnx", write(g, g.weights(1, 4, 5, 5) * 10))
    (result,), (expected,) = folded(path), run_onnxruntime(path, {}).values()
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_a_branch_that_the_samples_skip_is_folded_rightly(tmp_path):
    g = Graph(13)
    x, which = g.input("x", [1, 4, 5, 5]), g.input("which", [], "bool", values=True)
    otherwise = g.body(lambda: [g.Add(x, g.batch_norm(g.weights(1, 4, 5, 5), 4))])
    y = g.If(which, then_branch=g.body(lambda: [g.Relu(x)]), else_branch=otherwise)
    np.savez(tmp_path / "x.npz", **g.values)
    path = g.save(tmp_path / "m.onnx", y)
    model = tunery.load(build(path, g.values, tmp_path / "out", sample_inputs=tmp_path / "x.npz"))
    inputs = g.values | {"which": np.array(False)}
    assert_matches_onnxruntime(model.run(inputs), path, inputs)


def test_float16_is_not_rounded_between_constant_nodes(tmp_path):
    g = Graph()
    large = (g.random.standard_normal((2, 64)) * 400).astype(np.float16)  # Its squares overflow.
    squares = g.Mul(large, large)
    root = g.Sqrt(g.ReduceMean(g.Transpose(squares), axes=[0], keepdims=0))
    x = g.input("x", [2, 64], "float16", values=np.full((2, 64), 1e-3))
    path = g.save(tmp_path / "m.onnx", root, g.Mul(x, squares), g.Cast(squares, to=1))
    root, scaled, cast = tunery.load(unverified(path, g.values, tmp_path)).run(g.values).values()

    exact = large.astype(np.float64) ** 2
    np.testing.assert_allclose(root, np.sqrt(exact.mean(1)), rtol=1e-3)
    np.testing.assert_allclose(scaled, exact * g.values["x"], rtol=1e-3, atol=1e-7)
    assert np.array_equal(np.isinf(cast), exact >= 65520)  # The model itself rounds there.


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float16", "float32"])
def test_casts(dtype, tmp_path):
    values = np.array([0, 1, -1, 2.5, -2.5, 127, 200, -200, 300.7, 40_000, -40_000])
    arrays = [values.astype(np.int64).astype(dtype) if "int" in dtype else values.astype(dtype)]
    arrays.append(np.tile(arrays[0], 20))  # NumPy has other code for long arrays.
    kinds = [onnx.helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in ("bool", *NUMBERS)]

    def write(g, *xs):
        return [g.Cast(x, to=kind) for x in xs for kind in kinds]

    for result, ran in both_ways(write, arrays, tmp_path):
        np.testing.assert_array_equal(result, ran, strict=True)


def test_a_negative_number_wraps_round_as_uint64_and_a_large_one_is_kept(tmp_path):
    values = np.tile(np.array([-200.5, -0.5, 3.5, 1.5 * 2**63], np.float32), 10)
    kind = onnx.TensorProto.UINT64
    ((result, ran),) = both_ways(lambda g, x: [g.Cast(x, to=kind)], [values], tmp_path)
    assert result.tolist() == ran.tolist() == [2**64 - 200, 0, 3, 3 * 2**62] * 10


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "uint64"])
def test_integer_arithmetic(dtype, tmp_path):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [n for n in (low, -7, -2, -1, 1, 2, 7, 2**53 + 1, high) if low <= n <= high and n]
    arrays = list(np.array(list(itertools.product(values, values)), dtype).T)

    def write(g, x, y):
        results = [getattr(g, name)(x, y) for name in ("Add", "Sub", "Mul", "Div", "Mod", "Max")]
        return [*results, g.Mod(x, y, fmod=1), g.Abs(x), g.Less(x, y)]

    for result, ran in both_ways(write, arrays, tmp_path):
        np.testing.assert_array_equal(result, ran, strict=True)


@pytest.mark.parametrize("opset", [7, 9, 11, 12])
def test_settings_that_were_attributes(opset, tmp_path):
    def write(g, x):
        return [
            g.Unsqueeze(x, axes=[4, 0, 2]),
            g.Squeeze(g.Unsqueeze(x, axes=[0, 1]), axes=[1]),
            *g.Split(x, split=[1, 3], axis=1, outputs=2),
            *g.Split(x, axis=2, outputs=3),
            g.Slice(x, starts=[1], ends=[-1], axes=[2]) if opset < 10 else g.Slice(x, [1], [9]),
            g.ReduceProd(g.Cast(x, to=onnx.TensorProto.INT32), axes=[2, 0], keepdims=0),
            g.Flatten(x, axis=0),
        ]

    x = np.arange(48, dtype=np.float32).reshape(2, 4, 6) % 5 + 1
    for result, ran in both_ways(write, [x], tmp_path, opset):
        np.testing.assert_array_equal(result, ran, strict=True)


def test_slices_with_any_bounds_and_steps(tmp_path):
    x, bounds = np.arange(4, dtype=np.float32), [-(2**63), -9, -4, -1, 0, 2, 4, 9, 2**63 - 1]
    open_ = Graph()
    settings = [open_.input(name, [1], "int64", values=1) for name in ("start", "stop", "step")]
    y = open_.Slice(x, *settings[:2], [0], settings[2])
    model = tunery.load(unverified(open_.save(tmp_path / "m.onnx", y), open_.values, tmp_path))
    cases = list(itertools.product(bounds, bounds, [-3, -1, 1, 2]))
    g = Graph()
    slices = [g.Slice(x, [start], [stop], [0], [step]) for start, stop, step in cases]
    for case, result in zip(cases, folded(g.save(tmp_path / "f.onnx", *slices)), strict=True):
        (ran,) = model.run(dict(zip(settings, np.array(case)[:, None], strict=True))).values()
        assert np.array_equal(result, ran), case


@pytest.mark.parametrize("window", ["BlackmanWindow", "HammingWindow", "HannWindow"])
def test_a_window_of_no_samples_is_empty(window, tmp_path):
    ((constant, ran),) = both_ways(lambda g, n: [getattr(g, window)(n)], [np.array(0)], tmp_path)
    assert constant.shape == ran.shape == (0,)
