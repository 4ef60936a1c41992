"""Float16 and quantised models."""

import contextlib

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import tunery
from tests.compiling import Notebook, build, calls_of, check_graph, operators
from tests.graphs import Graph
from tunery_compiler.operators import quantisation
from tunery_compiler.tir.vector_math import VectorMath

HALF_SUMS = {
    "ReduceMean": lambda g, x: g.ReduceMean(x),
    "ReduceSum": lambda g, x: g.ReduceSum(x),
    "ReduceL2": lambda g, x: g.ReduceL2(g.Mul(x, np.float16(20))),
    "CumSum": lambda g, x: g.CumSum(x, -1),
    "MatMul": lambda g, x: g.MatMul(x, np.ones((4096, 2), np.float16)),
    "Einsum": lambda g, x: g.Einsum(x, x, equation="abi,abi->ab"),
    "Conv": lambda g, x: g.Conv(x, x),
    "GlobalAveragePool": lambda g, x: g.GlobalAveragePool(x),
    "Softmax": lambda g, x: g.Softmax(x),
}


@pytest.mark.parametrize("operator", HALF_SUMS)
def test_float16_is_summed_in_float32(operator, tmp_path):
    """In float16, a sum of ones stops growing at 2,048."""
    results = {}
    for dtype in ("float16", "float32"):
        graph = Graph()
        y = HALF_SUMS[operator](graph, graph.input("x", [1, 1, 4096], dtype, values=np.ones(4096)))
        for weights in graph.initializers:
            if (array := onnx.numpy_helper.to_array(weights)).dtype == np.float16:
                weights.CopyFrom(onnx.numpy_helper.from_array(array.astype(dtype), weights.name))
        artifact = build(graph.save(tmp_path / "m.onnx", y), graph.values, tmp_path / dtype)
        (results[dtype],) = tunery.load(artifact).run(graph.values).values()
    assert results["float16"].dtype == np.float16
    np.testing.assert_allclose(results["float16"], results["float32"], rtol=1e-3)


def test_float16_layers_get_templates_and_round_only_at_casts(tmp_path):
    g = Graph()
    x = g.Cast(g.input("x", [1, 8, 6, 6]), to=onnx.TensorProto.FLOAT16)
    for _ in range(2):
        x = g.Relu(g.Conv(x, g.weights(8, 8, 3, 3).astype("f2"), g.weights(8).astype("f2")))
    rounded = g.Cast(g.Cast(g.Add("x", 3000.0), to=onnx.TensorProto.FLOAT16), to=1)
    calls = check_graph(g, [x, rounded], tmp_path)
    assert operators(calls).count("conv") == 2
    assert not (tunery.load(tmp_path / "out").run(g.values)[rounded] % 2).any()


class Batches(quantization.CalibrationDataReader):
    def __init__(self, shape):
        draws = np.random.default_rng(1).standard_normal((4, *shape)).astype(np.float32)
        self._batches = iter({"x": draw} for draw in draws)

    def get_next(self):
        return next(self._batches, None)


def quantised(folder, form, size, depth):
    """By ONNX Runtime's own tool."""
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", [1, 3, size, size]), g.weights(16, 3, 3, 3), g.weights(16)))
    for _ in range(depth):
        inner = g.Conv(x, 2 * g.weights(16, 16, 3, 3), g.weights(16), pads=[1] * 4)
        x = g.Add(g.LeakyRelu(inner), g.Mul(x, g.Sigmoid(x)))
    joined = g.Concat(
        g.MaxPool(x, kernel_shape=[2, 2]), g.AveragePool(x, kernel_shape=[2, 2]), axis=1
    )
    features = g.MatMul(g.Flatten(g.GlobalAveragePool(joined)), g.weights(32, 12))
    scores = g.Softmax(g.Gemm(features, g.weights(10, 12), g.weights(10), transB=1))
    paths = g.save(folder / "float.onnx", x, scores), folder / "quantised.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"quant_format": quantization.QuantFormat[form], "per_channel": True}
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(*paths, Batches(g.values["x"].shape), **options)
    return paths[1], g.values


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_model_verifies_unless_it_is_rounded_wrongly(form, tmp_path, monkeypatch):
    path, inputs = quantised(tmp_path, form, size=24, depth=2)
    assert "conv" in operators(calls_of(build(path, inputs, tmp_path / "out")))

    right = VectorMath.quantise
    monkeypatch.setattr(VectorMath, "quantise", lambda maths, x, zero: right(maths, x - 0.5, zero))
    monkeypatch.setattr(quantisation.s, "rounded", quantisation.s.floor)
    with pytest.raises(tunery.TuneryError, match="disagrees"):
        build(path, inputs, tmp_path / "wrong")


@pytest.mark.parametrize(("offset", "passes"), [(0.5, True), (0.4, False)])
def test_only_a_value_halfway_between_steps_may_be_rounded_either_way(offset, passes, tmp_path):
    g, notebook = Graph(), Notebook()
    y = g.QuantizeLinear(g.input("x", [20], values=np.arange(20) + offset), 1.0, np.uint8(0))
    samples = {"sample_inputs": tmp_path / "x.npz", "sample_outputs": tmp_path / "y.npz"}
    np.savez(samples["sample_inputs"], **g.values)
    np.savez(samples["sample_outputs"], **{y: np.arange(1, 21, dtype=np.uint8)})
    with contextlib.suppress(tunery.TuneryError):
        build(g.save(tmp_path / "m.onnx", y), g.values, tmp_path / "out", notebook, **samples)
    assert (notebook.verdict.status == "passed") == passes
    assert notebook.verdict.rounding_spread == (1 / 20 if passes else None)


def test_only_outputs_that_come_through_float16_get_its_tolerance(tmp_path):
    g = Graph()
    x = g.input("x", [50])
    outputs = g.Cast(g.Neg(g.Cast(x, to=onnx.TensorProto.FLOAT16)), to=1), g.Neg(x)
    path, right = g.save(tmp_path / "m.onnx", *outputs), -g.values["x"]
    samples = {"sample_inputs": tmp_path / "x.npz", "sample_outputs": tmp_path / "y.npz"}
    np.savez(samples["sample_inputs"], **g.values)

    np.savez(samples["sample_outputs"], **{outputs[0]: right * 1.005, outputs[1]: right})
    build(path, g.values, tmp_path / "out", **samples)
    np.savez(samples["sample_outputs"], **{outputs[0]: right, outputs[1]: right * 1.005})
    with pytest.raises(tunery.TuneryError, match=r"where 0\.001 is allowed"):
        build(path, g.values, tmp_path / "out", **samples)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_quantising_rounds_halves_to_even_and_saturates(dtype, tmp_path):
    g = Graph(opset=21)
    x = g.input("x", [2, 6], values=[-1e9, -0.75, -0.25, 0.25, 0.75, 1e9] * 2)
    settings = np.array([0.5, 0.1], np.float32), np.array([3, 100], dtype)
    steps = g.QuantizeLinear(x, *settings, axis=0)
    check_graph(g, [steps, g.DequantizeLinear(steps, *settings, axis=0)], tmp_path)


def test_weights_of_four_bits_in_blocks(tmp_path):
    g = Graph(opset=21)
    steps = g.random.integers(-8, 8, (32, 8)).astype(
        onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    )
    scales = np.abs(g.weights(2, 8))
    weights = g.DequantizeLinear(steps, scales, axis=0, block_size=16)
    path = g.save(tmp_path / "m.onnx", g.MatMul(g.input("x", [3, 32]), weights))
    (y,) = tunery.load(build(path, g.values, tmp_path / "out")).run(g.values).values()
    expected = g.values["x"] @ (steps.astype(np.float32) * scales.repeat(16, axis=0))
    np.testing.assert_allclose(y, expected, atol=1e-4)
